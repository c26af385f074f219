"""How the native kernel is told of a `GroupedEncoding`.

An operator takes only plain values, and converts each at every call. So the whole description
travels as one string of JSON, which is parsed once.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from loadstone import GroupedEncoding, Scales
from loadstone.builtin.cpu.extensions import DTYPE_CODES

#: The kernel takes this many columns at a time, all from one group.
UNIT = 16

# The enums of native/codes.h and native/fields.h.
_EVEN_WIDTH, _ODD_WIDTH, _NIBBLES, _TABLE, _SHORT_TABLE = range(5)
_FP8_KINDS = {torch.float8_e4m3fn: 5, torch.float8_e5m2: 6}
_BIT_FIELDS = 5
_NUMBER_TYPES = {
    **DTYPE_CODES,
    torch.int8: 3,
    torch.uint8: 4,
    torch.float8_e4m3fn: 6,
    torch.float8_e5m2: 7,
    torch.float8_e8m0fnu: 8,
}
_TABLE_SIZE = 16
_WHOLE_ROW = 1 << 40


@dataclass(frozen=True)
class Description:
    """A parsed description.

    Attributes:
        columns: how many inputs the weight has.
        row_bytes: the size of a row of each stored tensor.
        table_bytes: the size of each of act-order's tables, which follow those tensors.
        struct: the ``Weight`` of native/grouped_weight.h.
    """

    name: str
    columns: int
    row_bytes: tuple[int, ...]
    table_bytes: tuple[int, ...]
    struct: bytes


def has_kernel(encoding: GroupedEncoding) -> bool:
    book = encoding.codebook
    if book is not None and (
        len(book) != _TABLE_SIZE if isinstance(book, tuple) else book not in _FP8_KINDS
    ):
        return False
    if encoding.group_size is None:
        return True
    starts_a_unit = encoding.group_index is not None or encoding.offset % UNIT == 0
    return encoding.group_size % UNIT == 0 and starts_a_unit


def describe(encoding: GroupedEncoding, columns: int, stored_columns: int) -> str:
    """Act-order weights that differ only in their order have the same description."""
    fields = {
        each.name: getattr(encoding, each.name) for each in dataclasses.fields(GroupedEncoding)
    }
    if encoding.group_index is not None:
        fields |= {"group_index": len(encoding.group_index), "offset": 0}
    return json.dumps([columns, stored_columns, fields], default=_to_json)


def _to_json(value: Scales | torch.dtype | np.generic) -> object:
    if isinstance(value, torch.dtype):
        return {"torch": str(value).partition(".")[2]}
    return vars(value) if isinstance(value, Scales) else value.item()


def _from_json(value: dict[str, Any]) -> object:
    if "torch" in value:
        return getattr(torch, value["torch"])
    if "dtype" in value:
        return Scales(**value)
    if isinstance(value["codebook"], list):
        value["codebook"] = tuple(value["codebook"])
    if value["group_index"] is not None:
        value["group_index"] = bytes(value["group_index"])
    return GroupedEncoding(**value)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Description:
    columns, stored_columns, encoding = json.loads(text, object_hook=_from_json)
    is_sorted = encoding.group_index is not None
    has_whole_rows = stored_columns % UNIT == 0 if is_sorted else stored_columns == columns
    if not has_kernel(encoding) or not has_whole_rows or encoding.offset < 0:
        raise RuntimeError(f"The native kernel does not take this {encoding.name} weight.")
    specs = encoding.canonical(1, stored_columns).specs()
    row_bytes = {key: shape[1] * dtype.itemsize for key, (shape, dtype) in specs.items()}
    return Description(
        encoding.name,
        columns,
        tuple(row_bytes.values()),
        (4 * stored_columns, 4 * stored_columns // UNIT) if is_sorted else (),
        _struct(encoding, stored_columns, row_bytes),
    )


def _struct(encoding: GroupedEncoding, columns: int, row_bytes: dict[str, int]) -> bytes:
    groups, size = encoding.groups(columns), encoding.group_size or _WHOLE_ROW
    # Stored zero points lie around the middle code, and taking that away early loses fewer bits.
    middle = 1 << (encoding.bits - 1) if encoding.codebook is None else 0
    centre = middle if encoding.zero_point == "stored" else encoding.zero_point
    span = encoding.outer_size // size if encoding.outer_size else groups
    numbers = [_kind(encoding), centre, size // UNIT, encoding.offset // UNIT, span]

    fields = {"packed": (0, encoding.bits, columns, False)}
    for key, kind in (("scale", encoding.scales), ("minimum", encoding.minimums)):
        if kind is not None:
            code = _NUMBER_TYPES[kind.dtype] if kind.bits == 8 else _BIT_FIELDS
            fields[key] = code, kind.bits, groups, False
        if kind is not None and kind.outer is not None:
            count = encoding.outer_groups(columns)
            fields[f"outer_{key}"] = _NUMBER_TYPES[kind.outer], 8, count, kind.divides
    if encoding.zero_point == "stored":
        fields["zero_point"] = _NUMBER_TYPES[torch.uint8], 8, groups, False
    for key in ("packed", "scale", "outer_scale", "minimum", "outer_minimum", "zero_point"):
        numbers += [*fields.get(key, (0, 0, 0, False)), row_bytes.get(key, 0), 0]

    table = encoding.codebook if isinstance(encoding.codebook, tuple) else [0] * _TABLE_SIZE
    return struct.pack(f"{len(numbers)}q{_TABLE_SIZE}f", *numbers, *table)


def _kind(encoding: GroupedEncoding) -> int:
    if encoding.codebook is None:
        return _NIBBLES if encoding.bits == 4 else _ODD_WIDTH if encoding.bits % 2 else _EVEN_WIDTH
    if not isinstance(encoding.codebook, tuple):
        return _FP8_KINDS[encoding.codebook]
    fits_bfloat16 = all(struct.pack("<f", value)[:2] == bytes(2) for value in encoding.codebook)
    return _SHORT_TABLE if fits_bfloat16 else _TABLE
