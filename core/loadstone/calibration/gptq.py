"""GPTQ: each column is rounded so that it makes up for the errors of the columns before it.

This is its LDLQ form, which needs one Cholesky factorisation and no inverse. With ``H = L L^T``,
the loss of the errors ``E`` is ``|E L|^2``. Column k of ``E L`` depends only on columns k and up of
``E``, so the columns are rounded from the last to the first. They are sorted so that the most
active is rounded first, but each keeps its own group. The result therefore needs no ``g_idx``.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from loadstone.calibration.grid import Bound, Grid
from loadstone.lowbit.encoding import Fields
from loadstone.lowbit.scale_search import inverse

# An input that the data hardly uses is taken to have this share of a typical input's energy.
_FLOOR = 0.1
# Correlations are shrunk towards zero, and more so where few tokens show many inputs.
_DAMPING = 0.01
_DAMPING_PER_INPUT = 1.0
_SUMMED_ROWS = 128
_PANEL = 256
_BLOCKS = (256, 16)


def mean_squares(inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """How much each input counts, from batches ``[tokens, inputs]``. None counts for nothing."""
    squares = inputs[0].new_zeros(inputs[0].shape[1])
    for rows in (rows for batch in inputs for rows in batch.split(_SUMMED_ROWS)):
        squares += rows.square().sum(0)
    squares /= sum(map(len, inputs))
    typical = squares.masked_fill(squares == 0, torch.nan).nanmedian().nan_to_num(1.0)
    return (squares + _FLOOR * typical).clamp_(min=max(1e-8 * float(squares.max()), 1e-30))


@dataclass(frozen=True)
class Hessian:
    """The second moments of a matrix's inputs, factorised.

    Attributes:
        order: the columns, from the least active to the most.
        feedback: in that order, the share of column j's error that is added to column k.
        importance: for each column in its own place, the cost of an error that stays in it.
    """

    order: torch.Tensor
    feedback: torch.Tensor
    importance: torch.Tensor

    @classmethod
    def of(cls, inputs: Sequence[torch.Tensor], squares: torch.Tensor) -> Hessian:
        """`squares` are the inputs' `mean_squares`."""
        energy, order = squares.sort(stable=True)
        sizes, tokens, columns = energy.sqrt(), sum(map(len, inputs)), len(order)
        # Correlations stay well conditioned in float32, where outlying inputs would not.
        correlations = energy.new_zeros(columns, columns)
        buffer = energy.new_empty(max(map(len, inputs)), columns)
        for batch in inputs:
            scaled = torch.gather(batch, 1, order.expand_as(batch), out=buffer[: len(batch)])
            scaled.div_(sizes * tokens**0.5)
            for start in range(0, columns, _PANEL):  # Only the lower triangle is needed.
                stop = start + _PANEL
                correlations[start:stop, :stop].addmm_(scaled[:, start:stop].T, scaled[:, :stop])
        correlations.diagonal().fill_(1 + _DAMPING + _DAMPING_PER_INPUT * columns / tokens)
        factor = _cholesky_in_place(correlations).mul_(sizes[:, None])
        diagonal = factor.diagonal().clone()
        importance = torch.empty_like(diagonal).index_copy_(0, order, diagonal.square())
        return cls(order, factor.div_(diagonal), importance)


def _cholesky_in_place(matrix: torch.Tensor) -> torch.Tensor:
    """torch's own holds three matrices of this size. Only the lower panels are read."""
    for start in range(0, len(matrix), _PANEL):
        stop = start + _PANEL
        matrix[start:, start:stop].addmm_(
            matrix[start:, :start], matrix[start:stop, :start].T, alpha=-1
        )
        corner, below = matrix[start:stop, start:stop], matrix[stop:, start:stop]
        corner.copy_(torch.linalg.cholesky(corner))
        below.copy_(torch.linalg.solve_triangular(corner.T, below, upper=True, left=False))
    return matrix


def round_with_feedback(
    grid: Grid, rows: torch.Tensor, hessian: Hessian, peak: torch.Tensor | None
) -> Fields:
    fields = grid.search(rows, hessian.importance, peak)
    groups: list[int] = (hessian.order // grid.group_size).tolist()
    steps = grid.steps(fields).T.contiguous()
    low, high = (_by_group(bound, grid.groups) for bound in grid.bounds(fields))
    steps_of, inverses_of, feedback = steps.unbind(), inverse(steps).unbind(), hessian.feedback
    # A row of `errors` starts as a column's values, and one of `targets` ends as its levels.
    errors = grid.less_minimums(rows, fields).T.index_select(0, hessian.order).contiguous()
    targets = errors.clone()

    for start, stop, end in _blocks(0, len(groups), _BLOCKS):
        targets[start:stop].addmm_(feedback[stop:end, start:stop].T, errors[stop:end])
        if stop - start > _BLOCKS[-1]:
            continue
        # Slicing costs as much as the arithmetic, so zeros mask the columns that are yet to come.
        block, shares = errors[start:stop].T, feedback[start:stop, start:stop].tril(-1).T
        columns = zip(groups[start:stop], targets[start:stop], block.T, shares, strict=True)
        for group, target, error, share in reversed(list(columns)):
            target.addmv_(block, share).mul_(inverses_of[group])
            grid.round_in_place(target, low[group], high[group])
            error.addcmul_(target, steps_of[group], value=-1)
    return grid.with_levels(fields, errors.index_copy_(0, hessian.order, targets).T)


def _blocks(start: int, end: int, sizes: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each block of columns from the last on, with the end of the block around it. Those within
    it follow, unless it is of the smallest size."""
    for first in reversed(range(start, end, sizes[0])):
        last = min(first + sizes[0], end)
        yield first, last, end
        if last - first > sizes[-1]:
            yield from _blocks(first, last, sizes[1:])


def _by_group(bound: Bound, groups: int) -> Sequence[Bound]:
    return bound.T.contiguous().unbind() if isinstance(bound, torch.Tensor) else [bound] * groups
