"""Reading a block that is about to be converted, by mapping its file or by copying it."""

from __future__ import annotations

import functools
import math
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence

import torch

from loadstone.execution.huge_pages import HUGE_PAGE, allocate
from loadstone.files.disks import is_on_local_disk, is_safe_to_map
from loadstone.files.file import File
from loadstone.files.mapped import advise, map_checked
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.stored import Stored, bytes_of
from loadstone.lazy.views import Crop

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]

_LARGE_BYTES = 4 << 20  # Mapping and unmapping a smaller block costs as much as copying it.
_MAX_GAPPED_BYTES = 16 << 20  # The gaps of a mapped block count as resident too.


def _large_extent(source: Node, region: Region) -> tuple[File, int] | None:
    return source.extent(region) if region.numel * source.dtype.itemsize >= _LARGE_BYTES else None


def read_block(source: Node, region: Region, allocate: Allocate = allocate) -> torch.Tensor:
    """Copy a block. A large one avoids malloc, whose holes would add up to hundreds of MiB."""
    extent = _large_extent(source, region)
    if extent is None:
        return source.read(region)
    block = allocate(region.shape, source.dtype)
    extent[0].read_checked([(extent[1], bytes_of(block))])
    return block


class BlockReader:
    """Reads a block by mapping it, where `mode` allows that, or else by copying.

    Only blocks in flight count as resident.
    """

    def __init__(self, mode: bool | str):
        self._mode = sys.platform == "linux" and mode
        self._may_map = functools.cache(is_safe_to_map if mode == "auto" else is_on_local_disk)
        self._mapped: set[File] = set()
        self._free_memory: deque[torch.Tensor] = deque()

    def _allocate_reused(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Reuse the memory of a freed block, because the kernel must clear every fresh page."""
        size = math.prod(shape) * dtype.itemsize
        try:
            memory = self._free_memory.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) < size:
            memory = allocate([size], torch.uint8)
        view = memory.numpy()[:size]
        weakref.finalize(view, self._free_memory.append, memory)
        return torch.frombuffer(view, dtype=dtype).view(tuple(shape))

    def check(self) -> None:
        """Raise if a mapped file has changed, which it may do after `read` has returned a block."""
        for file in self._mapped:
            file.check_unchanged()

    def read(self, source: Node, region: Region) -> torch.Tensor:
        block = None
        if self._mode and (block := self._map(source, region)) is None:
            block = self._map_with_gaps(source, region)
        return read_block(source, region, self._allocate_reused) if block is None else block

    def _map_with_gaps(self, source: Node, region: Region) -> torch.Tensor | None:
        """Map a part of each row, as in a row-parallel shard, if a read would span the gaps."""
        while type(source) is Crop:
            [(source, region)] = source.parts(region)
        if not isinstance(source, Stored) or not region.numel:
            return None
        dims = list(zip(region.bounds, source.strides, strict=True))
        first = sum(start * stride for (start, _), stride in dims)
        count = sum((stop - 1) * stride for (_, stop), stride in dims) + 1 - first
        size, cost = count * source.dtype.itemsize, source.cost(region)
        limit = min(_MAX_GAPPED_BYTES, cost.needed + cost.waste)
        if count <= region.numel or not _LARGE_BYTES // 2 <= size <= limit:
            return None
        offset = source.offset + first * source.dtype.itemsize
        flat = self._map_range(source.file, offset, count, source.dtype)
        return None if flat is None else flat.as_strided(region.shape, source.strides)

    def _map(self, source: Node, region: Region) -> torch.Tensor | None:
        extent = _large_extent(source, region)
        flat = None if extent is None else self._map_range(*extent, region.numel, source.dtype)
        return None if flat is None else flat.view(region.shape)

    def _map_range(
        self, file: File, offset: int, count: int, dtype: torch.dtype
    ) -> torch.Tensor | None:
        assert sys.platform == "linux"
        if file.path is None or offset % dtype.itemsize:
            return None
        start, end = offset // HUGE_PAGE * HUGE_PAGE, offset + count * dtype.itemsize
        stop = min(-(-end // HUGE_PAGE) * HUGE_PAGE, file.size)
        if not self._may_map(file.path) or (pages := map_checked(file, start, stop)) is None:
            return None
        advise(pages, mmap.MADV_HUGEPAGE)  # What is not cached is then read in large requests.
        self._mapped.add(file)
        block = pages[offset - start : end - start]
        file.crc_checker.update([(offset, block.data)], file.crc32)
        return torch.frombuffer(block, dtype=dtype)
