"""Moving a committed save's files into place.

Each step can be interrupted and run again, so the next writer finishes what a killed one left.
"""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

from loadstone.base.errors import CheckpointError
from loadstone.checksums.manifest import MANIFEST, is_newer
from loadstone.files.file import LocalFile
from loadstone.files.jsonfile import read_json
from loadstone.saving.existing_files import WEIGHTS, find_obstacle, is_stale, try_read_json
from loadstone.sources.pending import ADAPTER_CONFIG, CONFIG, PENDING, PendingSave

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    handle = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(handle)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot.
            raise
    finally:
        os.close(handle)


def place_small_files(folder: Path, pending: PendingSave) -> None:
    """These go before the weights, since other readers find them by name alone."""
    sync(folder)
    for name, digest in pending.stale.items():
        if not WEIGHTS.fullmatch(name) and is_stale(folder, name, digest):
            (folder / name).unlink(missing_ok=True)
            with suppress(OSError):  # Only empty folders are removed.
                for parent in PurePosixPath(name).parents[:-1]:
                    (folder / parent).rmdir()
    for name, hidden in pending.staged.items():
        if name != pending.config and not WEIGHTS.fullmatch(name) and (folder / hidden).exists():
            if cause := find_obstacle(folder, name):
                raise OSError(cause)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / hidden).replace(folder / name)
    for subfolder in {(folder / name).parent for name in pending.staged} - {folder}:
        sync(subfolder)


def place_weights(folder: Path, pending: PendingSave) -> None:
    for name in filter(WEIGHTS.fullmatch, pending.stale):
        (folder / name).unlink(missing_ok=True)
    for name in filter(WEIGHTS.fullmatch, pending.staged):
        staged = folder / pending.staged[name]
        if not staged.exists() or ((folder / name).exists() and staged.samefile(folder / name)):
            continue
        link = staged.with_name(f"{staged.name}.link")
        link.unlink(missing_ok=True)
        try:
            os.link(staged, link)  # The hidden name stays valid for as long as it is in use.
        except OSError as error:
            if error.errno in DISK_FULL:
                raise
            link = staged
        link.replace(folder / name)
    sync(folder)
    (folder / pending.staged[pending.config]).replace(folder / pending.config)
    sync(folder)


def find_pending(folder: Path) -> PendingSave | None:
    """Raises `CheckpointError` if the folder has a config that is unreadable or damaged."""
    names = {path.name for path in folder.iterdir()}
    for name in sorted(names & {CONFIG, ADAPTER_CONFIG}, reverse=True):
        if pending := PendingSave.of(read_json(LocalFile(folder / name)), str(folder), name):
            if pending.staged[name] not in names:
                raise CheckpointError(f"{folder} has lost the files of a half-finished save.")
            return pending
    return None


def recover(folder: Path) -> None:
    """Finish a save that was cut short after its commit."""
    records = [
        (try_read_json(folder / name) or {}).get(PENDING) for name in (CONFIG, ADAPTER_CONFIG)
    ]
    if any(map(is_newer, [try_read_json(folder / MANIFEST), *records])):
        raise CheckpointError(
            f"{folder} was saved in a newer version of Loadstone's format, so this release cannot "
            "replace its model safely. Upgrade Loadstone, or choose another folder."
        )
    with suppress(CheckpointError):
        if pending := find_pending(folder):
            place_small_files(folder, pending)
            # Windows cannot replace a file that a live model is mapped from. The hidden weights
            # then serve until the new save has committed.
            with suppress(PermissionError):
                place_weights(folder, pending)
