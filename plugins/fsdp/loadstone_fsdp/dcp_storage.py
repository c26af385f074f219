"""Storage for ``torch.distributed.checkpoint`` that saves atomically and loads no code."""

from __future__ import annotations

import dataclasses
import enum
import errno
import functools
import operator
import os
import pickle
import re
import secrets
import shutil
import stat
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

import filelock
import torch
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan

from loadstone import CheckpointError

METADATA_NAME = ".metadata"

# `loadstone.save` takes this lock too. If it were deleted, two writers could lock different files.
_LOCK = ".loadstone.lock"
_TEMP_FOLDER = ".saving"
_DATA_FILE = re.compile(r"[0-9a-f]{8}__\d+_\d+\.distcp")
_DCP_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


@contextmanager
def as_checkpoint_error(prefix: str) -> Iterator[None]:
    """Report a failed read or write by its cause alone.

    torch's ``CheckpointException`` is no ``Exception``, and its message has every rank's traceback.
    """
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        if not isinstance(cause, Exception):
            raise cause from None
        raise CheckpointError(f"{prefix}: {cause}") from cause
    except OSError as error:
        raise CheckpointError(f"{prefix}: {error}") from error


@contextmanager
def lock_folder(folder: Path, wait: bool = False) -> Iterator[None]:
    """Hold a folder's lock, which the system releases if this process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / _LOCK).acquire(timeout=-1 if wait else 0)
    except filelock.Timeout:
        raise CheckpointError(
            f"Another save to {folder} is under way. Wait for it, or choose another folder."
        ) from None
    with lock:
        yield


def fsync(path: Path) -> None:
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


def _data_files(metadata: Metadata) -> set[str]:
    return {info.relative_path for info in metadata.storage_data.values()}


def _file_mode(path: Path) -> int | None:
    return stat.S_IMODE(path.stat().st_mode) if path.is_file() else None


def _remove_orphans(folder: Path) -> None:
    """Delete the data files that the metadata does not name, such as those of a killed save."""
    shutil.rmtree(folder / _TEMP_FOLDER, ignore_errors=True)
    with suppress(CheckpointError, OSError):
        needed = _data_files(_read_metadata(folder))
        for path in list(folder.iterdir()):
            if _DATA_FILE.fullmatch(path.name) and path.name not in needed:
                path.unlink()


@contextmanager
def prepare_folder(folder: Path) -> Iterator[None]:
    """Lock the folder and make its temporary one. The main rank holds this while all write."""
    with lock_folder(folder):
        _remove_orphans(folder)
        # Whoever cannot read the earlier state must not read this one while it is written.
        mode = _file_mode(folder / METADATA_NAME) or 0o666
        searchable = (mode & 0o044) >> 2
        (folder / _TEMP_FOLDER).mkdir(0o700 | mode | searchable, exist_ok=True)
        try:
            yield
        finally:
            _remove_orphans(folder)


class StateWriter(FileSystemWriter):
    """Data files get names that no earlier state uses, and the metadata is replaced last."""

    def __init__(self, folder: Path):
        super().__init__(folder / _TEMP_FOLDER)
        self._folder = folder

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        token, renamed = secrets.token_hex(4), []
        for plan in super().prepare_global_plan(plans):
            data = dataclasses.replace(plan.storage_data, prefix=token + plan.storage_data.prefix)
            renamed.append(dataclasses.replace(plan, storage_data=data))
        return renamed

    def finish(self, metadata: Metadata, results: Any) -> None:
        super().finish(metadata, results)
        temp = self._folder / _TEMP_FOLDER
        # torch 2.11 adds the files' names only to a copy of `metadata`.
        files = _data_files(_read_metadata(temp))
        if not all((temp / name).is_file() for name in files):
            raise CheckpointError(
                f"The first rank cannot see what the others wrote to {self._folder}. "
                "Give a folder that all ranks share."
            )
        try:
            stale = _data_files(_read_metadata(self._folder)) - files
        except CheckpointError:
            stale = set()
        # Data files have new names, so they get the permissions that all earlier ones had.
        modes = [mode for name in stale if (mode := _file_mode(self._folder / name)) is not None]
        for name in files:
            self._move_into_place(name, functools.reduce(operator.and_, modes) if modes else None)
        fsync(self._folder)
        self._move_into_place(METADATA_NAME, _file_mode(self._folder / METADATA_NAME))
        fsync(self._folder)
        for name in stale:
            (self._folder / name).unlink(missing_ok=True)

    def _move_into_place(self, name: str, mode: int | None) -> None:
        path = self._folder / _TEMP_FOLDER / name
        if mode is not None:
            with suppress(PermissionError):  # Some file systems have no modes.
                path.chmod(mode)
        path.replace(self._folder / name)


class _MetadataUnpickler(pickle.Unpickler):
    """Builds only the dataclasses, enums, paths and dtypes of torch's ``Metadata``."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.serialization", "_get_layout"):
            return super().find_class(module, name)
        if module in ("torch", "pathlib", "pathlib._local", *_DCP_MODULES) and name.isidentifier():
            found = super().find_class(module, name)
            is_data = isinstance(found, type) and (
                dataclasses.is_dataclass(found) or issubclass(found, enum.Enum | PurePath)
            )
            if is_data or found is torch.Size or isinstance(found, torch.dtype):
                return found
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _read_metadata(folder: Path) -> Metadata:
    try:
        with (folder / METADATA_NAME).open("rb") as file:
            metadata: Metadata = _MetadataUnpickler(file).load()
        files = _data_files(metadata)
        if any(Path(name).name != name or not name.endswith(".distcp") for name in files):
            raise ValueError("it names a file that is not one of the folder's")
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(
            f"{folder} holds no finished state. Give a folder that save_state wrote."
        ) from None
    except Exception as error:
        raise CheckpointError(f"{folder / METADATA_NAME} cannot be read: {error}.") from error
    return metadata


class StateReader(FileSystemReader):
    """Checks at once that every data file is complete."""

    def __init__(self, folder: Path):
        super().__init__(folder)
        self.folder, self.metadata = folder, _read_metadata(folder)
        for info in self.metadata.storage_data.values():
            path = folder / info.relative_path
            if not path.is_file() or path.stat().st_size < info.offset + info.length:
                raise CheckpointError(f"{path} is absent or cut off. Copy or save the state again.")

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata
