"""Rounding to integer codes that have minimums, or outer scales for each block of groups.

A search finds each group's scale and minimum. The largest in a block set its outer scales. Each
group then takes the best of the stored numbers around its own, and each value its nearest code.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from loadstone.lowbit.encoding import Fields, Packing
from loadstone.lowbit.finite import check_finite
from loadstone.lowbit.scale_search import Groups, Line, inverse, least, sum_in_place
from loadstone.lowbit.scales import FLOATS, Scales

# The search works on this many values at a time, so that its copies stay in a processor's cache.
_CACHED_ELEMENTS = 1 << 18
_DEVICE_ELEMENTS = 1 << 23
# The blocks of llama.cpp's K-quants have six bits for an unsigned code that is a byte in memory.
_UNSIGNED_BITS = 6


@dataclass(frozen=True)
class IntegerGroups:
    """The fields of a `GroupedEncoding` whose codes are integers, in groups that are in order."""

    bits: int
    zero_point: int
    group_size: int | None
    outer_size: int | None
    scales: Scales
    minimums: Scales | None

    @property
    def can_be_fitted(self) -> bool:
        kinds = (self.scales, self.minimums or self.scales)
        if self.outer_size:
            known = all(k.outer and not k.divides and not k.dtype.is_floating_point for k in kinds)
        else:
            known = all(k.dtype in FLOATS and not k.outer for k in kinds)
        if self.minimums is not None:
            return known and self.zero_point == 0
        return known and self.scales.dtype == torch.int8 and self.zero_point == 1 << (self.bits - 1)


def round_by_fitting(
    encoding: IntegerGroups, rows: torch.Tensor, importance: torch.Tensor | None = None
) -> Fields:
    """The fields of some rows. `importance` is how much the squared error of each column counts.

    Raises:
        ValueError: a value is not finite, or too large for the dtype of the scales.
    """
    step = max(1, (_CACHED_ELEMENTS if rows.is_cpu else _DEVICE_ELEMENTS) // rows.shape[1])
    if importance is not None:
        importance = importance / importance.max()
    found: dict[str, torch.Tensor] = {}
    for start in range(0, len(rows), step):
        for key, part in _round(encoding, rows[start : start + step], importance).items():
            # Small results that stayed between the working copies would fragment the heap.
            if key not in found:
                found[key] = part.new_empty(len(rows), part.shape[1])
            found[key][start : start + step] = part
    return found


def _round(encoding: IntegerGroups, rows: torch.Tensor, importance: torch.Tensor | None) -> Fields:
    count, columns = rows.shape
    size = encoding.group_size or columns
    width = Packing.round_up(columns, encoding.outer_size or size)
    span, zero = (encoding.outer_size or size) // size, encoding.zero_point

    def by_group(matrix: torch.Tensor) -> torch.Tensor:
        return Packing.pad(matrix.float(), count, width).reshape(-1, size).T.contiguous()

    values = by_group(rows)
    peaks = _for_each_group(values.abs().amax(0).view(-1, span).amax(1), span)
    check_finite(peaks)
    # The search sees each block with a peak of one, so that no square overflows or vanishes.
    shrink = inverse(peaks)
    shrunk = values * shrink
    if importance is not None:
        weights = by_group(importance.expand(count, columns))
    else:
        weights = _weights_by_size(shrunk)
        if width > columns:
            weights *= by_group(torch.ones_like(rows))
    groups = Groups(shrunk, weights, -zero, (1 << encoding.bits) - 1 - zero)
    if encoding.minimums is None:
        fitted = groups.search_scales(importance is not None)
    else:
        ceilings = _ceilings(values, encoding.minimums, span)
        fitted = groups.search_with_minimums(ceilings, importance is not None)

    scales = _Storage(encoding.scales, fitted[0] * peaks, span)
    minimums = None
    if encoding.minimums is not None and fitted[1] is not None:
        minimums = _Storage(encoding.minimums, fitted[1] * peaks, span)

    def trials() -> Iterator[tuple[torch.Tensor, ...]]:
        for scale in scales.around(fitted[0] * peaks):
            steps = scales.decode(scale) * shrink
            if minimums is None:
                yield groups.errors((steps, None)), scale
                continue
            for minimum in minimums.around(groups.minimums_for(steps, fitted) * peaks):
                yield groups.errors((steps, minimums.decode(minimum) * shrink)), scale, minimum

    best = least(trials())
    fields = scales.fields("scales", best[1])
    line: Line = scales.decode(best[1]), None
    if minimums is not None:
        fields |= minimums.fields("minimums", best[2])
        line = line[0], minimums.decode(best[2])
    codes = _nearest_codes(values, line, zero, encoding.bits).T.reshape(count, width)
    kept = -(-columns // size)
    per_group = {key: field.view(count, -1)[:, :kept] for key, field in fields.items()}
    return {"codes": codes[:, :columns], **per_group}


def _weights_by_size(values: torch.Tensor) -> torch.Tensor:
    """Each magnitude plus a typical one of its group. Equal weights would clip outliers more."""
    sizes = values.abs()
    return sizes.add_(sum_in_place(sizes.clone()) * (1.25 / len(sizes)))


def _ceilings(values: torch.Tensor, kind: Scales, span: int) -> torch.Tensor:
    """Unsigned minimums share their outer scale's sign, which is plus only if no value is less."""
    lows = values.amin(0)
    ceilings = torch.full_like(lows, math.inf)
    if kind.dtype != torch.uint8:
        return ceilings
    return ceilings.masked_fill_(_for_each_group(lows.view(-1, span).amin(1), span) <= 0, 0)


def _nearest_codes(values: torch.Tensor, line: Line, zero: int, bits: int) -> torch.Tensor:
    scales, minimums = line
    places = (values if minimums is None else values - minimums) * inverse(scales)
    return places.round_().add_(zero).clamp_(0, (1 << bits) - 1).to(torch.uint8)


def _for_each_group(per_block: torch.Tensor, span: int) -> torch.Tensor:
    return per_block[:, None].expand(-1, span).reshape(-1)


class _Storage:
    """The numbers that can be stored for the scales, or for the minimums, of some groups.

    An inner number is a float, or the code that an outer scale multiplies. It is float32 here.
    """

    def __init__(self, kind: Scales, wanted: torch.Tensor, span: int):
        self._kind = kind
        self._outer: torch.Tensor | None = None
        if kind.outer is None:
            return
        is_signed, blocks = kind.dtype == torch.int8, wanted.view(-1, span)
        self._range = (-128, 127) if is_signed else (0, (1 << min(kind.bits, _UNSIGNED_BITS)) - 1)
        high, low = blocks.amax(1), blocks.amin(1)
        exact = torch.where(high > -low, high, low) * (1 / max(self._range, key=abs))
        # Among subnormal numbers, rounding down would clip the block or leave nothing of it.
        info = torch.finfo(kind.outer)
        margin = (exact.abs() < info.tiny) * exact.sign() * (info.tiny * info.eps * 0.499)
        self._outer = _stored(exact + margin, kind.outer)
        self._units = _for_each_group(self._outer, span)

    def around(self, wanted: torch.Tensor) -> list[torch.Tensor]:
        """The inner numbers that are worth trying."""
        if self._outer is None:
            return [_stored(wanted, self._kind.dtype)]
        below = (wanted * inverse(self._units)).floor_()
        return [codes.clamp(*self._range) for codes in (below, below + 1)]

    def decode(self, inner: torch.Tensor) -> torch.Tensor:
        return inner if self._outer is None else inner * self._units

    def fields(self, name: str, inner: torch.Tensor) -> dict[str, torch.Tensor]:
        outer = {} if self._outer is None else {f"outer_{name}": self._outer.to(self._kind.outer)}
        return {name: inner.to(self._kind.dtype), **outer}


def _stored(numbers: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The nearest values that `dtype` holds."""
    nearest = numbers.to(dtype).float()
    check_finite(nearest, f"its values are too large for scales of {dtype}")
    # The sign of a zero would depend on the order of a device's reductions.
    return nearest.masked_fill_(nearest == 0, 0)
