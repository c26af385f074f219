"""The steps on a file system that replacing a state or a checkpoint relies on."""

from __future__ import annotations

import ctypes
import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from loadstone import CheckpointError

# The lock of `loadstone.save`. It stays, or two writers could lock different files of this name.
_LOCK = ".loadstone.lock"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def sole_writer(folder: Path, waits: bool = False) -> Iterator[None]:
    """Hold a folder's lock, which the system releases if this process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = filelock.FileLock(folder / _LOCK).acquire(timeout=-1 if waits else 0)
    except filelock.Timeout:
        raise CheckpointError(
            f"Another save to {folder} is under way. Wait for it, or choose another folder."
        ) from None
    with held:
        yield


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    if os.name == "nt" and (path.is_dir() or not os.access(path, os.W_OK)):
        return  # Windows flushes only what it can open for writing.
    handle = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(handle)


def exchanged(first: Path, second: Path) -> bool:
    """Swap two paths in one step, as Linux can on local file systems. False if nothing changed."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
    return rename is not None and rename(*paths, _RENAME_EXCHANGE) == 0
