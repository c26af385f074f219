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

from loadstone.base.errors import CheckpointError
from loadstone.files.file import File

Memory = NDArray[np.uint8]

# Without this flag, Linux refuses to map a file that is larger than memory. Python 3.13 names it.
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
        self.__array_interface__ = {
            "version": 3,
            "shape": (length,),
            "typestr": "|u1",
            "data": (address, False),
        }
        weakref.finalize(self, _libc().munmap, address, length).atexit = False


def map_file(path: Path, start: int = 0, stop: int | None = None) -> Memory | None:
    """Map copy-on-write from a page-aligned `start`. Returns None if the system refuses."""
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


def map_checked(file: File, start: int = 0, stop: int | None = None) -> Memory | None:
    """`map_file` for memory that tensors will view, so the file must be the one that was opened."""
    assert file.path is not None
    if (memory := map_file(file.path, start, stop)) is None:
        return None
    file.check_unchanged()
    if start + len(memory) != (file.size if stop is None else stop):
        raise CheckpointError(f"{file.name} changed while it was being read.")
    return memory


def advise(memory: Memory, advice: int) -> None:
    """``madvise`` the pages of some mapped memory. The system may ignore it."""
    page_offset = memory.ctypes.data % mmap.PAGESIZE
    _libc().madvise(memory.ctypes.data - page_offset, page_offset + len(memory), advice)


def is_resident(memory: Memory, offset: int) -> bool:
    state = ctypes.c_ubyte()
    page = (memory.ctypes.data + offset) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc().mincore(page, mmap.PAGESIZE, ctypes.byref(state))
    return bool(state.value & 1)
