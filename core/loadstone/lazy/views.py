"""Nodes that move values without changing them."""

import bisect
import itertools
from collections.abc import Sequence

import torch

from loadstone.lazy.node import Node, Parts
from loadstone.lazy.region import Region

# Positions with a gap smaller than this between them are served by one read.
_MAX_GAP = 4


def _resized(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def broadcast_region(region: Region, shape: Sequence[int]) -> Region:
    """The region of a tensor of `shape` that broadcasts to `region`."""
    trailing = region.bounds[len(region.bounds) - len(shape) :]
    return Region(
        tuple((0, 1) if size == 1 else span for size, span in zip(shape, trailing, strict=True))
    )


class Crop(Node):
    keeps_order = True

    def __init__(self, source: Node, window: Region):
        super().__init__(window.shape, source.dtype, [source])
        self.window = window

    def parts(self, region: Region) -> Parts:
        moved = zip(self.window.bounds, region.bounds, strict=True)
        return [(self.inputs[0], Region(tuple((at + a, at + b) for (at, _), (a, b) in moved)))]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        return parts[0]


class Permute(Node):
    def __init__(self, source: Node, dims: Sequence[int]):
        super().__init__([source.shape[dim] for dim in dims], source.dtype, [source])
        self.dims = tuple(dims)

    def parts(self, region: Region) -> Parts:
        bounds = tuple(region.bounds[self.dims.index(dim)] for dim in range(len(self.dims)))
        return [(self.inputs[0], Region(bounds))]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        return parts[0].permute(self.dims)


class Expand(Node):
    keeps_order = True

    def __init__(self, source: Node, shape: Sequence[int]):
        super().__init__(shape, source.dtype, [source])

    def parts(self, region: Region) -> Parts:
        return [(self.inputs[0], broadcast_region(region, self.inputs[0].shape))]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        return parts[0].expand(region.shape)


class Concatenate(Node):
    keeps_order = True

    def __init__(self, sources: Sequence[Node], dim: int):
        self.starts = [0, *itertools.accumulate(source.shape[dim] for source in sources)]
        shape = _resized(sources[0].shape, dim, self.starts[-1])
        super().__init__(shape, sources[0].dtype, sources)
        self.dim = dim

    def parts(self, region: Region) -> Parts:
        start, stop = region.bounds[self.dim]
        first = bisect.bisect_right(self.starts, start) - 1
        parts = []
        for index in range(first, bisect.bisect_left(self.starts, stop)):
            low, high = self.starts[index], self.starts[index + 1]
            part = region.along(self.dim, max(start, low) - low, min(stop, high) - low)
            parts.append((self.inputs[index], part))
        return parts

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)


class Take(Node):
    """The positions `index` along one dim: a row permutation, a stepped slice, a repeat."""

    def __init__(self, source: Node, dim: int, index: Sequence[int]):
        super().__init__(_resized(source.shape, dim, len(index)), source.dtype, [source])
        self.dim = dim
        self.index = index

    def _positions(self, region: Region) -> Sequence[int]:
        return self.index[region.slices[self.dim]]

    def _spans(self, region: Region) -> list[tuple[int, int]]:
        wanted = sorted(set(self._positions(region)))
        spans = [(wanted[0], wanted[0] + 1)]
        for position in wanted[1:]:
            if position - spans[-1][1] < _MAX_GAP:
                spans[-1] = (spans[-1][0], position + 1)
            else:
                spans.append((position, position + 1))
        return spans

    def parts(self, region: Region) -> Parts:
        return [(self.inputs[0], region.along(self.dim, *span)) for span in self._spans(region)]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        fetched = itertools.chain.from_iterable(range(*span) for span in self._spans(region))
        offsets = {position: at for at, position in enumerate(fetched)}
        order = [offsets[position] for position in self._positions(region)]
        values = parts[0] if len(parts) == 1 else torch.cat(parts, self.dim)
        return values.index_select(self.dim, torch.tensor(order, device="cpu"))
