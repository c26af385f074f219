"""The quantizers beyond int4 and int8: other widths, zero points, NF4 and the small floats."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import loadstone
from loadstone import OptionError, Quantizer, hookimpl

if TYPE_CHECKING:
    from loadstone import Backend, Encoding, Param, Quantization

_GROUP_SIZE = 32
_NF4_GROUP_SIZE = 64


@hookimpl
def quantize() -> list[Quantizer]:
    symmetric = [
        Quantizer(f"int{bits}", partial(_integer, bits, True), aliases=[f"sym_int{bits}"])
        for bits in (2, 3, 5, 6, 7)
    ]
    asymmetric = [Quantizer(f"asym_int{b}", partial(_integer, b, False)) for b in range(2, 9)]
    return [
        *symmetric,
        *asymmetric,
        Quantizer("nf4", _nf4),
        Quantizer("fp8", _fp8),
        Quantizer("mxfp4", _mxfp4),
        Quantizer("nvfp4", _nvfp4),
    ]


def _integer(
    bits: int, symmetric: bool, param: Param, options: Quantization, backend: Backend
) -> Encoding:
    size = options.group_size or _GROUP_SIZE
    return loadstone.GroupedEncoding.integer(bits, size, symmetric=symmetric)


def _nf4(param: Param, options: Quantization, backend: Backend) -> Encoding:
    return loadstone.GroupedEncoding.nf4(options.group_size or _NF4_GROUP_SIZE)


def _fp8(param: Param, options: Quantization, backend: Backend) -> Encoding:
    return loadstone.GroupedEncoding.fp8(options.group_size)


def _mxfp4(param: Param, options: Quantization, backend: Backend) -> Encoding:
    return _with_fixed_groups(loadstone.GroupedEncoding.mxfp4(), options)


def _nvfp4(param: Param, options: Quantization, backend: Backend) -> Encoding:
    return _with_fixed_groups(loadstone.GroupedEncoding.nvfp4(), options)


def _with_fixed_groups(encoding: loadstone.GroupedEncoding, options: Quantization) -> Encoding:
    if options.group_size not in (None, encoding.group_size):
        raise OptionError(
            f"{encoding.scheme} always has groups of {encoding.group_size}. Leave group_size out."
        )
    return encoding
