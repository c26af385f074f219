"""Packings for PyTorch's int4 and int8 matrix products on the CPU.

Both kernels are vectorised only for bfloat16 inputs, and ten to fifty times slower for others, so
inputs are cast whatever the model's dtype. Shapes are padded with zeros to what the kernels take.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from loadstone import Encoding, Packing, SymmetricInt

Fields = Mapping[str, torch.Tensor]
Specs = dict[str, tuple[tuple[int, ...], torch.dtype]]

_INT4_GROUPS = (32, 64, 128, 256)
_INT8_COLUMNS = 16
_ALIGNMENT = 64


def pack(encoding: Encoding, rows: int, columns: int) -> Packing | None:
    if not isinstance(encoding, SymmetricInt):
        return None
    if encoding.bits == 8 and encoding.group_size is None:
        return encoding.with_bfloat16_scales(Int8, rows, columns)
    if encoding.bits == 4 and encoding.group_size in _INT4_GROUPS and (tile := _probe_tile()):
        return encoding.with_bfloat16_scales(functools.partial(Int4, tile=tile), rows, columns)
    return None


@dataclass(frozen=True)
class Tile:
    """How the int4 kernel interleaves rows, which depends on the instruction set.

    A tile of `rows` rows is stored column by column, two rows to a byte. The high nibble holds
    the row half a tile further on if `halves`, and otherwise the next row.
    """

    rows: int
    halves: bool

    def _split_nibble_rows(self, codes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        half, columns = self.rows // 2, codes.shape[1]
        if self.halves:
            return codes.view(-1, 2, half, columns).unbind(1)
        return codes.view(-1, half, 2, columns).unbind(2)

    def pack(self, codes: torch.Tensor, out: torch.Tensor) -> None:
        low, high = self._split_nibble_rows(codes.contiguous().view(torch.uint8))
        # Bytes wrap around, so adding 0x88 offsets both signed codes by 8.
        packed = torch.add(low, high, alpha=16).add_(0x88)
        out.view(len(packed), -1, self.rows // 2).copy_(packed.transpose(1, 2))

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        columns = packed.shape[1] * 2
        pairs = packed.view(-1, columns, self.rows // 2).transpose(1, 2).contiguous()
        codes = packed.new_empty(len(packed), columns)
        low, high = self._split_nibble_rows(codes)
        torch.bitwise_and(pairs, 0xF, out=low)
        torch.bitwise_right_shift(pairs, 4, out=high)
        return codes.sub_(8).view(torch.int8)


@functools.cache
def _probe_tile() -> Tile | None:
    """Find the tile that matches PyTorch's packer on this CPU. That packer is too slow to use."""
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(-8, 8, (128, 64), generator=generator, dtype=torch.int8, device="cpu")
    expected = torch._convert_weight_to_int4pack_for_cpu(codes.int() + 8, 1)
    packed = torch.empty_like(expected)
    for tile in (Tile(rows, halves) for rows in (16, 32, 64) for halves in (True, False)):
        tile.pack(codes, packed)
        if torch.equal(packed, expected):
            return tile
    return None


@dataclass(frozen=True)
class Int4(Packing):
    encoding: SymmetricInt
    tile: Tile

    kernel = "aten._weight_int4pack_mm_for_cpu"
    compute_dtype = torch.bfloat16

    @property
    def row_unit(self) -> int:
        return self.tile.rows

    @property
    def _padded_columns(self) -> int:
        return self.round_up(self.columns, self.encoding.column_unit)

    def specs(self) -> Specs:
        rows = self.round_up(self.rows, self.tile.rows)
        return {
            "packed": ((rows, self._padded_columns // 2), torch.uint8),
            # Each word is a scale and a zero point, which is always 0.
            "scale": ((self.encoding.groups(self.columns), rows, 1), torch.int32),
        }

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        rows = self.round_up(len(fields["codes"]), self.tile.rows)
        codes = self.pad(fields["codes"], rows, self._padded_columns)
        self.tile.pack(codes, stored["packed"][start : start + rows])
        scales = self.pad(fields["scales"], rows, fields["scales"].shape[1])
        pairs = stored["scale"][:, start : start + rows, 0]
        pairs.copy_(scales.view(torch.uint16).T)

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        codes = self.tile.unpack(stored["packed"][start : self.round_up(stop, self.tile.rows)])
        scales = stored["scale"].view(torch.bfloat16)[:, start:stop, 0].T
        return {"codes": codes[: stop - start, : self.columns], "scales": scales}

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        outputs = torch._weight_int4pack_mm_for_cpu(
            self.pad(inputs.to(torch.bfloat16), len(inputs), self._padded_columns).contiguous(),
            stored["packed"],
            self.encoding.column_unit,
            stored["scale"].view(torch.bfloat16),
        )
        return outputs if outputs.shape[1] == self.rows else outputs[:, : self.rows].contiguous()


@dataclass(frozen=True)
class Int8(Packing):
    kernel = "aten._weight_int8pack_mm"
    compute_dtype = torch.bfloat16

    def specs(self) -> Specs:
        return {
            "packed": ((self.rows, self.round_up(self.columns, _INT8_COLUMNS)), torch.int8),
            "scale": ((2 * self.rows,), torch.uint8),
        }

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        codes, packed = fields["codes"], stored["packed"]
        rows = slice(start, start + len(codes))
        packed[rows] = self.pad(codes, len(codes), packed.shape[1])
        stored["scale"].view(torch.bfloat16)[rows] = fields["scales"][:, 0]

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        return {
            "codes": stored["packed"][start:stop, : self.columns],
            "scales": stored["scale"].view(torch.bfloat16)[start:stop, None],
        }

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        packed = stored["packed"]
        inputs = self.pad(inputs.to(torch.bfloat16), len(inputs), packed.shape[1]).contiguous()
        # The kernel makes aligned loads, and crashes on an address that does not allow them.
        inputs, packed = (
            tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
            for tensor in (inputs, packed)
        )
        return torch._weight_int8pack_mm(inputs, packed, stored["scale"].view(torch.bfloat16))
