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

    def claim(self, sources: Sequence[Node]) -> bool:
        """All of them, or none."""
        places = [place for source in sources if (place := self._place(source))]
        if not places or len(places) < len(sources):
            return False
        for file, span in places:
            bisect.insort(self._taken[file], span)
        return True

    def _place(self, source: Node) -> tuple[File, tuple[int, int]] | None:
        file, start = (self._mode and source.extent(Region.whole(source.shape))) or (None, 0)
        if file is None or file.path is None or start % _widest(source):
            return None
        # float32 matmul sums in another order for a weight that is not aligned to 16 bytes.
        is_float = source.dtype.is_floating_point or source.dtype.is_complex
        if self._repeatable and is_float and source.dtype.itemsize >= 4 and start % 16:
            return None
        if self._mode == "auto" and not self._is_local(file.path):
            return None
        # Two parameters mapped from the same bytes would be tied without anyone asking.
        taken, stop = self._taken[file], start + source.nbytes
        at = bisect.bisect(taken, (start, stop))
        if any(low < stop and start < high for low, high in taken[max(at - 1, 0) : at + 1]):
            return None
        return file, (start, stop)


def _widest(source: Node) -> int:
    """Scales are held as bytes, and read as the floats that they were stored as."""
    return max(node.dtype.itemsize for node in source.walk())


class Mappings:
    """One private, copy-on-write mapping of each file: training never writes to the checkpoint."""

    def __init__(self) -> None:
        self._of = functools.cache(_map)

    def tensors(self, sources: Sequence[Node]) -> list[torch.Tensor]:
        """What a `Mapper` has claimed, backed by the files. Empty if a file system refuses."""
        tensors = [tensor for source in sources if (tensor := self._tensor(source)) is not None]
        return tensors if len(tensors) == len(sources) else []

    def _tensor(self, source: Node) -> torch.Tensor | None:
        shape, dtype = source.shape, source.dtype
        file, offset = source.extent(Region.whole(shape)) or (None, 0)
        mapping = None if file is None else self._of(file)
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
