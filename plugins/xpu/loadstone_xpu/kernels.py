"""Packings for PyTorch's int4 and int8 matrix products on XPU, which run on oneDNN.

Both are full matrix products, so they serve any batch. Inputs are cast to bfloat16: the int4
kernel takes no float32, and its scales should be of the inputs' dtype.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from loadstone import Encoding, Packing, SymmetricInt

Fields = Mapping[str, torch.Tensor]
Specs = dict[str, tuple[tuple[int, ...], torch.dtype]]

# With rows padded to this, each matrix of a stack starts on the 64 bytes that oneDNN prefers.
_ROW_UNIT = 64
_GROUP_UNIT = 32


def pack(encoding: Encoding, rows: int, columns: int) -> Packing | None:
    if not isinstance(encoding, SymmetricInt):
        return None
    if encoding.bits == 8 and encoding.group_size is None:
        return Int8(encoding, rows, columns)
    if encoding.bits == 4 and encoding.group_size and encoding.group_size % _GROUP_UNIT == 0:
        return encoding.with_bfloat16_scales(Int4, rows, columns)
    return None


@dataclass(frozen=True)
class _OneDnnPacking(Packing):
    encoding: SymmetricInt

    compute_dtype = torch.bfloat16
    row_unit = _ROW_UNIT

    @property
    def _shape(self) -> tuple[int, int]:
        unit = self.encoding.group_size or _GROUP_UNIT
        return self.round_up(self.rows, _ROW_UNIT), self.round_up(self.columns, unit)

    @abstractmethod
    def _matmul(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor: ...

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        inputs = self.pad(inputs.to(torch.bfloat16), inputs.shape[0], self._shape[1]).contiguous()
        if not torch.compiler.is_compiling() and inputs.storage_offset():
            inputs = inputs.clone()
        # The kernels run on the current device, wherever the tensors are.
        with torch.xpu.device(inputs.device):
            outputs = self._matmul(stored, inputs)
        return outputs if outputs.shape[1] == self.rows else outputs[:, : self.rows].contiguous()


@dataclass(frozen=True)
class Int4(_OneDnnPacking):
    """``(code - zero) * scale``, with unsigned codes in rows, the even column in the low nibble."""

    kernel = "aten._weight_int4pack_mm_with_scales_and_zeros"

    def specs(self) -> Specs:
        rows, columns = self._shape
        groups = self.encoding.groups(columns)
        return {
            "packed": ((rows, columns // 8), torch.int32),
            "scale": ((groups, 2 * rows), torch.uint8),
            "zero": ((groups, rows), torch.int8),
        }

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        padded = self.round_up(len(fields["codes"]), _ROW_UNIT)
        rows = slice(start, start + padded)
        codes = self.pad(fields["codes"], padded, self._shape[1]).view(torch.uint8)
        # Bytes wrap around, so adding 0x88 offsets both signed codes by 8.
        pairs = torch.add(codes[:, ::2], codes[:, 1::2], alpha=16).add_(0x88)
        stored["packed"][rows].view(torch.uint8).copy_(pairs)
        target = stored["scale"].view(torch.bfloat16)[:, rows]
        target.copy_(self.pad(fields["scales"], padded, len(target)).T)
        stored["zero"][:, rows].fill_(8)

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        pairs = stored["packed"][start:stop].view(torch.uint8)
        codes = torch.stack([pairs & 0xF, pairs >> 4], dim=-1).flatten(1).sub_(8).view(torch.int8)
        scales = stored["scale"].view(torch.bfloat16)[:, start:stop].T
        return {"codes": codes[:, : self.columns], "scales": scales}

    def _matmul(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        return torch._weight_int4pack_mm_with_scales_and_zeros(
            inputs,
            stored["packed"],
            self.encoding.column_unit,
            stored["scale"].view(torch.bfloat16),
            stored["zero"],
        )


@dataclass(frozen=True)
class Int8(_OneDnnPacking):
    kernel = "aten._weight_int8pack_mm"

    def specs(self) -> Specs:
        # Scales are in float32, which holds any exactly, and which the kernel would cast them to.
        return {"packed": (self._shape, torch.int8), "scale": (self._shape[:1], torch.int32)}

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        padded = self.round_up(len(fields["codes"]), _ROW_UNIT)
        rows = slice(start, start + padded)
        stored["packed"][rows].copy_(self.pad(fields["codes"], padded, self._shape[1]))
        scales = self.pad(fields["scales"], padded, 1)
        stored["scale"][rows].view(torch.float32).copy_(scales[:, 0])

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        scales = stored["scale"][start:stop, None].view(torch.float32)
        return {
            "codes": stored["packed"][start:stop, : self.columns],
            "scales": scales.to(self.encoding.scale_dtype),
        }

    def _matmul(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        scales = stored["scale"].view(torch.float32)
        return torch._weight_int8pack_mm(inputs, stored["packed"], scales)
