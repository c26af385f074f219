"""The operators of the native kernels that take a weight's description."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType

import torch

from loadstone.builtin.cpu.description import parse
from loadstone.builtin.cpu.extensions import DTYPE_CODES, NOT_BUILT, define_operator


def described_operator(
    name: str, find_module: Callable[[], ModuleType | None]
) -> Callable[..., torch.Tensor]:
    return define_operator(
        f"{name}(Tensor inputs, Tensor packed, Tensor[] others, str description) -> Tensor",
        functools.partial(_linear, find_module),
    )


def _linear(
    find_module: Callable[[], ModuleType | None],
    inputs: torch.Tensor,
    packed: torch.Tensor,
    others: list[torch.Tensor],
    description: str,
) -> torch.Tensor:
    module, weight = find_module(), parse(description)
    if module is None:
        raise RuntimeError(NOT_BUILT)
    (*leading, columns), rows = inputs.shape, packed.shape[0]
    tensors = [each.contiguous() for each in (packed, *others)]
    addresses = stored_addresses(tensors, description, rows, columns)
    outputs, tokens = inputs.new_empty(*leading, rows), math.prod(leading)
    if not (tokens and rows and columns):
        return outputs.zero_()
    inputs = inputs.contiguous()
    module.linear(
        weight.struct,
        *(inputs.data_ptr(), DTYPE_CODES[inputs.dtype], tokens, columns, rows),
        *(outputs.data_ptr(), torch.get_num_threads(), *addresses),
    )
    return outputs


def stored_addresses(
    tensors: Sequence[torch.Tensor], description: str, rows: int, columns: int
) -> list[int]:
    """A kernel trusts its arguments. A sharding wrapper may have freed a parameter's memory."""
    weight, sizes = parse(description), _sizes(description, rows)
    addresses = [each.data_ptr() for each in tensors]
    if (
        columns != weight.columns
        or [each.nbytes for each in tensors] != sizes
        or (sizes[0] and not all(addresses))
    ):
        raise RuntimeError(
            f"Tensors {[list(each.shape) for each in tensors]} do not hold a weight in "
            f"{weight.name} with {columns} inputs."
        )
    return addresses


@functools.lru_cache(maxsize=1024)
def _sizes(description: str, rows: int) -> list[int]:
    weight = parse(description)
    return [*[rows * size for size in weight.row_bytes], *weight.table_bytes]
