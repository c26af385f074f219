"""Getting at a block of a file that is about to be converted."""

from __future__ import annotations

import contextlib
import functools
import mmap
import sys
from pathlib import Path

import torch

from loadstone.execution import pages
from loadstone.files.file import File
from loadstone.files.mapping import is_on_local_disk
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.stored import bytes_of

_HUGE_PAGE = 2 << 20
_MIN_WINDOW = 4 << 20  # Mapping and unmapping a smaller block costs as much as copying it.


class Windows:
    """Reads a block by mapping it, where `mode` allows that and it saves a copy.

    The memory goes with the tensor, so only blocks in flight count as resident.
    """

    def __init__(self, mode: bool | str):
        self._mode = sys.platform == "linux" and mode
        self._is_local = functools.cache(is_on_local_disk)
        self._mapped: set[File] = set()

    def check(self) -> None:
        """Raise if a file has changed. A mapped block is used only after `read` has looked."""
        for file in self._mapped:
            file.read(0, 1)

    def read(self, source: Node, region: Region) -> torch.Tensor:
        size = region.numel * source.dtype.itemsize
        extent = source.extent(region) if size >= _MIN_WINDOW else None
        if extent is None:
            return source.read(region)
        file, offset = extent
        start = offset // _HUGE_PAGE * _HUGE_PAGE
        stop = min(-(-(offset + size) // _HUGE_PAGE) * _HUGE_PAGE, file.size)
        path = file.path if self._mode and offset % source.dtype.itemsize == 0 else None
        window = _window(path, start, stop) if path and self._is_local(path) else None
        if window is None:
            # Not from malloc, whose holes between blocks of this size add up to hundreds of MiB.
            block = pages.allocate(region.shape, source.dtype)
            file.read_into([(offset, bytes_of(block))])
            return block
        file.read(0, 1)  # Raises if the file has changed since its header was read.
        self._mapped.add(file)
        flat = torch.frombuffer(
            window, dtype=source.dtype, count=region.numel, offset=offset - start
        )
        return flat.view(region.shape)


def _window(path: Path, start: int, stop: int) -> mmap.mmap | None:
    assert sys.platform == "linux"
    try:
        with path.open("rb", buffering=0) as handle:
            window = mmap.mmap(handle.fileno(), stop - start, flags=mmap.MAP_PRIVATE, offset=start)
    except (OSError, ValueError):
        return None
    with contextlib.suppress(OSError):
        window.madvise(mmap.MADV_HUGEPAGE)  # What is not cached is then read in large requests.
    return window
