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

GROUP_SIZES = (32, 64, 128, 256)
#: The kernel unpacks the weight again for every 16 inputs, so a larger batch dequantizes it once.
MAX_BATCH = 256

_TILE_ROWS = 8
#: Each tile of rows takes a place on the second axis of the launch grid, which has 65,535.
MAX_ROWS = 65535 * _TILE_ROWS
# This many 16-column tiles are interleaved. With 8, the maximum, a thread loads 16 bytes at once.
_INNER_TILES = 8
_SPAN = 16 * _INNER_TILES


@dataclass(frozen=True)
class Int4(Packing):
    encoding: SymmetricInt

    kernel = "aten._weight_int4pack_mm"
    compute_dtype = torch.bfloat16
    row_unit = _TILE_ROWS

    @property
    def _padded_columns(self) -> int:
        return self.round_up(self.columns, max(_SPAN, self.encoding.column_unit))

    def specs(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        rows, columns = self.round_up(self.rows, _TILE_ROWS), self._padded_columns
        return {
            "packed": ((rows // _TILE_ROWS, columns // _SPAN, 32, _INNER_TILES // 2), torch.int32),
            # Each word is a scale and a zero point, which is always 0.
            "scale": ((self.encoding.groups(columns), rows, 1), torch.int32),
        }

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        rows = self.round_up(len(fields["codes"]), _TILE_ROWS)
        codes = self.pad(fields["codes"], rows, self._padded_columns).view(torch.uint8)
        # The even column goes in the high nibble. Bytes wrap around, so 0x88 offsets both by 8.
        pairs = torch.add(codes[:, 1::2], codes[:, ::2], alpha=16).add_(0x88).contiguous()
        tiles = slice(start // _TILE_ROWS, (start + rows) // _TILE_ROWS)
        stored["packed"][tiles].copy_(torch._convert_weight_to_int4pack(pairs, _INNER_TILES))
        target = stored["scale"].view(torch.bfloat16)[:, start : start + rows]
        target.copy_(F.pad(self.pad(fields["scales"], rows, len(target)).T.unsqueeze(-1), (0, 1)))

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        data = stored["packed"][start // _TILE_ROWS : -(-stop // _TILE_ROWS)].view(torch.uint8)
        nibbles = torch.stack([data & 0xF, data >> 4], dim=-1)
        # Four threads share a row. For 32 columns each has a word: its four even ones, then its
        # four odd ones. So within a span, column = 32 * word + 8 * pair + 2 * thread + parity.
        tile, span, row, thread, word, parity, pair = range(7)
        nibbles = nibbles.view(len(data), -1, _TILE_ROWS, 4, _INNER_TILES // 2, 2, 4)
        codes = nibbles.permute(tile, row, span, word, pair, thread, parity)
        codes = codes.reshape(-1, self._padded_columns).sub_(8).view(torch.int8)
        groups = self.encoding.groups(self.columns)
        scales = stored["scale"].view(torch.bfloat16)[:groups, start:stop, 0].T
        return {"codes": codes[: stop - start, : self.columns], "scales": scales}

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        if inputs.shape[0] > MAX_BATCH:
            return None
        inputs = self.pad(
            inputs.to(torch.bfloat16), inputs.shape[0], self._padded_columns
        ).contiguous()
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
