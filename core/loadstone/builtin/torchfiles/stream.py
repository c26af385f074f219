"""A file object over reads by byte range, for the parsers of the standard library."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class RangeStream(io.RawIOBase):
    """A seekable stream of `size` bytes, which come from ``read_range(offset, count)``."""

    def __init__(self, read_range: Callable[[int, int], bytes], size: int):
        self._read_range = read_range
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if not 0 <= origin + offset <= self._size:
            raise OSError("the position is outside the stream")
        self._position = origin + offset
        return self._position

    def read(self, count: int = -1) -> bytes:
        # The inherited method would allocate `count` bytes before `read_range` could refuse them.
        left = self._size - self._position
        data = self._read_range(self._position, left if count < 0 else min(count, left))
        self._position += len(data)
        return data

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = memoryview(buffer)
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)
