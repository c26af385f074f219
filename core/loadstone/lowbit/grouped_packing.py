"""The canonical packing of `GroupedEncoding`: each field as rows of bytes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from loadstone.lowbit.bits import pack_bits, unpack_bits
from loadstone.lowbit.encoding import Fields, Packing


@dataclass(frozen=True)
class FieldSpec:
    """A field with `count` values in a row, and the `key` of the tensor that stores it."""

    name: str
    key: str
    count: int
    dtype: torch.dtype
    bits: int = 8

    @property
    def row_bytes(self) -> int:
        return -(-self.count * self.dtype.itemsize * self.bits // 8)


@dataclass(frozen=True)
class GroupedPacking(Packing):
    """``packed`` has the codes in int32 words, lowest bits first, as `SymmetricInt` has them."""

    fields: tuple[FieldSpec, ...]

    def specs(self) -> Mapping[str, tuple[tuple[int, ...], torch.dtype]]:
        codes, *others = self.fields
        return {
            codes.key: ((self.rows, -(-codes.row_bytes // 4)), torch.int32),
            **{each.key: ((self.rows, each.row_bytes), torch.uint8) for each in others},
        }

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        for each in self.fields:
            values = fields[each.name]
            data = stored[each.key][start : start + len(values)].view(torch.uint8)
            data[:, each.row_bytes :] = 0
            target = data[:, : each.row_bytes].view(each.dtype)
            target.copy_(pack_bits(values, each.bits))

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        fields = {}
        for each in self.fields:
            data = stored[each.key][start:stop].view(each.dtype)
            fields[each.name] = unpack_bits(data, each.bits)[:, : each.count]
        return fields

    def exported(self, stored: Fields) -> Fields:
        typed = {each.key: stored[each.key].view(each.dtype) for each in self.fields[1:]}
        return {**stored, **typed}

    def imported(self, tensors: Fields) -> Fields:
        stored = dict(tensors)
        for each in self.fields[1:]:
            part = tensors[each.key]
            part = part.to(each.dtype) if each.dtype.is_floating_point else part
            stored[each.key] = part.contiguous().view(torch.uint8)
        return stored
