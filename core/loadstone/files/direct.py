"""Reading a local file past Linux's page cache."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from loadstone.files.crc import Tally
from loadstone.files.file import File

_ALIGNMENT = 4096  # Of offsets, lengths and memory. A disk that needs more refuses the read.
_BUFFER_BYTES = 2 << 20
_MAX_REQUEST = 1 << 30


class DirectFile(File):
    """The same bytes as `file`, which has a path. Where direct I/O fails, `file` itself reads.

    Filling the cache as well as the destination would take twice the fresh memory.
    """

    # Nothing reads ahead, so each request waits for the disk, and many must be in flight.
    request_cost = 1 << 18

    def __init__(self, file: File):
        self.name = file.name
        self._file = file
        self._own = threading.local()

    @property
    def size(self) -> int:
        return self._file.size

    @property
    def tally(self) -> Tally:
        return self._file.tally

    def skew(self, offset: int) -> int:
        """Memory that starts this far into a page is filled from `offset` by the disk itself."""
        return offset % _ALIGNMENT

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        try:
            self._read_directly(ranges)
        except (OSError, EOFError):
            self._file.read_into(ranges)
        else:
            self._file.read(0, 1)  # Raises if the file has changed since its header was read.

    def _buffer(self) -> mmap.mmap:
        assert sys.platform == "linux"
        if not hasattr(self._own, "buffer"):
            self._own.buffer = mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                self._own.buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer: mmap.mmap = self._own.buffer
        return buffer

    def _read_directly(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        assert sys.platform == "linux" and self._file.path is not None
        handle = os.open(self._file.path, os.O_RDONLY | os.O_DIRECT)
        try:
            for offset, memory in ranges:
                target = np.frombuffer(memory, np.uint8)
                if (target.ctypes.data - offset) % _ALIGNMENT:
                    self._through_buffer(handle, offset, target)
                    continue
                for at in range(0, len(target), _MAX_REQUEST):
                    self._in_place(handle, offset + at, target[at : at + _MAX_REQUEST])
        finally:
            os.close(handle)

    def _in_place(self, handle: int, offset: int, target: NDArray[np.uint8]) -> None:
        """One request, of which only the pages that `target` shares go through the buffer."""
        assert sys.platform == "linux"
        buffer, skipped = np.frombuffer(self._buffer(), np.uint8), offset % _ALIGNMENT
        start = min(-offset % _ALIGNMENT, len(target))
        stop = start + (len(target) - start) // _ALIGNMENT * _ALIGNMENT
        head = buffer[: _ALIGNMENT * bool(start)]
        tail = buffer[_ALIGNMENT:][: _ALIGNMENT * (stop < len(target))]
        parts = [part.data for part in (head, target[start:stop], tail) if len(part)]
        if os.preadv(handle, parts, offset - skipped) < skipped + len(target):
            raise EOFError
        target[:start], target[stop:] = head[skipped:][:start], tail[: len(target) - stop]

    def _through_buffer(self, handle: int, offset: int, target: NDArray[np.uint8]) -> None:
        assert sys.platform == "linux"
        buffer = np.frombuffer(self._buffer(), np.uint8)
        while len(target):
            skipped = offset % _ALIGNMENT
            count = min(len(target), len(buffer) - skipped)
            asked = -(-(skipped + count) // _ALIGNMENT) * _ALIGNMENT
            if os.preadv(handle, [buffer[:asked].data], offset - skipped) < skipped + count:
                raise EOFError
            # numpy copies without the interpreter lock, which a memoryview would hold.
            target[:count] = buffer[skipped : skipped + count]
            offset, target = offset + count, target[count:]
