"""The memory that each optimizer of `Training` takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

# bitsandbytes keeps the state of smaller tensors in float32, and a float32 scale for each block.
_SMALLEST_8BIT, _BLOCK_8BIT = 4096, 256


class Trained(NamedTuple):
    """The part of a trainable parameter that this rank holds."""

    shape: tuple[int, ...]
    itemsize: int
    offloaded: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.itemsize


def state_bytes(optimizer: str, param: Trained) -> int:
    shape, numel = param.shape, param.numel
    if optimizer == "sgd":
        return 0
    if optimizer == "adafactor":  # A matrix has a float32 for each row and each column.
        return 4 * (math.prod(shape[:-2]) * sum(shape[-2:]) if len(shape) > 1 else numel)
    if optimizer == "adamw_8bit":
        return 8 * numel if numel < _SMALLEST_8BIT else 2 * (numel + 4 * -(-numel // _BLOCK_8BIT))
    return 2 * param.nbytes


def update_bytes(optimizer: str, params: Sequence[Trained], on_cpu: bool) -> int:
    """The temporary tensors of an update."""
    if optimizer == "adamw_torch":
        # torch updates one tensor at a time on the CPU, and all together elsewhere.
        sizes = [param.nbytes for param in params]
        return 2 * max(sizes, default=0) if on_cpu else sum(sizes)
    if optimizer == "adafactor":  # It also makes float32 copies of a half-precision tensor.
        return max((p.numel * (8 if p.itemsize >= 4 else 16) for p in params), default=0)
    return 0
