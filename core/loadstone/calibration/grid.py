"""The values that an encoding can give a row, and the search for the scales that fit it best."""

from __future__ import annotations

import torch

from loadstone.lowbit.encoding import Encoding, Fields, Packing
from loadstone.lowbit.fitted_rounding import round_by_fitting
from loadstone.lowbit.grouped import GroupedEncoding, fitted_form
from loadstone.lowbit.scale_search import inverse
from loadstone.lowbit.scales import BYTE_FLOATS, Scales, look_up
from loadstone.lowbit.symmetric import SymmetricInt

# The search works on this many values at a time, so that its copies stay in a processor's cache.
_CACHED_ELEMENTS = 1 << 18
_DEVICE_ELEMENTS = 1 << 24
#: A search tries each of these times the scale that plain rounding gives.
_FACTORS = (1.0, 0.85, 0.89, 0.92, 0.95, 0.975, 1.025, 1.05, 1.08, 1.12, 1.17)
# With few codes, it pays to clip more.
_COARSE_FACTORS = (*_FACTORS, 0.6, 0.67, 0.73, 0.79)

Bound = torch.Tensor | float


class Grid:
    """A value is a *level* times its group's *step*, plus the group's minimum if it has one.

    A level is an entry of the codebook, or else a code less its zero point.
    """

    def __init__(self, encoding: Encoding, columns: int, device: torch.device):
        assert isinstance(encoding, SymmetricInt | GroupedEncoding)
        self.encoding, self._columns = encoding, columns
        self.groups = encoding.groups(columns)
        self.group_size = (
            encoding.group_size if encoding.group_size and self.groups > 1 else columns
        )
        self._table: torch.Tensor | None = None
        self._span = self.groups
        if isinstance(encoding, SymmetricInt):
            self._scales, self._zero = Scales(encoding.scale_dtype), 1 << (encoding.bits - 1)
            return
        self._scales = encoding.scales
        if encoding.outer_size and encoding.group_size:
            self._span = encoding.outer_size // encoding.group_size
        self._zero = 0 if isinstance(encoding.zero_point, str) else encoding.zero_point
        if encoding.codebook is not None:
            codes = torch.arange(1 << encoding.bits, device=device).to(torch.uint8)
            values = look_up(encoding.codebook, codes)
            self._table, order = values[values.isfinite()].sort(stable=True)
            self._codes = codes[values.isfinite()][order]
            self._midpoints = (self._table[1:] + self._table[:-1]) / 2

    def steps(self, fields: Fields) -> torch.Tensor:
        return self._scales.decode(fields["scales"], fields.get("outer_scales"), self._span)

    def less_minimums(self, rows: torch.Tensor, fields: Fields) -> torch.Tensor:
        """What levels times steps are to make up."""
        if isinstance(self.encoding, SymmetricInt) or (kind := self.encoding.minimums) is None:
            return rows
        minimums = kind.decode(fields["minimums"], fields.get("outer_minimums"), self._span)
        return self._ungroup(self._group(rows) - minimums.unsqueeze(-1))

    def bounds(self, fields: Fields) -> tuple[Bound, Bound]:
        """The lowest and the highest level of integer codes, in all groups or in each."""
        zeros = fields["zero_points"].float() if "zero_points" in fields else float(self._zero)
        return -zeros, (1 << self.encoding.bits) - 1 - zeros

    def round_in_place(self, values: torch.Tensor, low: Bound, high: Bound) -> torch.Tensor:
        """Replace each value by the nearest level."""
        if self._table is None:
            return values.round_().clamp_(low, high)  # type: ignore[arg-type]
        return values.copy_(self._table[torch.bucketize(values, self._midpoints)])

    def with_levels(self, fields: Fields, levels: torch.Tensor) -> Fields:
        """The same scales, with the codes of these levels."""
        if self._table is not None:
            codes = self._codes[torch.bucketize(levels.contiguous(), self._midpoints)]
        elif isinstance(self.encoding, SymmetricInt):
            codes = levels.to(torch.int8)
        else:
            zeros = _per_group(self.bounds(fields)[0])
            codes = self._ungroup(self._group(levels) - zeros).to(torch.uint8)
        return {**fields, "codes": codes}

    def search(
        self, rows: torch.Tensor, importance: torch.Tensor, peak: torch.Tensor | None
    ) -> Fields:
        """The fields with the least squared error, where each column's counts by `importance`."""
        if (fitted := fitted_form(self.encoding)) is not None:
            return round_by_fitting(fitted, rows, importance)
        elements = _CACHED_ELEMENTS if rows.is_cpu else _DEVICE_ELEMENTS
        weights = self._group(importance[None] / importance.max())
        step = max(1, elements // self._columns)
        found: dict[str, torch.Tensor] = {}
        for start in range(0, len(rows), step):
            for key, part in self._search(rows[start : start + step], weights, peak).items():
                # Small results that stayed between the working copies would fragment the heap.
                if key not in found:
                    found[key] = part.new_empty(len(rows), part.shape[1])
                found[key][start : start + step] = part
        return found

    def _search(
        self, rows: torch.Tensor, weights: torch.Tensor, peak: torch.Tensor | None
    ) -> Fields:
        """Each trial rounds with another step, and then fits the step to those levels."""
        fields = self.encoding.encode_with_peak(rows, peak)
        values, plain = self._group(rows), self.steps(fields)
        low, high = map(_per_group, self.bounds(fields))
        weighted, best, least = values * weights, fields["scales"], None
        for factor in _COARSE_FACTORS if self.encoding.bits < 4 else _FACTORS:
            levels = self.round_in_place(values * inverse(plain * factor).unsqueeze(-1), low, high)
            products = torch.linalg.vecdot(levels, weighted)
            squares = torch.linalg.vecdot(levels.square_(), weights)
            if least is None:
                least = plain * (plain * squares - 2 * products)
            scales = self._rescaled(fields["scales"], products * inverse(squares * plain))
            steps = self.steps({**fields, "scales": scales})
            errors = steps * (steps * squares - 2 * products)
            best, least = torch.where(errors < least, scales, best), torch.fmin(errors, least)
        fields = {**fields, "scales": best}
        levels = self.round_in_place(values * inverse(self.steps(fields)).unsqueeze(-1), low, high)
        return self.with_levels(fields, self._ungroup(levels))

    def _rescaled(self, scales: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        dtype = self._scales.dtype
        if dtype not in BYTE_FLOATS:
            return (scales.float() * factors).to(dtype)
        wanted = (look_up(dtype, scales) * factors).clamp_(0, torch.finfo(dtype).max)
        return wanted.to(dtype).view(torch.uint8)

    def _group(self, rows: torch.Tensor) -> torch.Tensor:
        padded = Packing.pad(rows, len(rows), self.groups * self.group_size)
        return padded.reshape(len(rows), self.groups, self.group_size)

    def _ungroup(self, grouped: torch.Tensor) -> torch.Tensor:
        return grouped.flatten(1)[:, : self._columns]


def _per_group(bound: Bound) -> Bound:
    return bound.unsqueeze(-1) if isinstance(bound, torch.Tensor) else bound
