"""What a join assumes of the pieces that it leaves out, checked when the tensor is first read."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

from loadstone.lazy.node import Node, Parts
from loadstone.lazy.region import Region, blocks
from loadstone.lazy.tensor import lazy, node_of

# All of a norm or a bias, and a sample of a matrix: replicas are not worth reading in full.
SAMPLE_ELEMENTS = 1 << 16


class _Checked(Node):
    def __init__(self, source: Node, check: Callable[[], None]):
        super().__init__(source.shape, source.dtype, [source])
        self._check = check
        self._passed = False
        self._lock = threading.Lock()

    def parts(self, region: Region) -> Parts:
        return [(self.inputs[0], region)]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        with self._lock:
            if not self._passed:
                self._check()
                self._passed = True
        return parts[0]


def checked(tensor: torch.Tensor, check: Callable[[], None]) -> torch.Tensor:
    """The same values, after `check` has had its chance to raise."""
    return lazy(_Checked(node_of(tensor), check))


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """The first values of a tensor that is not empty, in a dtype that can be compared."""
    node = node_of(tensor)
    values = node.read(next(iter(blocks(node.shape, SAMPLE_ELEMENTS))))
    return values.double().nan_to_num() if values.is_floating_point() else values
