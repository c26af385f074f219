"""A state folder: replaced in one step, and read without running code from it."""

from __future__ import annotations

import dataclasses
import enum
import pickle
import secrets
import shutil
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan

from loadstone import CheckpointError

INDEX = ".metadata"

_ASIDE = ".saving"
_RECORDS = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")


def _files_in(metadata: Metadata) -> set[str]:
    return {place.relative_path for place in metadata.storage_data.values()}


class Writer(FileSystemWriter):
    """Data files get names that no earlier state uses, and the index is replaced last."""

    def __init__(self, folder: Path):
        super().__init__(folder / _ASIDE)
        self._folder = folder

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        (self._folder / _ASIDE / INDEX).unlink(missing_ok=True)  # From a save that was killed.
        return super().prepare_local_plan(plan)

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        token, named = secrets.token_hex(4), []
        for plan in super().prepare_global_plan(plans):
            data = dataclasses.replace(plan.storage_data, prefix=token + plan.storage_data.prefix)
            named.append(dataclasses.replace(plan, storage_data=data))
        return named

    def finish(self, metadata: Metadata, results: Any) -> None:
        super().finish(metadata, results)
        aside, files = self._folder / _ASIDE, _files_in(metadata)
        if not all((aside / name).is_file() for name in files):
            raise CheckpointError(
                f"The first rank cannot see what the others wrote to {self._folder}. "
                "Give a folder that all ranks share."
            )
        try:
            stale = _files_in(read_index(self._folder)) - files
        except CheckpointError:
            stale = set()
        for name in (*files, INDEX):
            (aside / name).replace(self._folder / name)
        for name in stale:
            (self._folder / name).unlink(missing_ok=True)
        shutil.rmtree(aside, ignore_errors=True)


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
