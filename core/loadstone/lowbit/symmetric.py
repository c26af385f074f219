"""Symmetric integers with a scale for each group: the encoding that backends write kernels for."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from loadstone.lowbit import native
from loadstone.lowbit.encoding import Encoding, Fields, Packing

_NOT_FINITE = "it holds NaN or infinity"


@dataclass(frozen=True)
class SymmetricInt(Encoding):
    """``value = code * scale``, with one scale for each `group_size` columns, or for each row.

    The fields are ``codes`` (int8, ``[rows, columns]``) and ``scales`` (``[rows, groups]``). The
    last group of a row may be short. Scales are rounded to `scale_dtype` before the codes are
    found, so that a bfloat16 kernel computes with exactly the stored weight.
    """

    bits: int
    group_size: int | None = None
    scale_dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise ValueError(f"bits must be 4 or 8, not {self.bits}")

    @property
    def name(self) -> str:
        return f"int{self.bits}/" + (f"g{self.group_size}" if self.group_size else "row")

    @property
    def column_unit(self) -> int:
        return self.group_size or 1

    def groups(self, columns: int) -> int:
        """How many scales a row has."""
        return -(-columns // self.group_size) if self.group_size else 1

    def columns_to_read(self, start: int, stop: int, columns: int) -> tuple[int, int]:
        return (start, stop) if self.group_size else (0, columns)

    def _grouped(self, rows: torch.Tensor) -> torch.Tensor:
        """A float32 copy of shape ``[rows, groups, group]``, padded with zeros."""
        values = rows.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if self.group_size and (short := -rows.shape[1] % self.group_size):
            values = F.pad(values, (0, short))
        return values.view(len(rows), self.groups(rows.shape[1]), -1)

    def encode(self, rows: torch.Tensor) -> Fields:
        if not self._is_native(rows):
            return self._encode_in_torch(rows)
        columns = rows.shape[1]
        if short := -columns % native.COLUMN_UNIT:
            rows = F.pad(rows, (0, short))
        codes = rows.new_empty(rows.shape, dtype=torch.int8)
        scales = rows.new_empty((len(rows), self.groups(columns)), dtype=self.scale_dtype)
        if not native.quantize(rows, self.bits, self.group_size, codes, scales, packed=False):
            raise ValueError(_NOT_FINITE)
        return {"codes": codes[:, :columns], "scales": scales}

    def encode_canonical(self, rows: torch.Tensor, stored: Fields) -> None:
        count, columns = rows.shape
        fused = (
            # A subclass may round or pack in its own way.
            type(self) is SymmetricInt
            and self._is_native(rows)
            and columns % native.COLUMN_UNIT == 0
            and native.fills(codes := stored["packed"], count, columns * self.bits // 8)
            and native.fills(scales := stored["scale"], count, self.groups(columns) * 2)
        )
        if not fused:
            super().encode_canonical(rows, stored)
        elif not native.quantize(rows, self.bits, self.group_size, codes, scales, packed=True):
            raise ValueError(_NOT_FINITE)

    def _is_native(self, rows: torch.Tensor) -> bool:
        whole = (self.group_size or 0) % native.COLUMN_UNIT == 0
        return whole and self.scale_dtype == torch.bfloat16 and native.takes(rows)

    def _encode_in_torch(self, rows: torch.Tensor) -> Fields:
        """The rule itself, which native code follows to the bit."""
        values = self._grouped(rows)
        high, low = values.amax(-1), values.amin(-1)
        limit = 1 << (self.bits - 1)
        if self.bits == 4:
            # The value of largest magnitude takes the code -8, so that all 16 codes are used.
            scales = torch.where(high > -low, high, low).mul_(-1 / limit)
        else:
            scales = torch.maximum(high, -low).div_(high.new_tensor(limit - 1))
        scales = scales.to(self.scale_dtype)
        divisor = scales.float()
        if not math.isfinite(divisor.abs().max()):
            raise ValueError(_NOT_FINITE)
        zero = divisor == 0
        # The sign of a zero scale would depend on the order of a device's reductions.
        scales.masked_fill_(zero, 0)
        divisor = divisor.masked_fill(zero, 1)
        values.div_(divisor.unsqueeze(-1)).round_().clamp_(-limit, limit - 1)
        return {"codes": values.to(torch.int8).flatten(1)[:, : rows.shape[1]], "scales": scales}

    def decode(self, fields: Fields) -> torch.Tensor:
        codes = fields["codes"]
        values = self._grouped(codes).mul_(fields["scales"].float().unsqueeze(-1))
        return values.flatten(1)[:, : codes.shape[1]]

    def cut(self, fields: Fields, start: int, stop: int) -> Fields:
        scales = fields["scales"]
        if self.group_size:
            scales = scales[:, start // self.group_size : self.groups(stop)]
        return {"codes": fields["codes"][:, start:stop], "scales": scales}

    def canonical(self, rows: int, columns: int) -> Packing:
        return _PackQuantized(self, rows, columns)


@dataclass(frozen=True)
class _PackQuantized(Packing):
    """compressed-tensors' ``pack-quantized``: offset codes in int32 words, lowest bits first."""

    encoding: SymmetricInt

    def specs(self) -> Mapping[str, tuple[tuple[int, ...], torch.dtype]]:
        words = -(-self.columns * self.encoding.bits // 32)
        scale_bytes = self.encoding.groups(self.columns) * self.encoding.scale_dtype.itemsize
        return {
            "packed": ((self.rows, words), torch.int32),
            # As bytes, since neither gloo nor NCCL can send 16-bit integers.
            "scale": ((self.rows, scale_bytes), torch.uint8),
        }

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        bits, rows = self.encoding.bits, slice(start, start + len(fields["codes"]))
        data = fields["codes"].view(torch.uint8) + (1 << (bits - 1))
        if short := -self.columns % (32 // bits):
            data = F.pad(data, (0, short))
        if bits == 4:
            pairs = data.contiguous().view(torch.int16)
            data = (pairs | (pairs >> 4)).to(torch.uint8)
        stored["packed"][rows].view(torch.uint8).copy_(data)
        stored["scale"][rows].view(self.encoding.scale_dtype).copy_(fields["scales"])

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        """Also works on lazy tensors, and on a stack of matrices."""
        data = stored["packed"][..., start:stop, :].view(torch.uint8)
        if self.encoding.bits == 4:
            pairs = data.to(torch.int16)
            data = ((pairs | (pairs * 16)) & 0x0F0F).view(torch.uint8)
        codes = (data - (1 << (self.encoding.bits - 1))).view(torch.int8)
        scales = stored["scale"][..., start:stop, :].view(self.encoding.scale_dtype)
        return {"codes": codes[..., : self.columns], "scales": scales}

    def exported(self, stored: Fields) -> Fields:
        return {**stored, "scale": stored["scale"].view(self.encoding.scale_dtype)}

    def imported(self, tensors: Fields) -> Fields:
        scales = tensors["scale"].to(self.encoding.scale_dtype)
        return {**tensors, "scale": scales.contiguous().view(torch.uint8)}
