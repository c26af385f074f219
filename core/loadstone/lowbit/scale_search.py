"""The search for the scale and the minimum that give each group the least weighted squared error.

Values are ``[group, n]``, with a column for each group, so that every operation runs along memory.
The results are the same bits on every device and for every `n`. That rules out torch's sums, whose
order varies, and its fused operations, such as ``addcmul``, which round once or twice.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

#: A scale and, if the encoding has them, a minimum for each group.
Line = tuple[torch.Tensor, torch.Tensor | None]

# A trial puts a group's lowest and highest value this many steps beyond the first and last level.
_NEAR = (-0.6, -0.25, 0.1, 0.45)
_OVERHANGS = tuple((low, high) for low in _NEAR for high in _NEAR if low + high < 0.5)
# An extreme value that counts for little may be clipped by more.
_FAR = (-0.95, *_NEAR, 0.9)
_WIDE_OVERHANGS = (*((low, high) for low in _FAR for high in _FAR), (0.0, 1.8), (1.8, 0.0))
# Without minimums, only the value of largest magnitude is placed.
_PEAK_OVERHANGS = tuple(0.6 * step for step in range(-7, 1))
_WIDE_PEAK_OVERHANGS = tuple(0.3 * step for step in range(-22, 7))


def inverse(numbers: torch.Tensor) -> torch.Tensor:
    """The reciprocal, or zero where there is none."""
    return numbers.reciprocal().nan_to_num_(0, 0, 0)


def sum_in_place(terms: torch.Tensor) -> torch.Tensor:
    """The sum along the first dim, by adding halves. It is a view of `terms`."""
    count = len(terms)
    while half := count // 2:
        count -= half
        terms[:half].add_(terms[count : count + half])
    return terms[0]


class Groups:
    """Values, how much the error of each counts, and the integer levels that they may take."""

    def __init__(self, values: torch.Tensor, weights: torch.Tensor, lowest: int, highest: int):
        self._values, self._weights = values, weights
        self._lowest, self._highest = lowest, highest
        # malloc keeps one large buffer for the next call, and would unmap several small ones.
        work = values.new_empty(5, *values.shape)
        self._levels, self._shares, self._terms = work[0], work[1], work[2:].transpose(0, 1)
        self._weight = sum_in_place(self._levels.copy_(weights)).clone()
        self._total = sum_in_place(torch.mul(weights, values, out=self._levels)).clone()

    def search_scales(self, thorough: bool) -> Line:
        """The value of largest magnitude lies near the lowest level, so a scale has either sign."""
        high, low = self._values.amax(0), self._values.amin(0)
        peaks = torch.where(high > -low, high, low)
        shares = torch.mul(self._values, inverse(peaks), out=self._shares)
        trials = (
            self._fit(torch.mul(shares, self._lowest - over, out=self._levels), None)
            for over in (_WIDE_PEAK_OVERHANGS if thorough else _PEAK_OVERHANGS)
        )
        return least(trials)[1], None

    def search_with_minimums(self, ceilings: torch.Tensor, thorough: bool) -> Line:
        """No minimum is above its ceiling. The lowest level must be zero."""
        low = torch.minimum(self._values.amin(0), ceilings)
        shares = torch.sub(self._values, low, out=self._shares)
        shares *= inverse(self._values.amax(0) - low)
        best = least(
            self._fit(
                torch.mul(shares, self._highest + under + over, out=self._levels).sub_(under),
                ceilings,
            )
            for under, over in (_WIDE_OVERHANGS if thorough else _OVERHANGS)
        )
        if thorough:
            best = least([best, self._fit(self._places((best[1], best[2])), ceilings)])
        return best[1], best[2]

    def minimums_for(self, scales: torch.Tensor, fitted: Line) -> torch.Tensor:
        """The minimums with which other scales keep the mean that a fitted line gives."""
        assert fitted[1] is not None
        means = self._total * inverse(self._weight)
        levels = ((means - fitted[1]) * inverse(fitted[0])).clamp_(self._lowest, self._highest)
        return fitted[1] + (fitted[0] - scales) * levels

    def errors(self, line: Line) -> torch.Tensor:
        """The error of each group, once its values are rounded to the nearest levels."""
        errors = self._rounded(self._places(line)).mul_(line[0]).sub_(self._values)
        if line[1] is not None:
            errors += line[1]
        return sum_in_place(errors.mul_(errors).mul_(self._weights)).clone()

    def _places(self, line: Line) -> torch.Tensor:
        if line[1] is None:
            return torch.mul(self._values, inverse(line[0]), out=self._levels)
        return torch.sub(self._values, line[1], out=self._levels).mul_(inverse(line[0]))

    def _rounded(self, places: torch.Tensor) -> torch.Tensor:
        return places.round_().clamp_(self._lowest, self._highest)

    def _fit(self, places: torch.Tensor, ceilings: torch.Tensor | None) -> Sequence[torch.Tensor]:
        """Least squares for the nearest levels: the error less a constant, and then the line."""
        levels, terms = self._rounded(places), self._terms
        weighted = torch.mul(levels, self._weights, out=terms[:, 2])
        torch.mul(weighted, levels, out=terms[:, 0])
        torch.mul(weighted, self._values, out=terms[:, 1])
        if ceilings is None:
            squares, products = sum_in_place(terms[:, :2])
            scales = products * inverse(squares)
            return (scales * products).neg_(), scales
        squares, products, sums = sum_in_place(terms)
        spread = self._weight * squares - sums * sums
        # Where all levels are the same, only rounding errors are left of the spread.
        minimums = torch.where(
            spread > self._weight * squares * 1e-5,
            (squares * self._total - sums * products) / spread,
            self._total * inverse(self._weight),
        )
        minimums = torch.minimum(minimums, ceilings)
        products = products - minimums * sums
        scales = products * inverse(squares)
        errors = minimums * (minimums * self._weight - 2 * self._total) - scales * products
        return errors, scales, minimums


def least(trials: Iterable[Sequence[torch.Tensor]]) -> Sequence[torch.Tensor]:
    """For each group, the trial whose first tensor is least. Of equal ones, the earliest."""
    others = iter(trials)
    first = next(others)
    for trial in others:
        is_less = trial[0] < first[0]
        first = [torch.where(is_less, new, old) for new, old in zip(trial, first, strict=True)]
    return first
