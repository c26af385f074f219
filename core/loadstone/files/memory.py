"""A file whose contents are in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress

from loadstone.files.file import File, LocalFile


class MemoryFile(File):
    """`make` gives the contents, and is called when they are first needed."""

    def __init__(self, name: str, make: Callable[[], bytes], is_private: bool = False):
        self.name, self._make, self._is_private = name, make, is_private

    @classmethod
    def holding(cls, name: str, data: bytes) -> MemoryFile:
        return cls(name, lambda: data)

    @classmethod
    def copy_of(cls, file: File, data: bytes | None = None) -> MemoryFile:
        """A copy of `file`, or a version of it that holds `data`. It is private if `file` is."""
        contents = read_bytes(file) if data is None else data
        return cls(file.name, lambda: contents, is_private(file))

    @functools.cached_property
    def _data(self) -> memoryview:
        return memoryview(self._make())

    @property
    def size(self) -> int:
        return len(self._data)

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        for offset, buffer in ranges:
            buffer[:] = self._data[offset : offset + len(buffer)]


def read_bytes(file: File) -> bytes:
    return file.read(0, file.size)


def is_private(file: File) -> bool:
    """Whether only its owner may read a file, although others may read its folder."""
    if isinstance(file, MemoryFile):
        return file._is_private
    # The safetensors library gives all its files that mode, so it says nothing about them.
    if not isinstance(file, LocalFile) or file.name.endswith(".safetensors"):
        return False
    with suppress(OSError):
        folder_is_shared = bool(file.path.parent.stat().st_mode & 0o044)
        return folder_is_shared and not file.path.stat().st_mode & 0o044
    return False
