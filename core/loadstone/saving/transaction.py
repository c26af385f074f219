"""Replacing the model in a folder so that a kill at any moment leaves the old one or the new.

`loadstone.files.pending` describes the steps. No file is ever written over: each is replaced by
a rename, which leaves a model that is mapped from it unharmed.
"""

from __future__ import annotations

import errno
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from loadstone.errors import CheckpointError, LoadstoneError, OptionError, ResourceError, warn
from loadstone.files.file import LocalFile
from loadstone.files.jsonfile import read_json
from loadstone.files.manifest import MANIFEST, is_newer, manifest_of
from loadstone.files.pending import CONFIG, PENDING, STAGED, Pending
from loadstone.saving.earlier import WEIGHTS, changes_for, is_stale, json_in, obstacle

# It stays: were it deleted, one writer could lock the deleted file and another a new one. Only
# recent releases of filelock check for that, by a link count that NFS does not bring to zero.
_LOCK = ".loadstone.lock"
_LARGE_BYTES = 64 << 20
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def as_json(data: Mapping[str, Any]) -> bytes:
    return (json.dumps(data, indent=2, sort_keys=True) + "\n").encode()


def _sync(path: Path) -> None:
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


class Transaction:
    def __init__(self, folder: Path):
        self.folder = folder
        self._prefix = f".loadstone-{secrets.token_hex(4)}-"
        self._staged: dict[str, str] = {}
        self._may_have_committed = False

    def stage(self, name: str) -> Path:
        """Where to write the file that is to be called `name`."""
        if cause := obstacle(self.folder, name):
            raise LoadstoneError(
                f"Cannot save {name} in {self.folder}: {cause}. Move that, or choose another "
                "folder. What it held is unchanged."
            )
        plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-100:]
        self._staged[name] = f"{self._prefix}{len(self._staged)}-{plain}"
        return self.folder / self._staged[name]

    def _scratch(self, name: str, data: Mapping[str, Any]) -> Path:
        path = self.folder / f"{self._prefix}{name}"
        path.write_bytes(as_json(data))
        _sync(path)
        return path

    def commit(self, config: Mapping[str, Any], weight_map: Mapping[str, str]) -> None:
        config = {key: value for key, value in config.items() if key != PENDING}
        self.stage(CONFIG).write_bytes(as_json(config))
        paths = {name: self.folder / at for name, at in self._staged.items()}
        # Hashing takes a processor and flushing takes the disk, so large files do both at once.
        with ThreadPoolExecutor(1) as disk:
            large = (path for path in paths.values() if path.stat().st_size >= _LARGE_BYTES)
            flushes = [disk.submit(_sync, path) for path in large]
            manifest = manifest_of(paths)
        for flush in flushes:
            flush.result()
        changes = changes_for(self.folder, hashes := manifest["sha256"])
        hashes = {n: h for n, h in hashes.items() if n not in changes.withheld} | changes.kept
        self.stage(MANIFEST).write_bytes(as_json(manifest | {"sha256": hashes}))
        staged = {n: at for n, at in self._staged.items() if n not in changes.withheld}
        for hidden in staged.values():
            _sync(self.folder / hidden)

        # transformers follows this index, so that it too finds the new weights from the commit on.
        hidden_map = {key: staged[name] for key, name in weight_map.items()}
        index = self._scratch(
            "all.safetensors.index.json", {"metadata": {}, "weight_map": hidden_map}
        )
        pending = Pending(staged, changes.stale)
        pointer = self._scratch(
            CONFIG, {**config, "transformers_weights": index.name, PENDING: pending.record()}
        )
        _sync(self.folder)
        self._may_have_committed = True
        pointer.replace(self.folder / CONFIG)
        try:
            _place_small_files(self.folder, pending)
            _place_weights(self.folder, pending)
        except OSError as error:
            warn(
                f"The model is saved in {self.folder} and loads, but putting its files in place "
                f"failed ({error}), so some may have hidden names. Copy the folder only with "
                "those. The next save to it tidies them."
            )
        if changes.warning:
            warn(changes.warning)

    def sweep(self) -> None:
        """Delete the hidden files that the folder's model does not need."""
        hidden = {p: found[1] for p in self.folder.iterdir() if (found := STAGED.fullmatch(p.name))}
        try:
            pending = _pending_in(self.folder)
        except CheckpointError:
            # The config cannot say which those are, and any may be the only copy of a model.
            doomed = set() if self._may_have_committed else {self._prefix}
        else:
            needed = {hidden[self.folder / pending.staged[CONFIG]]} if pending else set()
            doomed = set(hidden.values()) - needed
        for path in sorted(hidden):
            if hidden[path] in doomed:
                with suppress(OSError):
                    path.unlink()


# Both of these can be cut short and run again.


def _place_small_files(folder: Path, pending: Pending) -> None:
    """These go first, since other readers find them by name alone."""
    _sync(folder)
    for name, digest in pending.stale.items():
        if not WEIGHTS.fullmatch(name) and is_stale(folder, name, digest):
            (folder / name).unlink(missing_ok=True)
    for name, hidden in pending.staged.items():
        if name != CONFIG and not WEIGHTS.fullmatch(name) and (folder / hidden).exists():
            if cause := obstacle(folder, name):
                raise OSError(cause)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / hidden).replace(folder / name)
    for parent in {(folder / name).parent for name in pending.staged} - {folder}:
        _sync(parent)


def _place_weights(folder: Path, pending: Pending) -> None:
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
            if error.errno in _FULL:
                raise
            link = staged
        link.replace(folder / name)
    _sync(folder)
    (folder / pending.staged[CONFIG]).replace(folder / CONFIG)
    _sync(folder)


def _pending_in(folder: Path) -> Pending | None:
    """Raises `CheckpointError` if the config is there and cannot be read or believed."""
    names = {path.name for path in folder.iterdir()}
    config = read_json(LocalFile(folder / CONFIG)) if CONFIG in names else None
    pending = Pending.of(config, str(folder))
    if pending and pending.staged[CONFIG] not in names:
        raise CheckpointError(f"{folder} has lost the files of a half-finished save.")
    return pending


def _recover(folder: Path) -> None:
    """Finish a save that was cut short after its commit."""
    if is_newer(json_in(folder / MANIFEST)) or is_newer(
        (json_in(folder / CONFIG) or {}).get(PENDING)
    ):
        raise CheckpointError(
            f"{folder} was saved in a newer version of Loadstone's format, so this release cannot "
            "replace its model safely. Upgrade Loadstone, or choose another folder."
        )
    with suppress(CheckpointError):
        if pending := _pending_in(folder):
            _place_small_files(folder, pending)
            # Windows cannot replace a file that a live model is mapped from. The hidden weights
            # then serve until the new save has committed.
            with suppress(PermissionError):
                _place_weights(folder, pending)


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        kind = "a broken link" if not Path(error.filename).exists() else "a file"
        raise OptionError(f"Cannot save to {folder}: {error.filename} is {kind}.") from error
    except ValueError as error:
        raise OptionError(f"Cannot save to {str(folder)!r}: {error}.") from error


@contextmanager
def transaction(folder: Path) -> Iterator[Transaction]:
    """The only writer of a folder. The system releases the lock of a writer that dies."""
    try:
        _make(folder)
        # Another thread may change the working directory meanwhile.
        save = Transaction(folder.absolute())
        with filelock.FileLock(save.folder / _LOCK, timeout=0):
            _recover(save.folder)
            save.sweep()
            try:
                yield save
            finally:
                with suppress(OSError):
                    save.sweep()
    except filelock.Timeout:
        raise LoadstoneError(
            f"Another save to {folder} is under way. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        full = error.errno in _FULL
        raise (ResourceError if full else LoadstoneError)(
            f"Cannot save to {folder}: {error.strerror or error}. What it held is unchanged. "
            + ("Make room, or choose another disk." if full else "Choose another folder.")
        ) from error
