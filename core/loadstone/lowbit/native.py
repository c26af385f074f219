"""The compiled form of `SymmetricInt`'s rounding, where it was built and the processor runs it."""

from __future__ import annotations

import functools
import importlib
import os
from types import ModuleType

import torch

#: The rows and groups that it takes are multiples of this many columns.
COLUMN_UNIT = 32

_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@functools.cache
def _module() -> ModuleType | None:
    try:
        return importlib.import_module("loadstone.lowbit._symmetric")
    except ImportError:
        return None


def takes(rows: torch.Tensor) -> bool:
    return (
        _in_memory(rows)
        and rows.dtype in _TYPES
        and rows.numel() > 0
        and os.environ.get("LOADSTONE_NATIVE") != "0"
        and _module() is not None
    )


def fills(tensor: torch.Tensor, rows: int, row_bytes: int) -> bool:
    """Whether it can write this many rows of this length to `tensor`."""
    return _in_memory(tensor) and tensor.is_contiguous() and tensor.nbytes == rows * row_bytes


def _in_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.is_neg()


def quantize(
    rows: torch.Tensor,
    bits: int,
    group_size: int | None,
    codes: torch.Tensor,
    scales: torch.Tensor,
    packed: bool,
) -> bool:
    """Fill `codes`, as int8 or `packed`, and bfloat16 `scales`. False if a value is not finite."""
    module, columns = _module(), rows.shape[1]
    assert module is not None
    if rows.stride(1) != 1:
        rows = rows.contiguous()
    finite: bool = module.quantize(
        *(rows.data_ptr(), _TYPES[rows.dtype], len(rows), columns, rows.stride(0)),
        *(bits, group_size or columns, codes.data_ptr(), packed, scales.data_ptr()),
    )
    return finite
