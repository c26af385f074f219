"""Getting at a block of a file that is about to be converted."""

from __future__ import annotations

import functools
import math
import mmap
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from loadstone.execution.huge_pages import HUGE_PAGE, allocate
from loadstone.files.disks import is_on_local_disk, is_safe_to_map
from loadstone.files.file import File
from loadstone.files.mapped import Memory, advise, map_file
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.stored import bytes_of

Allocate = Callable[[Sequence[int], torch.dtype], torch.Tensor]

_MIN_WINDOW = 4 << 20  # Mapping and unmapping a smaller block costs as much as copying it.


def _large_extent(source: Node, region: Region) -> tuple[File, int] | None:
    return source.extent(region) if region.numel * source.dtype.itemsize >= _MIN_WINDOW else None


def read_block(source: Node, region: Region, allocate: Allocate = allocate) -> torch.Tensor:
    """A copy. A large one is not from malloc, whose holes would add up to hundreds of MiB."""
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
        self._spare: deque[torch.Tensor] = deque()

    def _borrow(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Memory that is used again once its tensor has gone. Fresh pages must first be cleared."""
        size = math.prod(shape) * dtype.itemsize
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = None
        if memory is None or len(memory) < size:
            memory = allocate([size], torch.uint8)
        lent = memory.numpy()[:size]
        weakref.finalize(lent, self._spare.append, memory)
        return torch.frombuffer(lent, dtype=dtype).view(tuple(shape))

    def check(self) -> None:
        """Raise if a file has changed. A mapped block is used only after `read` has looked."""
        for file in self._mapped:
            file.read(0, 1)

    def read(self, source: Node, region: Region) -> torch.Tensor:
        extent = _large_extent(source, region) if self._mode else None
        file, offset = extent or (None, 0)
        if file is None or file.path is None or offset % source.dtype.itemsize:
            return read_block(source, region, self._borrow)
        start, end = offset // HUGE_PAGE * HUGE_PAGE, offset + region.numel * source.dtype.itemsize
        stop = min(-(-end // HUGE_PAGE) * HUGE_PAGE, file.size)
        window = _window(file.path, start, stop) if self._may_map(file.path) else None
        if window is None:
            return read_block(source, region, self._borrow)
        file.read(0, 1)  # Raises if the file has changed since its header was read.
        self._mapped.add(file)
        block = window[offset - start : end - start]
        file.tally.add([(offset, block.data)], file.crc32)
        return torch.frombuffer(block, dtype=source.dtype).view(region.shape)


def _window(path: Path, start: int, stop: int) -> Memory | None:
    assert sys.platform == "linux"
    if (window := map_file(path, start, stop)) is None or len(window) < stop - start:
        return None
    advise(window, mmap.MADV_HUGEPAGE)  # What is not cached is then read in large requests.
    return window
