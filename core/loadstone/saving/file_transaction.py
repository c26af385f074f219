"""Replacing one file so that a kill at any moment leaves the old one or the new.

The new file is written in a hidden folder beside it, and then renamed. Its writer holds a lock in
that folder, which tells a live save from what a killed one has left.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from loadstone.saving import recovery
from loadstone.saving.transaction import copy_permissions, make_folder, save_error

_PREFIX = ".loadstone.partial."
_LOCK, _DATA = "lock", "data"


@contextmanager
def file_transaction(target: Path) -> Iterator[Path]:
    """Yields the path to write, which replaces `target` if the block succeeds."""
    path = target.absolute()  # Another thread may change the working directory meanwhile.
    try:
        make_folder(path.parent)
        _delete_leftovers(path.parent)
        with (
            tempfile.TemporaryDirectory("", _PREFIX, path.parent, True) as hidden,
            filelock.FileLock(Path(hidden, _LOCK), timeout=0),
        ):
            (staged := Path(hidden, _DATA)).touch()
            yield staged
            recovery.sync(staged)
            with suppress(FileNotFoundError):
                copy_permissions(path.stat(), staged)
            staged.replace(path)
    except OSError as error:
        raise save_error(target, error) from error
    with suppress(OSError):  # The file is in place, so an error would wrongly say that it is not.
        recovery.sync(path.parent)


def _delete_leftovers(folder: Path) -> None:
    """A writer takes its lock before it makes its file, so a file with a free lock is dead."""
    for staged in folder.glob(f"{_PREFIX}*/{_DATA}"):
        with suppress(OSError):  # filelock's Timeout is one.
            with filelock.FileLock(staged.with_name(_LOCK), timeout=0):
                pass
            shutil.rmtree(staged.parent)
