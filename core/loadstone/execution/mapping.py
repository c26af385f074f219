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

from loadstone.files.disks import is_safe_to_map
from loadstone.files.file import File
from loadstone.files.mapped import Memory, advise, map_checked
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.spans import spans_in_order


def _extent(source: Node) -> tuple[File, int] | None:
    """A stack can be mapped too, if its matrices follow each other in one file."""
    extent = source.extent(Region.whole(source.shape))
    spans = spans_in_order(source) if extent is None and len(source.shape) > 2 else None
    return spans[0][:2] if spans and len(spans) == 1 else extent


class MmapPolicy:
    """Decides which tensors are mapped from their files, under the ``mmap`` option."""

    def __init__(self, mode: bool | str, repeatable: bool = False):
        self._mode = mode
        self._repeatable = repeatable
        self._is_safe = functools.cache(is_safe_to_map)
        self._claimed: dict[File, list[tuple[int, int]]] = defaultdict(list)
        #: These bytes are copied only because their file could change, or is on a network disk.
        self.declined_bytes = 0

    def claim(self, sources: Sequence[Node]) -> bool:
        """Reserve the bytes of these sources for mapping, if all of them can be mapped."""
        spans = [span for source in sources if (span := self._find_span(source))]
        if not spans or len(spans) < len(sources):
            return False
        if self._mode == "auto" and not all(self._is_safe(file.path) for file, _ in spans):
            self.declined_bytes += sum(stop - start for _, (start, stop) in spans)
            return False
        for file, bounds in spans:
            bisect.insort(self._claimed[file], bounds)
        return True

    def _find_span(self, source: Node) -> tuple[File, tuple[int, int]] | None:
        if not self._mode or (extent := _extent(source)) is None:
            return None
        file, start = extent
        # Scales are held as bytes but read as the floats that were stored, so the widest counts.
        if file.path is None or start % max(node.dtype.itemsize for node in source.walk()):
            return None
        # float32 matmul sums in another order for a weight that is not aligned to 16 bytes.
        is_float = source.dtype.is_floating_point or source.dtype.is_complex
        if self._repeatable and is_float and source.dtype.itemsize >= 4 and start % 16:
            return None
        # Two parameters mapped from the same bytes would be tied without anyone asking.
        claimed, stop = self._claimed[file], start + source.nbytes
        index = bisect.bisect(claimed, (start, stop))
        if any(low < stop and start < high for low, high in claimed[max(index - 1, 0) : index + 1]):
            return None
        return file, (start, stop)


class MappedFiles:
    """One private, copy-on-write mapping of each file: training never writes to the checkpoint."""

    def __init__(self) -> None:
        self._mappings: dict[File, Memory | None] = {}

    def original(self, file: File) -> Callable[[], File | None]:
        """A weak reference to a mapped file's original bytes. It lasts as long as the file's
        tensors do, even if they are modified or the file is deleted."""
        mapping = self._mappings.get(file)
        if mapping is None or (untouched := map_checked(file)) is None:
            return lambda: None
        # The finalizer holds the only strong reference, until the tensors' mapping is freed.
        holder = [_MappedFile(file.name, untouched)]
        weakref.finalize(mapping, holder.clear)
        return weakref.ref(holder[0])

    def tensors(self, sources: Sequence[Node]) -> list[torch.Tensor]:
        """Map the sources that a `MmapPolicy` has claimed. Empty if a file system refuses."""
        tensors = [tensor for source in sources if (tensor := self._map(source)) is not None]
        return tensors if len(tensors) == len(sources) else []

    def _map(self, source: Node) -> torch.Tensor | None:
        if (extent := _extent(source)) is None:
            return None
        file, offset = extent
        if file not in self._mappings:
            self._mappings[file] = map_checked(file)
        if (mapping := self._mappings[file]) is None:
            return None
        pages = mapping[offset : offset + source.nbytes]
        if sys.platform == "linux":
            # Any flag makes the range a separate mapping. A page fault maps up to 2 MiB around it,
            # which would otherwise bring the next rank's rows into this one's resident memory.
            advise(pages, mmap.MADV_DONTDUMP)
        return torch.frombuffer(pages, dtype=source.dtype).view(tuple(source.shape))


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
