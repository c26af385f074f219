"""A tensor that lies in a file, read by byte range."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from loadstone.files.file import File
from loadstone.lazy.node import Cost, Node
from loadstone.lazy.region import Region, row_major_strides

# A read that spans gaps is halved until it is this small, so that the gaps cost little memory.
_MAX_GAPPED_BYTES = 4 << 20


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, writable."""
    return tensor.view(-1).view(torch.uint8).numpy().data


@dataclass(frozen=True, slots=True)
class _Runs:
    """A region as equal runs of the file, in elements: one for each index of the `outer` dims."""

    first: int
    length: int
    count: int
    outer: list[int]


class Stored(Node):
    def __init__(
        self,
        file: File,
        offset: int,
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Sequence[int] | None,
        name: str | None,
    ):
        super().__init__(shape, dtype)
        self.file = file
        self.offset = offset
        self.strides = row_major_strides(self.shape) if strides is None else tuple(strides)
        self.name = name

    @property
    def end(self) -> int:
        """The offset just past the last byte of this tensor."""
        if not self.nbytes:
            return self.offset
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return self.offset + (last + 1) * self.dtype.itemsize

    def _first_element(self, region: Region) -> int:
        return sum(a * step for (a, _), step in zip(region.bounds, self.strides, strict=True))

    def _runs(self, region: Region) -> _Runs:
        """Join dims into a run, innermost first, while a gap costs less than a request."""
        shape = region.shape
        outer = [dim for dim, size in enumerate(shape) if size > 1]
        outer.sort(key=lambda dim: -self.strides[dim])
        length = 1
        max_gap = self.file.request_cost // self.dtype.itemsize
        while outer and self.strides[outer[-1]] - length <= max_gap:
            dim = outer.pop()
            length += (shape[dim] - 1) * self.strides[dim]
        return _Runs(self._first_element(region), length, math.prod(shape[d] for d in outer), outer)

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        runs, shape, itemsize = self._runs(region), region.shape, self.dtype.itemsize
        fetched = runs.count * runs.length
        if fetched > region.numel and fetched * itemsize > _MAX_GAPPED_BYTES:
            return self._read_halves(region)

        strides, starts = list(self.strides), [runs.first]
        for dim in reversed(runs.outer):
            strides[dim] = len(starts) * runs.length
            starts = [at + i * self.strides[dim] for i in range(shape[dim]) for at in starts]
        buffer = torch.empty(fetched, dtype=self.dtype, device="cpu")
        memory, size = bytes_of(buffer), runs.length * itemsize
        self.file.read_checked(
            [
                (self.offset + start * itemsize, memory[i * size : (i + 1) * size])
                for i, start in enumerate(starts)
            ]
        )
        return buffer.as_strided(shape, strides)

    def _read_halves(self, region: Region) -> torch.Tensor:
        shape = region.shape
        dim = max((d for d, size in enumerate(shape) if size > 1), key=self.strides.__getitem__)
        start, stop = region.bounds[dim]
        middle = (start + stop) // 2
        values = torch.empty(shape, dtype=self.dtype, device="cpu")
        for low, high in ((start, middle), (middle, stop)):
            target = values.narrow(dim, low - start, high - low)
            target.copy_(self.read(region.along(dim, low, high)))
        return values

    def cost(self, region: Region) -> Cost:
        if not region.numel:
            return Cost()
        runs, itemsize = self._runs(region), self.dtype.itemsize
        fetched = runs.count * runs.length * itemsize
        needed = min(region.numel * itemsize, fetched)
        return Cost(needed, fetched - needed + runs.count * self.file.request_cost)

    def extent(self, region: Region) -> tuple[File, int] | None:
        dims = zip(region.shape, self.strides, row_major_strides(region.shape), strict=True)
        is_contiguous = all(size == 1 or stride == dense for size, stride, dense in dims)
        if not is_contiguous or not region.numel:
            return None
        return self.file, self.offset + self._first_element(region) * self.dtype.itemsize
