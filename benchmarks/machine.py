"""Putting the machine in the same state for every run, and measuring one. Linux only."""

import compileall
import gc
import importlib.util
import mmap
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil

BLOCK = 2 << 20

# More than any contender takes, and short of pushing the model out of the page cache.
_MAX_BACKED = 12 << 30
_SPARE = 1 << 30


def cores() -> int:
    return len(os.sched_getaffinity(0))


def weight_files(folder: Path) -> list[str]:
    return sorted(map(str, [*folder.glob("*.safetensors"), *folder.glob("*.gguf")]))


def weight_bytes(folder: Path) -> int:
    return sum(Path(path).stat().st_size for path in weight_files(folder))


def compile_sources() -> None:
    """pip has done this for the peers, but does not for an editable install."""
    for entry in metadata.entry_points(group="loadstone"):
        spec = importlib.util.find_spec(entry.module.partition(".")[0])
        for folder in (spec and spec.submodule_search_locations) or ():
            compileall.compile_dir(folder, quiet=2)


def huge_pages(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def touched(size: int) -> mmap.mmap:
    memory = huge_pages(size)
    pages = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(lambda part: part.fill(1), np.array_split(pages, cores())))
    return memory


def _set_cache(folder: Path, cold: bool) -> None:
    buffer = bytearray(BLOCK)
    for path in weight_files(folder):
        with Path(path).open("rb", buffering=0) as file:
            # For a warm run too: the size of cached pages depends on who read them first.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not cold and file.readinto(buffer):
                pass


def settle(folder: Path, cold: bool = False, idle: float = 0) -> None:
    """Put the weights in the page cache or out of it, and make free memory the same for all.

    A virtual machine may hand free memory back to its host, and then pays many times more to touch
    it. How much is gone would depend on what the contender before had freed. So free memory is
    touched and freed again, or else left for `idle` seconds for the host to take.
    """
    gc.collect()  # Or the full collection that the imports have earned falls on whoever is timed.
    os.sync()  # What an earlier run wrote is not this one's to wait for.
    _set_cache(folder, cold)
    if idle:
        time.sleep(idle)
        return
    room = psutil.virtual_memory().available - weight_bytes(folder) - _SPARE
    touched(max(BLOCK, min(room, _MAX_BACKED)))


def _status_mib(field: str) -> float:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) / 1024


class Meter:
    """The time, and the peak growth of resident memory, since it was made."""

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self._resident, self._started = _status_mib("VmRSS"), time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def mib(self) -> float:
        return _status_mib("VmHWM") - self._resident
