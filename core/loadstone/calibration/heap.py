"""Keeping freed memory from adding up.

glibc has a heap for each thread, and what a paused pass has freed serves no other. Giving it back
makes the next use pay for fresh pages, so that is done only when there is much of it.
"""

import ctypes
import platform

import psutil

from loadstone.planning.calibration import SPARE_BYTES


class Heap:
    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        self._process, self._limit = psutil.Process(), 0

    def trim(self) -> None:
        if self._libc is not None and self._process.memory_info().rss > self._limit:
            self._libc.malloc_trim(0)
            self._limit = self._process.memory_info().rss + SPARE_BYTES
