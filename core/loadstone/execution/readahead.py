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
from contextlib import suppress
from pathlib import Path

import psutil

from loadstone.files.disks import is_on_local_disk
from loadstone.files.file import File
from loadstone.files.mapped import Memory, advise, is_resident, map_file
from loadstone.lazy.spans import Span

_THREADS = 8
_CHUNK = 8 << 20
_MIN_BYTES = 64 << 20
_HEAD_START = 2 << 30  # This is more than a fast disk reads while a model is built.
_MADV_POPULATE_READ = 22  # From Linux 5.14. Unlike touching a page, it cannot raise SIGBUS.


class _PageCache:
    """Queries and fills the page cache of one file, through a mapping that is never read."""

    def __init__(self, path: Path, memory: Memory):
        self._memory = memory
        # For a file that the caller may not write, Linux reports every page as cached.
        self.is_observable = os.access(path, os.W_OK) or path.stat().st_uid == os.geteuid()
        advise(memory, mmap.MADV_HUGEPAGE)

    def seems_cached(self, chunk: int) -> bool:
        # The chunk's first page may have come with a header, or with the chunk before.
        last = min((chunk + 1) * _CHUNK, len(self._memory)) - 1
        return self.is_observable and is_resident(self._memory, last)

    def fetch(self, chunk: int) -> None:
        if len(pages := self._memory[chunk * _CHUNK :][:_CHUNK]):
            advise(pages, _MADV_POPULATE_READ)
            # The pages stay cached, and stop counting as this process's memory.
            advise(pages, mmap.MADV_DONTNEED)


def _open_cache(file: File) -> _PageCache | None:
    path = file.path
    with suppress(OSError):
        if path and is_on_local_disk(path) and (memory := map_file(path)) is not None:
            return _PageCache(path, memory)
    return None


def is_cold(file: File) -> bool:
    """Whether a file is large, on a local disk, and known to be mostly out of the page cache."""
    cache = _open_cache(file) if sys.platform == "linux" and file.size >= _MIN_BYTES else None
    if cache is None or not cache.is_observable:
        return False
    chunks = range(-(-file.size // _CHUNK))
    return 2 * sum(map(cache.seems_cached, chunks)) < len(chunks)


class ReadAhead:
    """Starts to fetch `spans`, in their order. No thread outlives its ``with`` block.

    It takes no more than half of the free memory, since later pages would push out earlier ones.
    """

    def __init__(self, spans: Iterable[Span]):
        self._queue: deque[tuple[_PageCache, int]] = deque()
        self._threads: list[threading.Thread] = []
        spans = list(spans)
        if sys.platform != "linux" or sum(length for _, _, length in spans) < _MIN_BYTES:
            return
        cache_of = functools.cache(_open_cache)
        chunks = dict.fromkeys(
            (cache, chunk)
            for file, start, length in spans
            if (cache := cache_of(file))
            for chunk in range(start // _CHUNK, -(-(start + length) // _CHUNK))
        )
        missing = [(cache, chunk) for cache, chunk in chunks if not cache.seems_cached(chunk)]
        self._queue.extend(missing[: psutil.virtual_memory().available // (2 * _CHUNK)])
        for _ in range(min(_THREADS, len(self._queue))):
            thread = threading.Thread(target=self._drain, name="loadstone-readahead", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # The process may have no more threads.
                break
            self._threads.append(thread)

    def _drain(self) -> None:
        while True:
            try:
                cache, chunk = self._queue.popleft()
            except IndexError:
                return
            cache.fetch(chunk)

    def finish(self) -> None:
        for thread in self._threads:
            thread.join()

    def __enter__(self) -> ReadAhead:
        return self

    def __exit__(self, *_: object) -> None:
        self._queue.clear()
        self.finish()


def head_start(files: Iterable[File]) -> Iterator[Span]:
    """The spans to fetch while the model is built, before the order of the reads is known."""
    remaining = _HEAD_START
    for file in files:
        if remaining and file.path is not None and file.path.is_file():
            length = min(remaining, file.size)
            remaining -= length
            yield file, 0, length
