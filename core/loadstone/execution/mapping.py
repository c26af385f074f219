"""Mapping a file's tensors into memory instead of copying them."""

from __future__ import annotations

import bisect
import functools
import mmap
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch

from loadstone.base.errors import CheckpointError
from loadstone.files.disks import is_safe_to_map
from loadstone.files.file import File
from loadstone.files.mapped import Memory, advise, map_file
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region


class MmapPolicy:
    """Decides which tensors are mapped from their files, under the ``mmap`` option."""

    def __init__(self, mode: bool | str, repeatable: bool = False):
        self._mode = mode
        self._repeatable = repeatable
        self._is_safe = functools.cache(is_safe_to_map)
        self._taken: dict[File, list[tuple[int, int]]] = defaultdict(list)
        #: What is copied only because its file might be rewritten, or is on a network disk.
        self.declined_bytes = 0

    def claim(self, sources: Sequence[Node]) -> bool:
        """All of them, or none."""
        places = [place for source in sources if (place := self._place(source))]
        if not places or len(places) < len(sources):
            return False
        if self._mode == "auto" and not all(self._is_safe(file.path) for file, _ in places):
            self.declined_bytes += sum(stop - start for _, (start, stop) in places)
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
        # Two parameters mapped from the same bytes would be tied without anyone asking.
        taken, stop = self._taken[file], start + source.nbytes
        at = bisect.bisect(taken, (start, stop))
        if any(low < stop and start < high for low, high in taken[max(at - 1, 0) : at + 1]):
            return None
        return file, (start, stop)


def _widest(source: Node) -> int:
    """Scales are held as bytes, and read as the floats that they were stored as."""
    return max(node.dtype.itemsize for node in source.walk())


class MappedFiles:
    """One private, copy-on-write mapping of each file: training never writes to the checkpoint."""

    def __init__(self) -> None:
        self._of: dict[File, Memory | None] = {}

    def original(self, file: File) -> Callable[[], File | None]:
        """A weak reference to a mapped file's own bytes, which lasts as long as its tensors do,
        whatever they are changed to and whatever becomes of the file's name."""
        if (mapping := self._of.get(file)) is None or (untouched := _map(file)) is None:
            return lambda: None
        keeper = [_MappedFile(file.name, untouched)]
        weakref.finalize(mapping, keeper.clear)
        return weakref.ref(keeper[0])

    def tensors(self, sources: Sequence[Node]) -> list[torch.Tensor]:
        """What a `MmapPolicy` has claimed, backed by the files. Empty if a file system refuses."""
        tensors = [tensor for source in sources if (tensor := self._tensor(source)) is not None]
        return tensors if len(tensors) == len(sources) else []

    def _tensor(self, source: Node) -> torch.Tensor | None:
        shape, dtype = source.shape, source.dtype
        file, offset = source.extent(Region.whole(shape)) or (None, 0)
        if file is not None and file not in self._of:
            self._of[file] = _map(file)
        if file is None or (mapping := self._of[file]) is None:
            return None
        own = mapping[offset : offset + source.nbytes]
        if sys.platform == "linux":
            # Any flag makes the range an area of its own. A page fault maps up to 2 MiB around it,
            # which would otherwise bring the next rank's rows into this one's resident memory.
            advise(own, mmap.MADV_DONTDUMP)
        return torch.frombuffer(own, dtype=dtype).view(tuple(shape))


def _map(file: File) -> Memory | None:
    assert file.path is not None
    if (mapping := map_file(file.path)) is None:
        return None
    file.read(0, 1)  # Raises if the file has been replaced since its header was read.
    if len(mapping) != file.size:
        raise CheckpointError(f"{file.name} changed while it was being read.")
    return mapping


class _MappedFile(File):
    def __init__(self, name: str, memory: Memory):
        self.name, self._memory = name, memory

    @property
    def size(self) -> int:
        return len(self._memory)

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        for offset, buffer in ranges:
            pages = self._memory[offset : offset + len(buffer)]
            buffer[:] = pages.data
            if sys.platform == "linux":
                advise(pages, mmap.MADV_DONTNEED)  # Or they would count as this process's memory.
