"""Bringing the bytes that are about to be needed into Linux's page cache, on threads of its own.

Left alone, the kernel reads a little ahead of one reader, into small pages, and the disk idles
while that reader computes. A fault on a mapping that asks for huge pages reads 2 MiB in one
request and one page, and several faults at once keep the disk busy. All of it is advice: what it
does not bring is read as usual, and that read reports any error.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil

from loadstone.files.file import File
from loadstone.files.mapping import is_on_local_disk

#: A file, an offset and a length.
Span = tuple[File, int, int]

_THREADS = 8
_CHUNK = 8 << 20
_MIN_BYTES = 64 << 20
_HEAD_START = 2 << 30  # More than a fast disk reads while a model is built.
_MADV_POPULATE_READ = 22  # From Linux 5.14. Unlike touching a page, it cannot raise SIGBUS.


@functools.cache
def _libc() -> ctypes.CDLL:
    # mmap's own madvise would hold the interpreter lock while the disk works.
    return ctypes.CDLL(None)


class _Window:
    """A mapping of one file that nothing is read through."""

    def __init__(self, path: Path):
        with path.open("rb") as handle:
            self._memory = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        self._address = np.frombuffer(self._memory, np.uint8).ctypes.data
        # For a file that the caller may not write, Linux reports every page as cached.
        self.tells = os.access(path, os.W_OK) or path.stat().st_uid == os.geteuid()
        with contextlib.suppress(OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)

    def _range(self, start: int, length: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
        length = max(0, min(length, len(self._memory) - start))
        return ctypes.c_void_p(self._address + start), ctypes.c_size_t(length)

    def seems_cached(self, chunk: int) -> bool:
        # The start may have come with a header, or with the chunk before.
        last = (min((chunk + 1) * _CHUNK, len(self._memory)) - 1) // mmap.PAGESIZE * mmap.PAGESIZE
        state = ctypes.c_ubyte()
        _libc().mincore(*self._range(last, mmap.PAGESIZE), ctypes.byref(state))
        return self.tells and bool(state.value & 1)

    def fetch(self, chunk: int) -> None:
        where = self._range(chunk * _CHUNK, _CHUNK)
        _libc().madvise(*where, _MADV_POPULATE_READ)
        # The pages stay cached, and stop counting as this process's memory.
        _libc().madvise(*where, mmap.MADV_DONTNEED)


def _window(file: File) -> _Window | None:
    try:
        return _Window(file.path) if file.path and is_on_local_disk(file.path) else None
    except (OSError, ValueError):
        return None


def is_cold(file: File) -> bool:
    """Whether a file is large, on a local disk, and known to be mostly out of the page cache."""
    window = _window(file) if sys.platform == "linux" and file.size >= _MIN_BYTES else None
    if window is None or not window.tells:
        return False
    chunks = range(-(-file.size // _CHUNK))
    return 2 * sum(map(window.seems_cached, chunks)) < len(chunks)


class ReadAhead:
    """Starts to fetch `spans`, in their order. It ends by itself, or soon after `stop`.

    It takes no more than half of the free memory, since later pages would push out earlier ones.
    """

    def __init__(self, spans: Iterable[Span]):
        self._queue: deque[tuple[_Window, int]] = deque()
        self.threads: list[threading.Thread] = []
        spans = list(spans)
        if sys.platform != "linux" or sum(length for _, _, length in spans) < _MIN_BYTES:
            return
        window_of = functools.cache(_window)
        chunks = dict.fromkeys(
            (window, chunk)
            for file, start, length in spans
            if (window := window_of(file))
            for chunk in range(start // _CHUNK, -(-(start + length) // _CHUNK))
        )
        missing = [(window, chunk) for window, chunk in chunks if not window.seems_cached(chunk)]
        self._queue.extend(missing[: psutil.virtual_memory().available // (2 * _CHUNK)])
        for _ in range(min(_THREADS, len(self._queue))):
            thread = threading.Thread(target=self._drain, name="loadstone-readahead", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # The process may have no more threads.
                break
            self.threads.append(thread)

    def _drain(self) -> None:
        while True:
            try:
                window, chunk = self._queue.popleft()
            except IndexError:
                return
            window.fetch(chunk)

    def stop(self) -> None:
        self._queue.clear()

    def __enter__(self) -> ReadAhead:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def head_start(files: Iterable[File]) -> Iterator[Span]:
    """What is worth fetching while it is not yet known in which order the files are needed."""
    left = _HEAD_START
    for file in files:
        if left and file.path is not None and file.path.is_file():
            length = min(left, file.size)
            left -= length
            yield file, 0, length
