"""A file mapped into memory, with no descriptor left open."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import weakref
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Memory = NDArray[np.uint8]

# Without it, Linux refuses to map a file that is larger than memory. Python names it from 3.13.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_MAP_FAILED = ctypes.c_void_p(-1).value


@functools.cache
def _libc() -> ctypes.CDLL:
    # Python's own mmap keeps a descriptor, and its madvise holds the interpreter lock while the
    # disk works. torch's mapping cannot be larger than memory.
    libc = ctypes.CDLL(None, use_errno=True)
    address, size, number = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = address, size, number, number, number, ctypes.c_int64
    libc.mmap.restype = address
    libc.munmap.argtypes = address, size
    libc.madvise.argtypes = address, size, number
    libc.mincore.argtypes = address, size, address
    return libc


class _Pages:
    """The base of an array, which unmaps its memory when the last view of it has gone."""

    def __init__(self, address: int, length: int):
        data = address, False
        self.__array_interface__ = {
            "version": 3,
            "shape": (length,),
            "typestr": "|u1",
            "data": data,
        }
        weakref.finalize(self, _libc().munmap, address, length).atexit = False


def map_file(path: Path, start: int = 0, stop: int | None = None) -> Memory | None:
    """Private, copy-on-write memory, or None if the system refuses. `start` is on a page."""
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            length = (size if stop is None else min(stop, size)) - start
            if length <= 0:
                return None
            if sys.platform == "win32":
                memory = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_COPY, offset=start)
                return np.frombuffer(memory, np.uint8)
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_NORESERVE
            address = _libc().mmap(None, length, access, flags, file.fileno(), start)
    except (OSError, ValueError):
        return None
    return None if address == _MAP_FAILED else np.asarray(_Pages(address, length))


def advise(memory: Memory, advice: int) -> None:
    """``madvise`` the pages of some mapped memory. The system may ignore it."""
    skew = memory.ctypes.data % mmap.PAGESIZE
    _libc().madvise(memory.ctypes.data - skew, skew + len(memory), advice)


def is_resident(memory: Memory, offset: int) -> bool:
    state = ctypes.c_ubyte()
    page = (memory.ctypes.data + offset) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc().mincore(page, mmap.PAGESIZE, ctypes.byref(state))
    return bool(state.value & 1)
