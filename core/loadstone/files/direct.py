"""Reading a local file with O_DIRECT, which bypasses Linux's page cache."""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
import threading
from collections.abc import Sequence

import numpy as np

from loadstone.files.crc import CrcChecker
from loadstone.files.file import File
from loadstone.files.mapped import Memory

# Offsets, lengths and memory are aligned to this. A disk that needs more refuses the read.
_ALIGNMENT = 4096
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
        self._thread_local = threading.local()

    @property
    def size(self) -> int:
        return self._file.size

    @property
    def crc_checker(self) -> CrcChecker:
        return self._file.crc_checker

    def page_offset(self, offset: int) -> int:
        """Memory that starts this far into a page is filled from `offset` by the disk itself."""
        return offset % _ALIGNMENT

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        try:
            self._read_directly(ranges)
        except (OSError, EOFError):
            self._file.read_into(ranges)
        else:
            self._file.check_unchanged()

    def _bounce_buffer(self) -> Memory:
        """The calling thread's page-aligned buffer, for targets that are not aligned."""
        assert sys.platform == "linux"
        if not hasattr(self._thread_local, "buffer"):
            self._thread_local.buffer = mmap.mmap(-1, _BUFFER_BYTES, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                self._thread_local.buffer.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(self._thread_local.buffer, np.uint8)

    def _read_directly(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        assert sys.platform == "linux" and self._file.path is not None
        handle = os.open(self._file.path, os.O_RDONLY | os.O_DIRECT)
        try:
            for offset, memory in ranges:
                target = np.frombuffer(memory, np.uint8)
                if (target.ctypes.data - offset) % _ALIGNMENT:
                    self._read_through_buffer(handle, offset, target)
                    continue
                for at in range(0, len(target), _MAX_REQUEST):
                    self._read_in_place(handle, offset + at, target[at : at + _MAX_REQUEST])
        finally:
            os.close(handle)

    def _read_in_place(self, handle: int, offset: int, target: Memory) -> None:
        """Make one request, in which only the partial pages at each end go through the buffer."""
        assert sys.platform == "linux"
        buffer, skipped = self._bounce_buffer(), offset % _ALIGNMENT
        start = min(-offset % _ALIGNMENT, len(target))
        stop = start + (len(target) - start) // _ALIGNMENT * _ALIGNMENT
        head = buffer[: _ALIGNMENT if start else 0]
        tail = buffer[_ALIGNMENT:][: _ALIGNMENT if stop < len(target) else 0]
        parts = [part.data for part in (head, target[start:stop], tail) if len(part)]
        if os.preadv(handle, parts, offset - skipped) < skipped + len(target):
            raise EOFError
        target[:start], target[stop:] = head[skipped:][:start], tail[: len(target) - stop]

    def _read_through_buffer(self, handle: int, offset: int, target: Memory) -> None:
        assert sys.platform == "linux"
        buffer = self._bounce_buffer()
        while len(target):
            skipped = offset % _ALIGNMENT
            count = min(len(target), len(buffer) - skipped)
            aligned = -(-(skipped + count) // _ALIGNMENT) * _ALIGNMENT
            if os.preadv(handle, [buffer[:aligned].data], offset - skipped) < skipped + count:
                raise EOFError
            # numpy copies without the interpreter lock, which a memoryview would hold.
            target[:count] = buffer[skipped : skipped + count]
            offset, target = offset + count, target[count:]
