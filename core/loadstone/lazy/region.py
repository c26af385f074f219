"""A box within a tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Region:
    """A box within a tensor: one half-open ``(start, stop)`` range for each dim."""

    # Pickled models hold regions, so this class and its field must keep their names and module.
    bounds: tuple[tuple[int, int], ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Region:
        """The region that covers a tensor of this shape."""
        return cls(tuple((0, size) for size in shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(stop - start for start, stop in self.bounds)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that takes this region from an ordinary tensor."""
        return tuple(slice(start, stop) for start, stop in self.bounds)

    def along(self, dim: int, start: int, stop: int) -> Region:
        """This region with the range of one dim replaced."""
        bounds = list(self.bounds)
        bounds[dim] = (start, stop)
        return Region(tuple(bounds))

    def overlap(self, other: Region) -> Region:
        """The part of this region that is in `other` too, which may be empty."""
        pairs = zip(self.bounds, other.bounds, strict=True)
        return Region(tuple((max(a, c), max(a, c, min(b, d))) for (a, b), (c, d) in pairs))

    def moved(self, source: Region, target: Region) -> Region:
        """This region, shifted as far as it is from `source` to `target`."""
        triples = zip(self.bounds, source.bounds, target.bounds, strict=True)
        return Region(tuple((a - s + t, b - s + t) for (a, b), (s, _), (t, _) in triples))

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether this region lies within a tensor of this shape."""
        return len(shape) == len(self.bounds) and all(
            0 <= start <= stop <= size
            for (start, stop), size in zip(self.bounds, shape, strict=True)
        )

    def __str__(self) -> str:
        return "[" + ", ".join(f"{start}:{stop}" for start, stop in self.bounds) + "]"


def blocks(shape: Sequence[int], limit: int) -> Iterator[Region]:
    """Tile a shape, in row-major order, with contiguous regions of at most `limit` elements."""
    whole = Region.whole(shape)
    if whole.numel <= limit:
        if whole.numel:
            yield whole
        return
    dim = next(d for d in range(len(shape)) if math.prod(shape[d + 1 :]) <= limit)
    step = limit // math.prod(shape[dim + 1 :])
    for outer in itertools.product(*map(range, shape[:dim])):
        head = tuple((index, index + 1) for index in outer)
        for start in range(0, shape[dim], step):
            span = (start, min(start + step, shape[dim]))
            yield Region((*head, span, *whole.bounds[dim + 1 :]))


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
