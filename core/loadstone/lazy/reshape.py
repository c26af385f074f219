"""Reshaping, the one view under which a region need not map to a single region of its input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from loadstone.lazy.node import Node, Parts
from loadstone.lazy.region import Region, row_major_strides

# Reading this many spare elements costs about as much as making one more read.
_FREE_ELEMENTS = 1 << 12


@dataclass(frozen=True, slots=True)
class _DimGroup:
    """Neighbouring dims of the source and of the result that hold the same flat range."""

    source: slice
    result: slice


def _group_dims(source: Sequence[int], result: Sequence[int]) -> list[_DimGroup]:
    groups = []
    i = j = 0
    while i < len(source) or j < len(result):
        first_i, first_j = i, j
        if i < len(source) and source[i] == 1:
            i += 1
        elif j < len(result) and result[j] == 1:
            j += 1
        else:
            i, j = i + 1, j + 1
            while (left := math.prod(source[first_i:i])) != (right := math.prod(result[first_j:j])):
                i, j = (i + 1, j) if left < right else (i, j + 1)
        groups.append(_DimGroup(slice(first_i, i), slice(first_j, j)))
    return groups


@dataclass(frozen=True, slots=True)
class _Cover:
    """The smallest region of the source that holds a group's part of a region, as one flat run."""

    bounds: list[tuple[int, int]]
    length: int
    skipped: int
    wanted: int


class Reshape(Node):
    """Reads a region's cover in the source, and halves a region whose cover is wasteful."""

    keeps_order = True

    def __init__(self, source: Node, shape: Sequence[int]):
        if isinstance(source, Reshape):
            source = source.inputs[0]
        super().__init__(shape, source.dtype, [source])
        self.groups = _group_dims(source.shape, self.shape) if self.nbytes else []

    def result_dim(self, dim: int) -> int | None:
        """Where a dim of the source is in the result, if it is neither split nor merged."""
        for group in self.groups:
            if group.source == slice(dim, dim + 1) and group.result.stop == group.result.start + 1:
                return int(group.result.start)
        return None

    def _cover(self, region: Region, group: _DimGroup) -> _Cover:
        spans = region.bounds[group.result]
        steps = row_major_strides(self.shape[group.result])
        first = sum(start * step for (start, _), step in zip(spans, steps, strict=True))
        last = sum((stop - 1) * step for (_, stop), step in zip(spans, steps, strict=True))
        sizes = self.inputs[0].shape[group.source]
        bounds: list[tuple[int, int]] = []
        origin, length = 0, 1
        for size, step in zip(sizes, row_major_strides(sizes), strict=True):
            # Once a dim spans several indices, all the dims after it are needed whole.
            low, high = (first // step % size, last // step % size + 1)
            bounds.append((low, high) if length == 1 else (0, size))
            origin += bounds[-1][0] * step
            length *= bounds[-1][1] - bounds[-1][0]
        return _Cover(bounds, length, first - origin, math.prod(b - a for a, b in spans))

    def _dim_to_halve(self, region: Region, covers: list[_Cover]) -> int | None:
        if math.prod(cover.length for cover in covers) <= 2 * region.numel + _FREE_ELEMENTS:
            return None
        worst = max(range(len(covers)), key=lambda i: covers[i].length / covers[i].wanted)
        dims = range(len(self.shape))[self.groups[worst].result]
        return next(dim for dim in dims if region.shape[dim] > 1)

    def parts(self, region: Region) -> Parts:
        covers = [self._cover(region, group) for group in self.groups]
        dim = self._dim_to_halve(region, covers)
        if dim is None:
            return [(self.inputs[0], Region(tuple(b for cover in covers for b in cover.bounds)))]
        start, stop = region.bounds[dim]
        middle = (start + stop) // 2
        return [(self, region.along(dim, start, middle)), (self, region.along(dim, middle, stop))]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        covers = [self._cover(region, group) for group in self.groups]
        dim = self._dim_to_halve(region, covers)
        if dim is not None:
            return torch.cat(parts, dim)
        if parts[0].numel() == region.numel:
            return parts[0].reshape(region.shape)
        flat = parts[0].reshape([cover.length for cover in covers])
        offset = int(flat.storage_offset())
        strides: list[int] = []
        for group, cover, unit in zip(self.groups, covers, flat.stride(), strict=True):
            offset += cover.skipped * unit
            strides += [step * unit for step in row_major_strides(self.shape[group.result])]
        return flat.as_strided(region.shape, strides, offset)
