"""Replacing the model in a folder so that a kill at any moment leaves the old one or the new.

`loadstone.files.manifest` describes the steps. No file is ever written over: each is replaced by
a rename, which leaves a model that is mapped from it unharmed.
"""

from __future__ import annotations

import errno
import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from loadstone.errors import CheckpointError, LoadstoneError, ResourceError, warn
from loadstone.files.file import LocalFile
from loadstone.files.jsonfile import read_json
from loadstone.files.manifest import FORMAT_VERSION, MANIFEST, PENDING, STAGED, Pending, hashes_in

_CONFIG = "config.json"
_LOCK = ".loadstone.lock"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json")


def as_json(data: Mapping[str, Any]) -> bytes:
    return (json.dumps(data, indent=2, sort_keys=True) + "\n").encode()


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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


def _json_in(path: Path) -> dict[str, Any] | None:
    """What an earlier save left. A damaged one must not stand in the way of a new one."""
    with suppress(CheckpointError):
        return read_json(LocalFile(path))
    return None


class Transaction:
    def __init__(self, folder: Path):
        self.folder = folder
        self._prefix = f".loadstone-{secrets.token_hex(4)}-"
        self._staged: dict[str, str] = {}

    def stage(self, name: str) -> Path:
        """Where to write the file that is to be called `name`."""
        plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
        self._staged[name] = f"{self._prefix}{len(self._staged)}-{plain}"
        return self.folder / self._staged[name]

    def _scratch(self, name: str, data: Mapping[str, Any]) -> Path:
        path = self.folder / f"{self._prefix}{name}"
        path.write_bytes(as_json(data))
        _sync(path)
        return path

    def commit(self, config: Mapping[str, Any], weight_map: Mapping[str, str]) -> None:
        self.stage(_CONFIG).write_bytes(as_json(config))
        hashes = {name: _sha256(self.folder / at) for name, at in self._staged.items()}
        self.stage(MANIFEST).write_bytes(
            as_json({"format_version": FORMAT_VERSION, "sha256": hashes})
        )
        for hidden in self._staged.values():
            _sync(self.folder / hidden)

        # transformers follows this index, so that it too finds the new weights from the commit on.
        hidden_map = {key: self._staged[name] for key, name in weight_map.items()}
        index = self._scratch(
            "all.safetensors.index.json", {"metadata": {}, "weight_map": hidden_map}
        )
        pending = Pending(self._staged, self._stale())
        pointer = {**config, "transformers_weights": index.name, PENDING: vars(pending)}
        _sync(self.folder)
        self._scratch(_CONFIG, pointer).replace(self.folder / _CONFIG)
        try:
            _finish(self.folder, pending)
        except OSError as error:
            warn(
                f"The model is saved in {self.folder} and loads, but some of its files still have "
                f"hidden names ({error}). The next save to this folder tidies them."
            )

    def _stale(self) -> list[str]:
        """Earlier weights, and what else an earlier save wrote and nobody has changed since."""
        stale = {path.name for path in self.folder.iterdir() if _WEIGHTS.fullmatch(path.name)}
        with suppress(CheckpointError):
            for name, known in hashes_in(_json_in(self.folder / MANIFEST), MANIFEST).items():
                path, settled = self.folder / name, name in stale or name in self._staged
                if not settled and path.is_file() and _sha256(path) == known.digest:
                    stale.add(name)
        return sorted(stale - set(self._staged))


def _finish(folder: Path, pending: Pending) -> None:
    """Give committed files their names. It can be cut short and run again."""
    _sync(folder)
    for name in pending.stale:
        (folder / name).unlink(missing_ok=True)
    for name, hidden in pending.staged.items():
        staged = folder / hidden
        if name == _CONFIG or not staged.exists():
            continue
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        link = staged.with_name(f"{hidden}.link")
        link.unlink(missing_ok=True)
        try:
            link.hardlink_to(staged)  # The hidden name stays valid for as long as it is in use.
        except OSError:
            link = staged
        link.replace(folder / name)
    _sync(folder)
    (folder / pending.staged[_CONFIG]).replace(folder / _CONFIG)
    _sync(folder)


def _pending_in(folder: Path) -> Pending | None:
    return Pending.of(_json_in(folder / _CONFIG), str(folder))


def _sweep(folder: Path) -> None:
    if _pending_in(folder) is None:
        for path in folder.iterdir():
            if STAGED.fullmatch(path.name):
                path.unlink()


@contextmanager
def transaction(folder: Path) -> Iterator[Transaction]:
    """The only writer of a folder. The system releases the lock of a writer that dies."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / _LOCK, timeout=0):
            if pending := _pending_in(folder):
                _finish(folder, pending)
            _sweep(folder)
            try:
                yield Transaction(folder)
            finally:
                with suppress(OSError):
                    _sweep(folder)
    except filelock.Timeout:
        raise LoadstoneError(
            f"Another save to {folder} is under way. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
        raise (ResourceError if full else LoadstoneError)(
            f"Cannot save to {folder}: {cause}. What it held is unchanged."
        ) from error
