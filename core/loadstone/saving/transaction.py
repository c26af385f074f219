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
from loadstone.base.units import format_bytes
from loadstone.checksums.manifest import MANIFEST, manifest_of
from loadstone.files.disks import free_bytes
from loadstone.files.file import File
from loadstone.files.memory import is_private
from loadstone.saving import recovery
from loadstone.saving.existing_files import WEIGHTS, FileChanges, find_obstacle, try_read_json
from loadstone.sources.pending import ADAPTER_CONFIG, CONFIG, PENDING, STAGED, PendingSave

# The lock file is never deleted, or one writer could lock the deleted file and another a new one.
# Only recent releases of filelock check for that, by a link count that NFS does not bring to zero.
_LOCK = ".loadstone.lock"
_LARGE_BYTES = 64 << 20


def json_bytes(data: Mapping[str, Any]) -> bytes:
    return (json.dumps(data, indent=2, sort_keys=True) + "\n").encode()


def copy_permissions(old: os.stat_result, path: Path) -> None:
    with suppress(OSError):  # Some file systems have no modes, and chown needs rights.
        if sys.platform != "win32":
            os.chown(path, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
    with suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode) & 0o777)


def check_space(target: Path, needed: int) -> None:
    if needed > (free := free_bytes(target)):
        raise ResourceError(
            f"Saving needs {format_bytes(needed)} beside what {target} holds, and its disk has "
            f"{format_bytes(free)} free. What it held is unchanged."
        )


def save_error(target: Path, error: OSError) -> LoadstoneError:
    full = error.errno in recovery.DISK_FULL
    return (ResourceError if full else LoadstoneError)(
        f"Cannot save to {target}: {error.strerror or error}. What it held is unchanged. "
        + ("Make room, or choose another disk." if full else "Choose another folder.")
    )


class Transaction:
    """Files that are staged under hidden names, and then committed together."""

    def __init__(self, folder: Path):
        self.folder = folder
        self._prefix = f".loadstone-{secrets.token_hex(4)}-"
        self._staged: dict[str, str] = {}
        self._numbers = itertools.count()
        self._old_stats: dict[Path, os.stat_result] = {}
        self._may_have_committed = False

    def stage(self, name: str) -> Path:
        """Where to write the file that is to be called `name`."""
        if cause := find_obstacle(self.folder, name):
            raise LoadstoneError(
                f"Cannot save {name} in {self.folder}: {cause}. Move that, or choose another "
                "folder. What it held is unchanged."
            )
        safe_name = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[-100:]
        self._staged[name] = f"{self._prefix}{next(self._numbers)}-{safe_name}"
        return self._create(self._staged[name], name)

    def copy(self, name: str, file: File) -> None:
        """If the file cannot be read, nothing is staged."""
        path = self.stage(name)
        if is_private(file) and path not in self._old_stats:
            path.chmod(0o600)
        try:
            with path.open("wb") as copy:
                copy.writelines(file.chunks(0, file.size) if file.size else ())
        except CheckpointError:
            del self._staged[name]
            raise

    def _create(self, hidden: str, name: str) -> Path:
        """An empty file, as private from the start as the one that it is to replace."""
        path, candidates = self.folder / hidden, [self.folder / name]
        if WEIGHTS.fullmatch(name):
            candidates += sorted(p for p in self.folder.iterdir() if WEIGHTS.fullmatch(p.name))
        old = next((candidate.stat() for candidate in candidates if candidate.is_file()), None)
        path.touch(0o666 if old is None else stat.S_IMODE(old.st_mode) & 0o700 | 0o600, False)
        if old is not None:
            self._old_stats[path] = old
        return path

    def _sync_and_set_mode(self, path: Path) -> None:
        recovery.sync(path)
        if (old := self._old_stats.get(path)) is not None:
            copy_permissions(old, path)

    def _write_hidden_json(self, name: str, data: Mapping[str, Any]) -> Path:
        path = self._create(f"{self._prefix}{name}", name)
        path.write_bytes(json_bytes(data))
        self._sync_and_set_mode(path)
        return path

    def commit(
        self, config: Mapping[str, Any], weight_map: Mapping[str, str], changes: FileChanges
    ) -> None:
        self.stage(CONFIG).write_bytes(json_bytes(config))
        pending = self._add_manifest(changes)
        # transformers follows this index, so that it too finds the new weights from the commit on.
        hidden_map = {key: pending.staged[name] for key, name in weight_map.items()}
        contents = {"metadata": {}, "weight_map": hidden_map}
        index = self._write_hidden_json("all.safetensors.index.json", contents)
        self._prepare(pending, {**config, "transformers_weights": index.name})()

    def prepare_adapter(self, changes: FileChanges) -> Callable[[], None]:
        """Returns the function that commits, which needs no more disk space."""
        pending = self._add_manifest(changes)
        config = try_read_json(self.folder / pending.staged[ADAPTER_CONFIG]) or {}
        # peft finds the weights by name alone. It must not pair the old ones with another config.
        is_unchanged = config == try_read_json(self.folder / ADAPTER_CONFIG)
        return self._prepare(pending, config if is_unchanged else {})

    def scratch_folder(self) -> Path:
        """A private folder, which is deleted with the other hidden files."""
        (path := self.folder / f"{self._prefix}scratch").mkdir(0o700)
        return path

    def _add_manifest(self, changes: FileChanges) -> PendingSave:
        """Stage the manifest, and flush all the staged files to the disk."""
        paths = {n: self.folder / at for n, at in self._staged.items() if n not in changes.replaced}
        # Hashing takes a processor and flushing takes the disk, so large files do both at once.
        with ThreadPoolExecutor(1) as disk:
            large = (path for path in paths.values() if path.stat().st_size >= _LARGE_BYTES)
            flushes = [disk.submit(recovery.sync, path) for path in large]
            manifest = manifest_of(paths | {name: self.folder / name for name in changes.to_keep})
        for flush in flushes:
            flush.result()
        self.stage(MANIFEST).write_bytes(json_bytes({**manifest, **changes.manifest_fields}))
        for hidden in self._staged.values():
            self._sync_and_set_mode(self.folder / hidden)
        stale = {name: known for name, known in changes.stale.items() if name not in self._staged}
        return PendingSave(self._staged, stale)

    def _prepare(self, pending: PendingSave, config: Mapping[str, Any]) -> Callable[[], None]:
        pointer = self._write_hidden_json(pending.config, {**config, PENDING: pending.record()})
        recovery.sync(self.folder)
        return functools.partial(self._switch, pending, pointer)

    def _switch(self, pending: PendingSave, pointer: Path) -> None:
        self._may_have_committed = True
        pointer.replace(self.folder / pending.config)
        try:
            recovery.place_small_files(self.folder, pending)
            recovery.place_weights(self.folder, pending)
        except OSError as error:
            warn(
                f"The model is saved in {self.folder} and loads, but putting its files in place "
                f"failed ({error}), so some may have hidden names. Copy the folder only with "
                "those. The next save to it tidies them."
            )

    def delete_leftovers(self) -> None:
        """Delete the hidden files that the folder's model does not need."""
        hidden = {p: found[1] for p in self.folder.iterdir() if (found := STAGED.fullmatch(p.name))}
        try:
            pending = recovery.find_pending(self.folder)
        except CheckpointError:
            # Without a readable config, any hidden file may be the only copy of a model.
            unused = set() if self._may_have_committed else {self._prefix}
        else:
            needed = {hidden[self.folder / pending.staged[pending.config]]} if pending else set()
            unused = set(hidden.values()) - needed
        for path in sorted(hidden):
            if hidden[path] in unused:
                with suppress(OSError):
                    shutil.rmtree(path) if path.is_dir() else path.unlink()


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        kind = "a broken link" if not Path(error.filename).exists() else "a file"
        raise OptionError(f"Cannot save to {folder}: {error.filename} is {kind}.") from error
    except ValueError as error:
        raise OptionError(f"Cannot save to {str(folder)!r}: {error}.") from error


@contextmanager
def transaction(folder: Path) -> Iterator[Transaction]:
    """Lock a folder for one save. The system releases the lock of a writer that dies."""
    try:
        make_folder(folder)
        # Another thread may change the working directory meanwhile.
        save = Transaction(folder.absolute())
        with filelock.FileLock(save.folder / _LOCK, timeout=0):
            recovery.recover(save.folder)
            save.delete_leftovers()
            try:
                yield save
            finally:
                with suppress(OSError):
                    save.delete_leftovers()
    except filelock.Timeout:
        raise LoadstoneError(
            f"Another save to {folder} is under way. Wait for it, or choose another folder."
        ) from None
    except OSError as error:
        raise save_error(folder, error) from error
