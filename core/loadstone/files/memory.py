"""A file whose contents are in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from loadstone.files.file import File


class MemoryFile(File):
    """`make` gives the contents, and is called when they are first needed."""

    def __init__(self, name: str, make: Callable[[], bytes]):
        self.name, self._make = name, make

    @classmethod
    def holding(cls, name: str, data: bytes) -> MemoryFile:
        return cls(name, lambda: data)

    @functools.cached_property
    def _data(self) -> memoryview:
        return memoryview(self._make())

    @property
    def size(self) -> int:
        return len(self._data)

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        for offset, buffer in ranges:
            buffer[:] = self._data[offset : offset + len(buffer)]


def contents(file: File) -> bytes:
    return file.read(0, file.size)
