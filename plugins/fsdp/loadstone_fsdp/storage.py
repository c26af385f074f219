"""A state folder: replaced in one step, and read without running code from it."""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
import pickle
import re
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan

from loadstone import CheckpointError
from loadstone_fsdp.disk import flush, sole_writer

INDEX = ".metadata"

_ASIDE = ".saving"
_DATA = re.compile(r"[0-9a-f]{8}__\d+_\d+\.distcp")
_RECORDS = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


def _files_in(metadata: Metadata) -> set[str]:
    return {place.relative_path for place in metadata.storage_data.values()}


def _mode_of(path: Path) -> int | None:
    return stat.S_IMODE(path.stat().st_mode) if path.is_file() else None


def _sweep(folder: Path) -> None:
    """Delete the data that the index does not name, which killed saves leave behind too."""
    shutil.rmtree(folder / _ASIDE, ignore_errors=True)
    with suppress(CheckpointError, OSError):
        needed = _files_in(read_index(folder))
        for path in list(folder.iterdir()):
            if _DATA.fullmatch(path.name) and path.name not in needed:
                path.unlink()


@contextmanager
def rewriting(folder: Path) -> Iterator[None]:
    """For the first rank, while a `Writer` is at work on any."""
    with sole_writer(folder):
        _sweep(folder)
        # Whoever cannot read the earlier state must not read this one while it is written.
        mode = _mode_of(folder / INDEX) or 0o666
        (folder / _ASIDE).mkdir(0o700 | mode | (mode & 0o044) >> 2, exist_ok=True)
        try:
            yield
        finally:
            _sweep(folder)


class Writer(FileSystemWriter):
    """Data files get names that no earlier state uses, and the index is replaced last."""

    def __init__(self, folder: Path):
        super().__init__(folder / _ASIDE)
        self._folder = folder

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        token, named = secrets.token_hex(4), []
        for plan in super().prepare_global_plan(plans):
            data = dataclasses.replace(plan.storage_data, prefix=token + plan.storage_data.prefix)
            named.append(dataclasses.replace(plan, storage_data=data))
        return named

    def finish(self, metadata: Metadata, results: Any) -> None:
        super().finish(metadata, results)
        aside = self._folder / _ASIDE
        files = _files_in(read_index(aside))  # torch 2.11 adds them only to a copy of `metadata`.
        if not all((aside / name).is_file() for name in files):
            raise CheckpointError(
                f"The first rank cannot see what the others wrote to {self._folder}. "
                "Give a folder that all ranks share."
            )
        try:
            stale = _files_in(read_index(self._folder)) - files
        except CheckpointError:
            stale = set()
        # Data files have new names, so they get what all of the earlier ones allowed.
        modes = [mode for name in stale if (mode := _mode_of(self._folder / name)) is not None]
        for name in files:
            self._place(name, functools.reduce(operator.and_, modes) if modes else None)
        flush(self._folder)
        self._place(INDEX, _mode_of(self._folder / INDEX))
        flush(self._folder)
        for name in stale:
            (self._folder / name).unlink(missing_ok=True)

    def _place(self, name: str, mode: int | None) -> None:
        path = self._folder / _ASIDE / name
        if mode is not None:
            with suppress(PermissionError):  # Some file systems have no modes.
                path.chmod(mode)
        path.replace(self._folder / name)


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.serialization", "_get_layout"):
            return super().find_class(module, name)
        if module in ("torch", "pathlib", "pathlib._local", *_RECORDS) and name.isidentifier():
            found = super().find_class(module, name)
            is_record = isinstance(found, type) and (
                dataclasses.is_dataclass(found) or issubclass(found, enum.Enum | PurePath)
            )
            if is_record or found is torch.Size or isinstance(found, torch.dtype):
                return found
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def read_index(folder: Path) -> Metadata:
    try:
        with (folder / INDEX).open("rb") as file:
            metadata: Metadata = _RecordsOnly(file).load()
        files = _files_in(metadata)
        if any(Path(name).name != name or not name.endswith(".distcp") for name in files):
            raise ValueError("it names a file that is not one of the folder's")
    except (FileNotFoundError, NotADirectoryError):
        raise CheckpointError(
            f"{folder} holds no finished state. Give a folder that save_state wrote."
        ) from None
    except Exception as error:
        raise CheckpointError(f"{folder / INDEX} cannot be read: {error}.") from error
    return metadata


class Reader(FileSystemReader):
    def __init__(self, folder: Path):
        super().__init__(folder)
        self.metadata = read_index(folder)
        for place in self.metadata.storage_data.values():
            path = folder / place.relative_path
            if not path.is_file() or path.stat().st_size < place.offset + place.length:
                raise CheckpointError(f"{path} is absent or cut off. Copy or save the state again.")

    def read_metadata(self, *args: Any, **options: Any) -> Metadata:
        return self.metadata
