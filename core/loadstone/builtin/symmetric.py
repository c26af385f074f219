"""The int4 and int8 quantizers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import loadstone
from loadstone import Quantizer, hookimpl

if TYPE_CHECKING:
    from loadstone import Backend, Encoding, Param, Quantization

_INT4_GROUP_SIZE = 32


@hookimpl
def quantize() -> list[Quantizer]:
    return [
        Quantizer("int4", _choose_int4, aliases=["sym_int4"]),
        Quantizer("int8", _choose_int8, aliases=["sym_int8"]),
    ]


def _choose_int4(param: Param, options: Quantization, backend: Backend) -> Encoding:
    return _make_encoding(4, options.group_size or backend.group_size or _INT4_GROUP_SIZE, param)


def _choose_int8(param: Param, options: Quantization, backend: Backend) -> Encoding:
    return _make_encoding(8, options.group_size, param)


def _make_encoding(bits: int, group_size: int | None, param: Param) -> Encoding:
    # A group far wider than the row would be mostly padding, and is the same as one for each row.
    if group_size is not None and group_size > max(256, param.shape[param.input_dim or 0]):
        group_size = None
    return loadstone.SymmetricInt(bits, group_size)
