"""Mapping a file's tensors into memory instead of copying them."""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
import mmap
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from loadstone.errors import CheckpointError
from loadstone.files.file import File
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region

# Page faults crawl on these, and a dropped connection would kill the process.
_NETWORK = ("nfs", "cifs", "smb", "fuse", "lustre", "gpfs", "ceph", "9p", "beegfs", "wekafs", "afs",
            "virtiofs", "gluster", "panfs", "webdav", "davfs", "afpfs", "macfuse")  # fmt: skip
_MAP_NORESERVE = 0x4000  # Linux's; Python names it only from 3.13.
_HUGE_PAGE = 2 << 20
_MIN_WINDOW = 4 << 20  # Mapping and unmapping a smaller block costs as much as copying it.


def is_on_local_disk(path: Path) -> bool:
    path = path.resolve()
    if path.drive.startswith("\\\\"):
        return False
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    if not mounts:
        return True
    # Of two mounts at one point, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint))
    networked = mount.fstype.lower().startswith(_NETWORK) and mount.fstype != "fuseblk"
    return not networked and "remote" not in mount.opts.split(",")


class Mapper:
    """Decides which tensors are mapped from their files, under the ``mmap`` option."""

    def __init__(self, mode: bool | str, repeatable: bool = False):
        self._mode = mode
        self._repeatable = repeatable
        self._is_local = functools.cache(is_on_local_disk)
        self._taken: dict[File, list[tuple[int, int]]] = defaultdict(list)

    def claim(self, source: Node) -> bool:
        file, start = (self._mode and source.extent(Region.whole(source.shape))) or (None, 0)
        if file is None or file.path is None or start % source.dtype.itemsize:
            return False
        # float32 matmul sums in another order for a weight that is not aligned to 16 bytes.
        if self._repeatable and source.dtype.itemsize >= 4 and start % 16:
            return False
        if self._mode == "auto" and not self._is_local(file.path):
            return False
        # Two parameters mapped from the same bytes would be tied without anyone asking.
        taken, stop = self._taken[file], start + source.nbytes
        at = bisect.bisect(taken, (start, stop))
        if any(low < stop and start < high for low, high in taken[max(at - 1, 0) : at + 1]):
            return False
        taken.insert(at, (start, stop))
        return True


class Mappings:
    """One private, copy-on-write mapping of each file: training never writes to the checkpoint."""

    def __init__(self) -> None:
        self._of = functools.cache(_map)

    def tensor(
        self, file: File, offset: int, shape: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor | None:
        """A tensor backed by the file, or None if its file system cannot map it."""
        mapping = self._of(file)
        if mapping is None:
            return None
        flat = torch.frombuffer(mapping, dtype=dtype, count=math.prod(shape), offset=offset)
        if sys.platform == "linux":
            # Any flag makes the range an area of its own. A page fault maps up to 2 MiB around it,
            # which would otherwise bring the next rank's rows into this one's resident memory.
            start = offset - offset % mmap.PAGESIZE
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_DONTDUMP, start, offset + flat.nbytes - start)
        return flat.view(tuple(shape))


class Windows:
    """Reads a block that is about to be converted, by mapping it where that saves a copy.

    The mapping goes with the tensor, so only blocks in flight count as resident memory.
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
        extent = source.extent(region) if self._mode and size >= _MIN_WINDOW else None
        file, offset = extent or (None, 0)
        if file is None or file.path is None or offset % source.dtype.itemsize:
            return source.read(region)
        start = offset // _HUGE_PAGE * _HUGE_PAGE
        stop = min(-(-(offset + size) // _HUGE_PAGE) * _HUGE_PAGE, file.size)
        window = _window(file.path, start, stop) if self._is_local(file.path) else None
        if window is None:
            return source.read(region)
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


def _map(file: File) -> mmap.mmap | None:
    assert file.path is not None
    try:
        with file.path.open("rb") as handle:
            if sys.platform == "linux":
                # Without this flag, Linux refuses to map a file that is larger than memory.
                mapping = mmap.mmap(handle.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
            else:
                mapping = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, ValueError):
        return None
    file.read(0, 1)  # Raises if the file has been replaced since its header was read.
    if len(mapping) != file.size:
        raise CheckpointError(f"{file.name} changed while it was being read.")
    return mapping
