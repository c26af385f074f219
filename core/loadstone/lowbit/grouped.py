"""The general encoding, in which every quantized format describes its weights.

Pickled models name `GroupedEncoding` and its fields, which must stay in this module.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F

from loadstone.lowbit import rounding
from loadstone.lowbit.encoding import Encoding, Fields, Packing
from loadstone.lowbit.fitted_rounding import IntegerGroups, round_by_fitting
from loadstone.lowbit.grouped_packing import FieldSpec, GroupedPacking
from loadstone.lowbit.scales import Scales, look_up
from loadstone.lowbit.symmetric import SymmetricInt

# A cut at a multiple of this leaves whole vectors of columns for a kernel.
_CUT_UNIT = 32


@dataclass(frozen=True)
class GroupedEncoding(Encoding):
    """``value = scale * (codebook[code] - zero_point) + minimum``, for groups within each row.

    The fields are ``codes`` (uint8) and ``scales``, and where they apply ``zero_points`` (uint8),
    ``minimums``, ``outer_scales`` and ``outer_minimums``. A scale that several rows share, such as
    that of a block or of a whole tensor, is repeated for each of them.

    Attributes:
        scheme: its name in the plan, such as ``"nf4"``.
        bits: the width of a code, from 2 to 8.
        group_size: the columns that share a scale, or None for a row. A last group may be short.
        codebook: the value of each code, or a one-byte float dtype. None takes codes as numbers.
        zero_point: a constant, or ``"stored"`` for one in each group.
        minimums: how they are stored, if there are any.
        outer_size: the columns that share an outer scale, or None for a row.
        group_index: the group of each column as int32 bytes, if groups are scattered (act-order).
        offset: for a shard that was cut within a group, the columns that come before its first.
    """

    scheme: str
    bits: int
    group_size: int | None
    scales: Scales
    _: KW_ONLY
    codebook: tuple[float, ...] | torch.dtype | None = None
    zero_point: int | Literal["stored"] = 0
    minimums: Scales | None = None
    outer_size: int | None = None
    group_index: bytes | None = None
    offset: int = 0

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 2 <= self.bits <= 8:
            raise ValueError(f"bits must be from 2 to 8, not {self.bits!r}")
        for size in (self.group_size, self.outer_size):
            if size is not None and (type(size) is not int or size < 1):
                raise ValueError(f"a group cannot have {size!r} columns")
        if self.outer_size and (not self.group_size or self.outer_size % self.group_size):
            raise ValueError("outer_size must be a multiple of group_size")
        if isinstance(self.codebook, tuple):
            if len(self.codebook) != 1 << self.bits or not all(map(math.isfinite, self.codebook)):
                raise ValueError(f"the codebook must have {1 << self.bits} finite values")
        elif self.codebook is not None and (self.bits != 8 or self.codebook not in rounding.FP8):
            raise ValueError(f"{self.bits}-bit codes cannot be {self.codebook}")
        if self.zero_point != "stored" and self.zero_point not in range(1 << self.bits):
            raise ValueError(f"the zero point cannot be {self.zero_point!r}")
        if self.group_index is not None:
            index = np.frombuffer(self.group_index, np.int32)
            if self.outer_size or index.min() < 0 or index.max() >= self.groups(len(index)):
                raise ValueError("group_index names a group that has no scale")

    @classmethod
    def integer(
        cls,
        bits: int,
        group_size: int | None,
        scale_dtype: torch.dtype = torch.bfloat16,
        *,
        symmetric: bool = True,
        group_index: Sequence[int] | None = None,
    ) -> Encoding:
        """Integer codes. Where `SymmetricInt` holds them, it is returned, since more kernels do.

        Both have the same canonical packing. A `group_index` that is in order is dropped.
        """
        index = np.asarray(() if group_index is None else group_index, np.int32)
        in_order = np.array_equal(index, np.arange(len(index)) // (group_size or len(index) or 1))
        if symmetric and in_order and bits in (4, 8):
            return SymmetricInt(bits, group_size, scale_dtype)
        return cls(
            f"int{bits}" if symmetric else f"asym_int{bits}",
            bits,
            group_size,
            Scales(scale_dtype),
            zero_point=1 << (bits - 1) if symmetric else "stored",
            group_index=None if in_order else index.tobytes(),
        )

    @classmethod
    def fp8(
        cls,
        group_size: int | None,
        scale_dtype: torch.dtype = torch.bfloat16,
        dtype: torch.dtype = torch.float8_e4m3fn,
    ) -> GroupedEncoding:
        scheme = "fp8" if dtype == torch.float8_e4m3fn else "fp8_e5m2"
        return cls(scheme, 8, group_size, Scales(scale_dtype), codebook=dtype)

    @classmethod
    def nf4(cls, group_size: int | None = 64) -> GroupedEncoding:
        return cls("nf4", 4, group_size, Scales(torch.float32), codebook=rounding.NF4)

    @classmethod
    def mxfp4(cls) -> GroupedEncoding:
        return cls("mxfp4", 4, 32, Scales(torch.float8_e8m0fnu), codebook=rounding.E2M1)

    @classmethod
    def nvfp4(cls, *, divides: bool = True) -> GroupedEncoding:
        """The tensor's scale divides in compressed-tensors, and multiplies in ModelOpt."""
        scales = Scales(torch.float8_e4m3fn, outer=torch.float32, divides=divides)
        return cls("nvfp4", 4, 16, scales, codebook=rounding.E2M1)

    @property
    def name(self) -> str:
        groups = f"g{self.group_size}" if self.group_size else "row"
        return f"{self.scheme}/{groups}{'' if self.group_index is None else '+act-order'}"

    @property
    def column_unit(self) -> int:
        return math.gcd(self.group_size or 1, _CUT_UNIT)

    @property
    def needs_peak(self) -> bool:
        return self.scales.outer is not None and self.outer_size is None

    def groups(self, columns: int) -> int:
        """How many scales a row has."""
        if self.group_index is not None:
            return -(-(len(self.group_index) // 4) // (self.group_size or 1 << 40))
        return -(-(self.offset + columns) // self.group_size) if self.group_size else 1

    def outer_groups(self, columns: int) -> int:
        """How many outer scales a row has, if it has any."""
        return -(-(self.offset + columns) // self.outer_size) if self.outer_size else 1

    def column_groups(self, columns: int) -> torch.Tensor:
        """The group of each column, as int32 on the CPU."""
        if self.group_index is not None:
            index = np.frombuffer(self.group_index, np.int32)[self.offset : self.offset + columns]
            return torch.from_numpy(index.copy())
        places = torch.arange(self.offset, self.offset + columns, dtype=torch.int32, device="cpu")
        return places // self.group_size if self.group_size else places.zero_()

    def columns_to_read(self, start: int, stop: int, columns: int) -> tuple[int, int]:
        unit = self.outer_size or self.group_size
        if unit is None or self.group_index is not None:
            return 0, columns
        return start // unit * unit, min(Packing.round_up(stop, unit), columns)

    def starting_at(self, column: int) -> GroupedEncoding:
        if self.group_index is None:
            column %= self.outer_size or self.group_size or 1
        return replace(self, offset=column)

    def cut(self, fields: Fields, start: int, stop: int) -> Fields:
        kept = {**fields, "codes": fields["codes"][:, start:stop]}
        if self.group_size is None or self.group_index is not None:
            return kept
        unit = self.outer_size or self.group_size
        units = (self.offset + start) // unit
        for key in fields.keys() - {"codes"}:
            if not key.startswith("outer_"):
                kept[key] = fields[key][:, units * unit // self.group_size : self.groups(stop)]
            elif self.outer_size:
                kept[key] = fields[key][:, units : self.outer_groups(stop)]
        return kept

    def canonical(self, rows: int, columns: int) -> Packing:
        groups, outer_groups = self.groups(columns), self.outer_groups(columns)
        parts = [FieldSpec("codes", "packed", columns, torch.uint8, self.bits)]
        for key, kind in (("scale", self.scales), ("minimum", self.minimums)):
            if kind is not None:
                parts.append(FieldSpec(f"{key}s", key, groups, kind.field_dtype, kind.bits))
            if kind is not None and kind.outer is not None:
                parts.append(FieldSpec(f"outer_{key}s", f"outer_{key}", outer_groups, kind.outer))
        if self.zero_point == "stored":
            parts.append(FieldSpec("zero_points", "zero_point", groups, torch.uint8))
        return GroupedPacking(self, rows, columns, tuple(parts))

    def encode(self, rows: torch.Tensor) -> Fields:
        return self.encode_with_peak(rows, rows.abs().amax() if self.needs_peak else None)

    def encode_with_peak(self, rows: torch.Tensor, peak: torch.Tensor | None) -> Fields:
        if (fitted := fitted_form(self)) is not None:
            return round_by_fitting(fitted, rows)
        if self.group_index is not None or self.offset or self.outer_size or self.minimums:
            raise ValueError(f"weights can be read as {self.name}, but not rounded to it")
        values = self._group(rows.to(torch.float32, copy=True))
        if self.codebook is not None:
            fields = rounding.to_codebook(values, self.codebook, self.scales, peak)
        else:
            fields = rounding.to_integers(values, self.bits, self.zero_point, self.scales)
        return {**fields, "codes": fields["codes"].flatten(1)[:, : rows.shape[1]]}

    def _group(self, matrix: torch.Tensor) -> torch.Tensor:
        """``[rows, groups, group]``, padded with zeros."""
        groups = self.groups(matrix.shape[1])
        size = self.group_size if self.group_size and groups > 1 else self.offset + matrix.shape[1]
        if padding := groups * size - matrix.shape[1]:
            matrix = F.pad(matrix, (self.offset, padding - self.offset))
        return matrix.reshape(len(matrix), groups, size)

    def decode(self, fields: Fields) -> torch.Tensor:
        codes = fields["codes"]
        columns, is_scattered = codes.shape[1], self.group_index is not None
        index = self.column_groups(columns).to(codes.device) if is_scattered else None
        span = (
            self.outer_size // (self.group_size or 1) if self.outer_size else self.groups(columns)
        )

        def spread(numbers: torch.Tensor) -> torch.Tensor:
            return numbers.unsqueeze(-1) if index is None else numbers.index_select(1, index)

        codes = codes if is_scattered else self._group(codes)
        values = codes.float() if self.codebook is None else look_up(self.codebook, codes)
        if isinstance(self.zero_point, str):
            values -= spread(fields["zero_points"].float())
        elif self.zero_point:
            values -= self.zero_point
        values *= spread(self.scales.decode(fields["scales"], fields.get("outer_scales"), span))
        if self.minimums is not None:
            outer = fields.get("outer_minimums")
            values += spread(self.minimums.decode(fields["minimums"], outer, span))
        first = 0 if is_scattered else self.offset
        return values.flatten(1)[:, first : first + columns]


def fitted_form(encoding: Encoding) -> IntegerGroups | None:
    """What `round_by_fitting` takes for an encoding, or None if it does not serve that one."""
    if not isinstance(encoding, GroupedEncoding) or isinstance(zero := encoding.zero_point, str):
        return None
    if encoding.codebook is not None or encoding.group_index is not None or encoding.offset:
        return None
    sizes = encoding.group_size, encoding.outer_size
    form = IntegerGroups(encoding.bits, zero, *sizes, encoding.scales, encoding.minimums)
    return form if form.can_be_fitted else None
