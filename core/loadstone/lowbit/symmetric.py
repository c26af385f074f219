"""Symmetric integers with a scale for each group: the encoding that backends write kernels for."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from loadstone.lowbit import native
from loadstone.lowbit.encoding import Encoding, Fields, Packing
from loadstone.lowbit.finite import NOT_FINITE, check_finite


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

    def _group(self, rows: torch.Tensor) -> torch.Tensor:
        """A float32 copy of shape ``[rows, groups, group]``, padded with zeros."""
        values = rows.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if self.group_size and (padding := -rows.shape[1] % self.group_size):
            values = F.pad(values, (0, padding))
        return values.view(len(rows), self.groups(rows.shape[1]), -1)

    def encode(self, rows: torch.Tensor) -> Fields:
        if not self._can_use_native(rows):
            return self._encode_in_torch(rows)
        columns = rows.shape[1]
        if padding := -columns % native.COLUMN_UNIT:
            rows = F.pad(rows, (0, padding))
        codes = rows.new_empty(rows.shape, dtype=torch.int8)
        scales = rows.new_empty((len(rows), self.groups(columns)), dtype=self.scale_dtype)
        if not native.quantize(rows, self.bits, self.group_size, codes, scales, packed=False):
            raise ValueError(NOT_FINITE)
        return {"codes": codes[:, :columns], "scales": scales}

    def encode_canonical(self, rows: torch.Tensor, stored: Fields) -> None:
        count, columns = rows.shape
        fused = (
            # A subclass may round or pack in its own way.
            type(self) is SymmetricInt
            and self._can_use_native(rows)
            and columns % native.COLUMN_UNIT == 0
            and native.can_write(codes := stored["packed"], count, columns * self.bits // 8)
            and native.can_write(scales := stored["scale"], count, self.groups(columns) * 2)
        )
        if not fused:
            super().encode_canonical(rows, stored)
        elif not native.quantize(rows, self.bits, self.group_size, codes, scales, packed=True):
            raise ValueError(NOT_FINITE)

    def _can_use_native(self, rows: torch.Tensor) -> bool:
        is_aligned = (self.group_size or 0) % native.COLUMN_UNIT == 0
        return is_aligned and self.scale_dtype == torch.bfloat16 and native.can_read(rows)

    def _encode_in_torch(self, rows: torch.Tensor) -> Fields:
        """The rule itself, which native code follows to the bit."""
        values = self._group(rows)
        high, low = values.amax(-1), values.amin(-1)
        limit = 1 << (self.bits - 1)
        if self.bits == 4:
            # The value of largest magnitude takes the code -8, so that all 16 codes are used.
            scales = torch.where(high > -low, high, low).mul_(-1 / limit)
        else:
            scales = torch.maximum(high, -low).div_(high.new_full((), limit - 1))
        scales = scales.to(self.scale_dtype)
        divisor = scales.float()
        check_finite(divisor)
        zero = divisor == 0
        # The sign of a zero scale would depend on the order of a device's reductions.
        scales.masked_fill_(zero, 0)
        divisor = divisor.masked_fill(zero, 1)
        values.div_(divisor.unsqueeze(-1)).round_().clamp_(-limit, limit - 1)
        return {"codes": values.to(torch.int8).flatten(1)[:, : rows.shape[1]], "scales": scales}

    def decode(self, fields: Fields) -> torch.Tensor:
        codes = fields["codes"]
        values = self._group(codes).mul_(fields["scales"].float().unsqueeze(-1))
        return values.flatten(1)[:, : codes.shape[1]]

    def cut(self, fields: Fields, start: int, stop: int) -> Fields:
        scales = fields["scales"]
        if self.group_size:
            scales = scales[:, start // self.group_size : self.groups(stop)]
        return {"codes": fields["codes"][:, start:stop], "scales": scales}

    def canonical(self, rows: int, columns: int) -> Packing:
        return _PackQuantized(self, rows, columns)

    def with_bfloat16_scales(
        self, packing: Callable[[SymmetricInt, int, int], Packing], rows: int, columns: int
    ) -> Packing:
        """``packing(self, rows, columns)``, for a packing that stores only bfloat16 scales.

        Other tools save float16 or float32 scales. The kernel gets those rounded to bfloat16, and
        an exact copy is stored as ``exact_scale``, so that the weight reads back unchanged.
        """
        if self.scale_dtype == torch.bfloat16:
            return packing(self, rows, columns)
        inner = packing(replace(self, scale_dtype=torch.bfloat16), rows, columns)
        return _RoundedScales(self, rows, columns, inner)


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
        if padding := -self.columns % (32 // bits):
            data = F.pad(data, (0, padding))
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


@dataclass(frozen=True)
class _RoundedScales(Packing):
    """A packing with bfloat16 scales, and the exact scales beside it."""

    encoding: SymmetricInt
    inner: Packing

    @property
    def compute_dtype(self) -> torch.dtype | None:
        return self.inner.compute_dtype

    @property
    def kernel(self) -> str | None:
        return self.inner.kernel

    @property
    def row_unit(self) -> int:
        return self.inner.row_unit

    def specs(self) -> Mapping[str, tuple[tuple[int, ...], torch.dtype]]:
        width = self.encoding.groups(self.columns) * self.encoding.scale_dtype.itemsize
        return {**self.inner.specs(), "exact_scale": ((self.rows, width), torch.uint8)}

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        scales = fields["scales"]
        self.inner.write(stored, start, {**fields, "scales": scales.bfloat16()})
        stored["exact_scale"][start : start + len(scales)].view(scales.dtype).copy_(scales)

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        scales = stored["exact_scale"][start:stop].view(self.encoding.scale_dtype)
        return {**self.inner.read(stored, start, stop), "scales": scales}

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        return self.inner.linear(stored, inputs)
