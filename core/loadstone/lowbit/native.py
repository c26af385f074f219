"""The compiled form of `SymmetricInt`'s rounding, where it was built and the processor runs it."""

from __future__ import annotations

import functools
import importlib
import os
from types import ModuleType

import torch

#: The extension takes only rows and groups whose length is a multiple of this.
COLUMN_UNIT = 32

_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


@functools.cache
def _load_extension() -> ModuleType | None:
    try:
        return importlib.import_module("loadstone.lowbit._symmetric")
    except ImportError:
        return None


def can_read(rows: torch.Tensor) -> bool:
    """Whether the extension is there, is turned on, and can read `rows`."""
    return (
        _is_plain_cpu(rows)
        and rows.dtype in _DTYPE_CODES
        and rows.numel() > 0
        and os.environ.get("LOADSTONE_NATIVE") != "0"
        and _load_extension() is not None
    )


def can_write(tensor: torch.Tensor, rows: int, row_bytes: int) -> bool:
    """Whether the extension can write this many rows of this length to `tensor`."""
    return _is_plain_cpu(tensor) and tensor.is_contiguous() and tensor.nbytes == rows * row_bytes


def _is_plain_cpu(tensor: torch.Tensor) -> bool:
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
    extension, columns = _load_extension(), rows.shape[1]
    assert extension is not None
    if rows.stride(1) != 1:
        rows = rows.contiguous()
    finite: bool = extension.quantize(
        *(rows.data_ptr(), _DTYPE_CODES[rows.dtype], len(rows), columns, rows.stride(0)),
        *(bits, group_size or columns, codes.data_ptr(), packed, scales.data_ptr()),
    )
    return finite
