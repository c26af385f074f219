"""Replacing the model in a folder so that a kill at any moment leaves the old one or the new.

`loadstone.sources.pending` describes the steps. No file is ever written over: each is replaced by
a rename, which leaves a model that is mapped from it unharmed.
"""

from __future__ import annotations

import functools
import itertools
import json
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from loadstone.base.errors import CheckpointError, LoadstoneError, OptionError, ResourceError, warn
from loadstone.checksums.manifest import MANIFEST, manifest_of
from loadstone.files.file import File
from loadstone.files.memory import is_private
from loadstone.saving.recovery import (
    DISK_FULL,
    pending_in,
    place_small_files,
    place_weights,
    recover,
    sync,
)
from loadstone.saving.target import WEIGHTS, Changes, json_in, obstacle
from loadstone.sources.pending import ADAPTER_CONFIG, CONFIG, PENDING, STAGED, PendingSave

# It stays: were it deleted, one writer could lock the deleted file and another a new one. Only
# recent releases of filelock check for that, by a link count that NFS does not bring to zero.
_LOCK = ".loadstone.lock"
_LARGE_BYTES = 64 << 20


def as_json(data: Mapping[str, Any]) -> bytes:
    return (json.dumps(data, indent=2, sort_keys=True) + "\n").encode()


class Transaction:
    def __init__(self, folder: Path):
        self.folder = folder
        self._prefix = f".loadstone-{secrets.token_hex(4)}-"
        self._staged: dict[str, str] = {}
        self._numbers = itertools.count()
        self._replaced: dict[Path, os.stat_result] = {}
        self._may_have_committed = False

    def stage(self, name: str) -> Path:
        """Where to write the file that is to be called `name`."""
        if cause := obstacle(self.folder, name):
            raise LoadstoneError(
                f"Cannot save {name} in {self.folder}: {cause}. Move that, or choose another "
                "folder. What it held is unchanged."
            )
        plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-100:]
        self._staged[name] = f"{self._prefix}{next(self._numbers)}-{plain}"
        return self._create(self._staged[name], name)

    def copy(self, name: str, file: File) -> None:
        """If the file cannot be read, nothing is staged."""
        path = self.stage(name)
        if is_private(file) and path not in self._replaced:
            path.chmod(0o600)
        try:
            with path.open("wb") as copy:
                copy.writelines(file.chunks(0, file.size) if file.size else ())
        except CheckpointError:
            del self._staged[name]
            raise

    def _create(self, hidden: str, name: str) -> Path:
        """An empty file, as private from the start as the one that it is to replace."""
        path, models = self.folder / hidden, [self.folder / name]
        if WEIGHTS.fullmatch(name):
            models += sorted(p for p in self.folder.iterdir() if WEIGHTS.fullmatch(p.name))
        old = next((model.stat() for model in models if model.is_file()), None)
        path.touch(0o666 if old is None else stat.S_IMODE(old.st_mode) & 0o700 | 0o600, False)
        if old is not None:
            self._replaced[path] = old
        return path

    def _finish(self, path: Path) -> None:
        sync(path)
        if (old := self._replaced.get(path)) is not None:
            with suppress(OSError):  # Some file systems have no modes, and few users may give.
                if sys.platform != "win32":
                    os.chown(path, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            with suppress(OSError):
                path.chmod(stat.S_IMODE(old.st_mode) & 0o777)

    def _scratch(self, name: str, data: Mapping[str, Any]) -> Path:
        path = self._create(f"{self._prefix}{name}", name)
        path.write_bytes(as_json(data))
        self._finish(path)
        return path

    def commit(
        self, config: Mapping[str, Any], weight_map: Mapping[str, str], changes: Changes
    ) -> None:
        """Commit a model."""
        self.stage(CONFIG).write_bytes(as_json(config))
        pending = self._seal(changes)
        # transformers follows this index, so that it too finds the new weights from the commit on.
        hidden_map = {key: pending.staged[name] for key, name in weight_map.items()}
        index = self._scratch(
            "all.safetensors.index.json", {"metadata": {}, "weight_map": hidden_map}
        )
        self._prepare(pending, {**config, "transformers_weights": index.name})()

    def prepare_adapter(self, changes: Changes) -> Callable[[], None]:
        """Returns what commits it, which needs no more room."""
        pending = self._seal(changes)
        config = json_in(self.folder / pending.staged[ADAPTER_CONFIG]) or {}
        # peft finds the weights by name alone. It must not pair the old ones with another config.
        return self._prepare(
            pending, config if config == json_in(self.folder / ADAPTER_CONFIG) else {}
        )

    def scratch_folder(self) -> Path:
        """A private one, which goes with the other hidden files."""
        (path := self.folder / f"{self._prefix}scratch").mkdir(0o700)
        return path

    def _seal(self, changes: Changes) -> PendingSave:
        """Add the manifest, and see that all is on the disk."""
        paths = {n: self.folder / at for n, at in self._staged.items() if n not in changes.replaced}
        # Hashing takes a processor and flushing takes the disk, so large files do both at once.
        with ThreadPoolExecutor(1) as disk:
            large = (path for path in paths.values() if path.stat().st_size >= _LARGE_BYTES)
            flushes = [disk.submit(sync, path) for path in large]
            manifest = manifest_of(paths | {name: self.folder / name for name in changes.kept})
        for flush in flushes:
            flush.result()
        self.stage(MANIFEST).write_bytes(as_json({**manifest, **changes.record}))
        for hidden in self._staged.values():
            self._finish(self.folder / hidden)
        stale = {name: known for name, known in changes.stale.items() if name not in self._staged}
        return PendingSave(self._staged, stale)

    def _prepare(self, pending: PendingSave, config: Mapping[str, Any]) -> Callable[[], None]:
        pointer = self._scratch(pending.config, {**config, PENDING: pending.record()})
        sync(self.folder)
        return functools.partial(self._switch, pending, pointer)

    def _switch(self, pending: PendingSave, pointer: Path) -> None:
        self._may_have_committed = True
        pointer.replace(self.folder / pending.config)
        try:
            place_small_files(self.folder, pending)
            place_weights(self.folder, pending)
        except OSError as error:
            warn(
                f"The model is saved in {self.folder} and loads, but putting its files in place "
                f"failed ({error}), so some may have hidden names. Copy the folder only with "
                "those. The next save to it tidies them."
            )

    def sweep(self) -> None:
        """Delete the hidden files that the folder's model does not need."""
        hidden = {p: found[1] for p in self.folder.iterdir() if (found := STAGED.fullmatch(p.name))}
        try:
            pending = pending_in(self.folder)
        except CheckpointError:
            # The config cannot say which those are, and any may be the only copy of a model.
            doomed = set() if self._may_have_committed else {self._prefix}
        else:
            needed = {hidden[self.folder / pending.staged[pending.config]]} if pending else set()
            doomed = set(hidden.values()) - needed
        for path in sorted(hidden):
            if hidden[path] in doomed:
                with suppress(OSError):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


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
            recover(save.folder)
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
        full = error.errno in DISK_FULL
        raise (ResourceError if full else LoadstoneError)(
            f"Cannot save to {folder}: {error.strerror or error}. What it held is unchanged. "
            + ("Make room, or choose another disk." if full else "Choose another folder.")
        ) from error
