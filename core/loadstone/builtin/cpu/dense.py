"""The kernel for a dense head while decoding, which reads memory faster than torch's.

Pickled models name `linear`. It must keep that name, and stay in this module.
"""

from __future__ import annotations

import functools
import math
from types import ModuleType

import torch

from loadstone.builtin.cpu.extensions import (
    DTYPE_CODES,
    NOT_BUILT,
    define_operator,
    import_extension,
    is_turned_off,
)

# With more tokens arithmetic sets the pace, and torch's tiles are better.
_MAX_TOKENS = 4
_COLUMN_UNIT = 32


@functools.cache
def _module() -> ModuleType | None:
    return import_extension("_dense")


def linear(weight: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor | None:
    if is_turned_off() or _module() is None or not _takes(inputs, weight):
        return None
    return _OPERATOR(inputs, weight)


def _takes(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
    columns = weight.shape[1]
    return (
        inputs.is_cpu
        and weight.is_cpu
        and inputs.dtype == weight.dtype in (torch.bfloat16, torch.float16)
        and inputs.shape[-1:] == (columns,)
        and columns % _COLUMN_UNIT == 0
        and 0 < inputs.numel() <= _MAX_TOKENS * columns
        and weight.is_contiguous()
    )


def _linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    module, (*leading, columns), rows = _module(), inputs.shape, weight.shape[0]
    if module is None:
        raise RuntimeError(NOT_BUILT)
    # The kernel trusts its arguments. A sharding wrapper may have freed a parameter's memory.
    if not _takes(inputs, weight) or weight.untyped_storage().nbytes() < weight.nbytes:
        raise RuntimeError(f"The dense kernel does not take this {list(weight.shape)} weight.")
    inputs, outputs = inputs.contiguous(), inputs.new_empty(*leading, rows)
    module.linear(
        *(inputs.data_ptr(), DTYPE_CODES[inputs.dtype], math.prod(leading), columns),
        *(weight.data_ptr(), rows, outputs.data_ptr(), torch.get_num_threads()),
    )
    return outputs


_OPERATOR = define_operator("dense_linear(Tensor inputs, Tensor weight) -> Tensor", _linear)
