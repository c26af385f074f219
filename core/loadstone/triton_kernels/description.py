"""How the Triton kernels are told of an encoding.

An operator takes only plain values, so the description travels as one string, which is parsed once.
"""

from __future__ import annotations

import base64
import functools
import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from loadstone.lowbit.encoding import Encoding
from loadstone.lowbit.grouped import GroupedEncoding
from loadstone.lowbit.scales import Scales
from loadstone.lowbit.symmetric import SymmetricInt

#: The keys of the canonical packing's tensors, in the order in which the kernels take them.
KEYS = ("packed", "scale", "outer_scale", "minimum", "outer_minimum", "zero_point")
#: Every kernel decodes this many columns at a time.
TILE_COLUMNS = 128

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)

Table = tuple[float, ...] | str | None


class Format(NamedTuple):
    """The constants that a kernel is compiled for.

    Attributes:
        ZERO: the zero point, unless each group stores one.
        GROUP: the columns that share a scale, or 0 for a row.
        SPAN: the groups that share an outer scale, or 0 for a row.
        RUN: a power of two. This many columns, from any multiple of it, are in one group.
    """

    BITS: int
    ZERO: int
    GROUP: int
    SPAN: int
    RUN: int
    SCALE_BITS: int
    SCALE_DIVIDES: bool
    MINIMUM_BITS: int
    MINIMUM_DIVIDES: bool


class Weight(NamedTuple):
    """What a kernel is given at each launch. The tables hold the float32 value of each code."""

    rows: int
    words: int
    columns: int
    groups: int
    outer_groups: int
    offset: int
    codebook: torch.Tensor | None
    scale_table: torch.Tensor | None
    minimum_table: torch.Tensor | None
    group_index: torch.Tensor | None
    packed: torch.Tensor
    scale: torch.Tensor
    outer_scale: torch.Tensor | None = None
    minimum: torch.Tensor | None = None
    outer_minimum: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None


def as_grouped(encoding: Encoding) -> GroupedEncoding | None:
    """The general encoding with the same bytes and values, if the kernels can read this one."""
    # A subclass may have a layout or a formula of its own.
    methods = type(encoding).canonical, type(encoding).decode
    if isinstance(encoding, GroupedEncoding):
        return encoding if methods == (GroupedEncoding.canonical, GroupedEncoding.decode) else None
    if not isinstance(encoding, SymmetricInt) or encoding.scale_dtype not in _FLOATS:
        return None
    if methods != (SymmetricInt.canonical, SymmetricInt.decode):
        return None
    bits, scales = encoding.bits, Scales(encoding.scale_dtype)
    return GroupedEncoding("int", bits, encoding.group_size, scales, zero_point=1 << (bits - 1))


def describe(encoding: GroupedEncoding, columns: int) -> str:
    size, offset, index = encoding.group_size or 0, encoding.offset, None
    if encoding.group_index is not None:
        index = base64.b64encode(encoding.group_index[4 * offset : 4 * (offset + columns)]).decode()
    book = encoding.codebook
    tables: list[Table] = [_name(book) if isinstance(book, torch.dtype) else book]
    dtypes = {"packed": "int32"}
    for key, kind in (("scale", encoding.scales), ("minimum", encoding.minimums)):
        tables.append(_name(kind.dtype) if kind and kind.dtype != kind.field_dtype else None)
        if kind is not None:
            dtypes[key] = _name(kind.field_dtype)
        if kind is not None and kind.outer is not None:
            dtypes[f"outer_{key}"] = _name(kind.outer)
    if encoding.zero_point == "stored":
        dtypes["zero_point"] = "uint8"
    minimums = encoding.minimums or Scales()
    constants = Format(
        BITS=encoding.bits,
        ZERO=0 if isinstance(encoding.zero_point, str) else encoding.zero_point,
        GROUP=size,
        SPAN=encoding.outer_size // size if encoding.outer_size else 0,
        RUN=1 if index else math.gcd(TILE_COLUMNS, size, offset if size else 0),
        SCALE_BITS=encoding.scales.bits,
        SCALE_DIVIDES=encoding.scales.divides,
        MINIMUM_BITS=minimums.bits,
        MINIMUM_DIVIDES=minimums.divides,
    )
    sizes = columns, encoding.groups(columns), encoding.outer_groups(columns), offset
    return json.dumps([sizes, tables, index, dtypes, constants], default=lambda n: n.item())


def bind(description: str, stored: Sequence[torch.Tensor]) -> tuple[Weight, Format]:
    """A kernel's arguments for the stored tensors, which are in the order of `KEYS`.

    A stack becomes one weight with the rows of all its matrices.
    """
    shared, dtypes, constants = _parse(description, stored[0].device)
    typed = zip(dtypes.items(), stored, strict=True)
    tensors = {key: part.contiguous().view(dtype) for (key, dtype), part in typed}
    *rows, words = stored[0].shape
    return Weight._make((math.prod(rows), words, *shared, *map(tensors.get, KEYS))), constants


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


# Neither cache evicts, because a captured CUDA graph keeps the addresses of these small tensors.
@functools.cache
def _parse(
    description: str, device: torch.device
) -> tuple[tuple[object, ...], dict[str, torch.dtype], Format]:
    sizes, tables, index, dtypes, constants = json.loads(description)
    tables = [_values(tuple(each) if isinstance(each, list) else each, device) for each in tables]
    if index is not None:
        index = torch.frombuffer(bytearray(base64.b64decode(index)), dtype=torch.int32).to(device)
    typed = {key: getattr(torch, dtypes[key]) for key in KEYS if key in dtypes}
    return (*sizes, *tables, index), typed, Format(*constants)


@functools.cache
def _values(table: Table, device: torch.device) -> torch.Tensor | None:
    if isinstance(table, str):
        codes = torch.arange(256, dtype=torch.uint8, device="cpu")
        return codes.view(getattr(torch, table)).float().to(device)
    return None if table is None else torch.tensor(table, dtype=torch.float32, device=device)
