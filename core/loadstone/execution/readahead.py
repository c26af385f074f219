"""Bringing the bytes that are about to be needed into Linux's page cache, on threads of its own.

Left alone, the kernel reads a little ahead of one reader, into small pages, and the disk idles
while that reader computes. A fault on a mapping that asks for huge pages reads 2 MiB in one
request and one page, and several faults at once keep the disk busy. All of it is advice: what it
does not bring is read as usual, and that read reports any error.
"""

from __future__ import annotations

import functools
import mmap
import os
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from loadstone.files.disks import is_on_local_disk
from loadstone.files.file import File
from loadstone.files.mapped import Memory, advise, is_resident, map_file

#: A file, an offset and a length.
Span = tuple[File, int, int]

_THREADS = 8
_CHUNK = 8 << 20
_MIN_BYTES = 64 << 20
_HEAD_START = 2 << 30  # More than a fast disk reads while a model is built.
_MADV_POPULATE_READ = 22  # From Linux 5.14. Unlike touching a page, it cannot raise SIGBUS.


class _Window:
    """A mapping of one file that nothing is read through."""

    def __init__(self, path: Path, memory: Memory):
        self._memory = memory
        # For a file that the caller may not write, Linux reports every page as cached.
        self.tells = os.access(path, os.W_OK) or path.stat().st_uid == os.geteuid()
        advise(memory, mmap.MADV_HUGEPAGE)

    def seems_cached(self, chunk: int) -> bool:
        # The start may have come with a header, or with the chunk before.
        last = min((chunk + 1) * _CHUNK, len(self._memory)) - 1
        return self.tells and is_resident(self._memory, last)

    def fetch(self, chunk: int) -> None:
        if len(pages := self._memory[chunk * _CHUNK :][:_CHUNK]):
            advise(pages, _MADV_POPULATE_READ)
            # The pages stay cached, and stop counting as this process's memory.
            advise(pages, mmap.MADV_DONTNEED)


def _window(file: File) -> _Window | None:
    path = file.path
    try:
        memory = map_file(path) if path and is_on_local_disk(path) else None
        return None if path is None or memory is None else _Window(path, memory)
    except OSError:
        return None


def is_cold(file: File) -> bool:
    """Whether a file is large, on a local disk, and known to be mostly out of the page cache."""
    window = _window(file) if sys.platform == "linux" and file.size >= _MIN_BYTES else None
    if window is None or not window.tells:
        return False
    chunks = range(-(-file.size // _CHUNK))
    return 2 * sum(map(window.seems_cached, chunks)) < len(chunks)


class ReadAhead:
    """Starts to fetch `spans`, in their order. No thread outlives its ``with`` block.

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

    def finish(self) -> None:
        for thread in self.threads:
            thread.join()

    def __enter__(self) -> ReadAhead:
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.clear()
        self.finish()


def head_start(files: Iterable[File]) -> Iterator[Span]:
    """What is worth fetching while it is not yet known in which order the files are needed."""
    left = _HEAD_START
    for file in files:
        if left and file.path is not None and file.path.is_file():
            length = min(left, file.size)
            left -= length
            yield file, 0, length
