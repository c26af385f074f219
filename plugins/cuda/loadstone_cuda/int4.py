"""int4 on PyTorch's tensor-core kernel, ``aten._weight_int4pack_mm``.

It computes ``(code - 8) * scale + zero`` in bfloat16. Shapes are padded with zeros to its tiles.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from loadstone import Packing, SymmetricInt

Fields = Mapping[str, torch.Tensor]
Specs = dict[str, tuple[tuple[int, ...], torch.dtype]]

GROUP_SIZES = (32, 64, 128, 256)
#: The kernel unpacks the weight anew for every 16 inputs. Beyond this many, once is better.
MAX_BATCH = 256

_TILE_ROWS = 8
#: Each tile of rows takes a place on the second axis of the launch grid, which has 65,535.
MAX_ROWS = 65535 * _TILE_ROWS
# Tiles of 16 columns that lie together. With 8, the most, each thread loads 16 bytes at once.
_INNER_TILES = 8
_SPAN = 16 * _INNER_TILES


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _padded(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    if matrix.shape == (rows, columns):
        return matrix
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))


@dataclass(frozen=True)
class Int4(Packing):
    encoding: SymmetricInt

    kernel = "aten._weight_int4pack_mm"
    compute_dtype = torch.bfloat16
    row_unit = _TILE_ROWS

    @property
    def _columns(self) -> int:
        return _round_up(self.columns, max(_SPAN, self.encoding.column_unit))

    def specs(self) -> Specs:
        rows, columns = _round_up(self.rows, _TILE_ROWS), self._columns
        specs: Specs = {
            "packed": ((rows // _TILE_ROWS, columns // _SPAN, 32, _INNER_TILES // 2), torch.int32),
            # Each word is a scale and a zero point, which is always 0.
            "scale": ((self.encoding.groups(columns), rows, 1), torch.int32),
        }
        if self.encoding.scale_dtype != torch.bfloat16:
            # Another tool's wider scales are rounded for the kernel, and kept for everything else.
            width = self.encoding.groups(self.columns) * self.encoding.scale_dtype.itemsize
            specs["exact_scale"] = (self.rows, width), torch.uint8
        return specs

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        count, scales = len(fields["codes"]), fields["scales"]
        rows = _round_up(count, _TILE_ROWS)
        codes = _padded(fields["codes"], rows, self._columns).view(torch.uint8)
        # The even column goes in the high nibble. Bytes wrap around, so 0x88 offsets both by 8.
        pairs = torch.add(codes[:, 1::2], codes[:, ::2], alpha=16).add_(0x88).contiguous()
        tiles = slice(start // _TILE_ROWS, (start + rows) // _TILE_ROWS)
        stored["packed"][tiles].copy_(torch._convert_weight_to_int4pack(pairs, _INNER_TILES))
        target = stored["scale"].view(torch.bfloat16)[:, start : start + rows]
        target.copy_(F.pad(_padded(scales, rows, len(target)).T.unsqueeze(-1), (0, 1)))
        if "exact_scale" in stored:
            stored["exact_scale"][start : start + count].view(scales.dtype).copy_(scales)

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        data = stored["packed"][start // _TILE_ROWS : -(-stop // _TILE_ROWS)].view(torch.uint8)
        nibbles = torch.stack([data & 0xF, data >> 4], dim=-1)
        # Four threads share a row. For 32 columns each has a word: its four even ones, then its
        # four odd ones. So within a span, column = 32 * word + 8 * pair + 2 * thread + parity.
        tile, span, row, thread, word, parity, pair = range(7)
        nibbles = nibbles.view(len(data), -1, _TILE_ROWS, 4, _INNER_TILES // 2, 2, 4)
        codes = nibbles.permute(tile, row, span, word, pair, thread, parity)
        codes = codes.reshape(-1, self._columns).sub_(8).view(torch.int8)
        if "exact_scale" in stored:
            scales = stored["exact_scale"][start:stop].view(self.encoding.scale_dtype)
        else:
            groups = self.encoding.groups(self.columns)
            scales = stored["scale"].view(torch.bfloat16)[:groups, start:stop, 0].T
        return {"codes": codes[: stop - start, : self.columns], "scales": scales}

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        if inputs.shape[0] > MAX_BATCH:
            return None
        inputs = _padded(inputs.to(torch.bfloat16), inputs.shape[0], self._columns).contiguous()
        # The kernel loads two inputs at a time, and faults on an address that does not allow it.
        if not torch.compiler.is_compiling() and inputs.storage_offset() % 2:
            inputs = inputs.clone()
        outputs = torch._weight_int4pack_mm(
            inputs,
            stored["packed"],
            self.encoding.column_unit,
            stored["scale"].view(torch.bfloat16),
        )
        return outputs if outputs.shape[1] == self.rows else outputs[:, : self.rows].contiguous()
