"""The packing for Loadstone's own int4 and int8 matrix product, where that was built.

It computes in float32 from the canonical layout, so nothing is repacked to load or to save.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType

import torch

from loadstone import Encoding, Packing, SymmetricInt
from loadstone.builtin.cpu.extensions import (
    DTYPE_CODES,
    NOT_BUILT,
    define_operator,
    import_extension,
    is_turned_off,
)
from loadstone.builtin.cpu.integer import WithIntegerKernel

Fields = Mapping[str, torch.Tensor]

_MIN_GROUP = 32
_WHOLE_ROW = 1 << 40


@functools.cache
def _module() -> ModuleType | None:
    return import_extension("_matmul")


def pack(encoding: Encoding, rows: int, columns: int) -> Packing | None:
    if is_turned_off() or _module() is None:
        return None
    if not isinstance(encoding, SymmetricInt) or encoding.scale_dtype not in DTYPE_CODES:
        return None
    group = encoding.group_size or _WHOLE_ROW
    if group < _MIN_GROUP or group.bit_count() != 1:
        return None
    # The kernel cannot read a subclass that has a layout of its own.
    if type(encoding).canonical is not SymmetricInt.canonical:
        return None
    return Native(encoding, rows, columns)


@dataclass(frozen=True)
class Native(WithIntegerKernel):
    encoding: SymmetricInt

    kernel = "loadstone.symmetric_linear"

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        encoding = self.encoding
        outputs: torch.Tensor = _OPERATOR(
            inputs if inputs.dtype in DTYPE_CODES else inputs.float(),
            stored["packed"],
            stored["scale"],
            encoding.bits,
            encoding.group_size or _WHOLE_ROW,
            encoding.scale_dtype,
        )
        return outputs


def _linear(
    inputs: torch.Tensor,
    packed: torch.Tensor,
    scale: torch.Tensor,
    bits: int,
    group: int,
    scale_dtype: torch.dtype,
) -> torch.Tensor:
    module, (tokens, columns), rows = _module(), inputs.shape, packed.shape[0]
    if module is None:
        raise RuntimeError(NOT_BUILT)
    groups = -(-columns // group)
    # The kernel trusts its arguments. A sharding wrapper may have freed a parameter's memory.
    if (
        bits not in (4, 8)
        or group < _MIN_GROUP
        or group.bit_count() != 1
        or packed.nbytes != rows * -(-columns * bits // 32) * 4
        or scale.nbytes != rows * groups * scale_dtype.itemsize
        or (packed.nbytes and not (packed.data_ptr() and scale.data_ptr()))
    ):
        raise RuntimeError(
            f"Codes {list(packed.shape)} and scales {list(scale.shape)} do not hold an int{bits} "
            f"weight with {columns} inputs."
        )
    outputs = inputs.new_empty((tokens, rows))
    if not (tokens and rows and columns):
        return outputs.zero_()
    inputs, packed, scale = inputs.contiguous(), packed.contiguous(), scale.contiguous()
    module.linear(
        *(
            inputs.data_ptr(),
            DTYPE_CODES[inputs.dtype],
            tokens,
            columns,
            packed.data_ptr(),
            rows,
            bits,
        ),
        *(scale.data_ptr(), DTYPE_CODES[scale_dtype], groups, group.bit_length() - 1),
        *(outputs.data_ptr(), torch.get_num_threads()),
    )
    return outputs


_OPERATOR = define_operator(
    "symmetric_linear(Tensor inputs, Tensor packed, Tensor scale, int bits, int group, "
    "ScalarType scale_dtype) -> Tensor",
    _linear,
)
