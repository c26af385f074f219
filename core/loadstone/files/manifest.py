"""What Loadstone records in a folder that it saves, and how a half-finished save is read.

A save writes every file under a hidden name, and commits by replacing ``config.json`` with one
that points at those. Only then does it move them into place, so a reader that finds such a config
takes each file from wherever it is at the moment.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loadstone.errors import CheckpointError
from loadstone.files.file import File
from loadstone.files.folder import Folder
from loadstone.files.hashes import KnownHash
from loadstone.files.weightset import inside

FORMAT_VERSION = 1
MANIFEST = "loadstone.json"
PENDING = "loadstone_pending"
STAGED = re.compile(r"\.loadstone-[0-9a-f]{8}-[\w.-]+")


def check_version(record: Mapping[str, Any] | None, where: str) -> None:
    version = FORMAT_VERSION if record is None else record.get("format_version")
    if type(version) is not int or version < 1:
        raise CheckpointError(f"{where} gives {version!r} as its Loadstone format_version.")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{where} was saved in version {version} of Loadstone's format, and this release reads "
            f"up to version {FORMAT_VERSION}. Upgrade Loadstone."
        )


def saved_hashes(folder: Folder) -> dict[str, KnownHash]:
    return hashes_in(folder.json(MANIFEST), f"{MANIFEST} of {folder.name}")


def hashes_in(manifest: Mapping[str, Any] | None, where: str) -> dict[str, KnownHash]:
    hashes = {} if manifest is None else manifest.get("sha256")
    if not isinstance(hashes, dict) or not all(isinstance(h, str) for h in hashes.values()):
        raise CheckpointError(f"{where} is damaged: it has no table of hashes.")
    return {inside(name, where): KnownHash("sha256", h, MANIFEST) for name, h in hashes.items()}


@dataclass(frozen=True)
class Pending:
    """A committed save: the hidden name of each file, and the earlier save's files to delete."""

    staged: Mapping[str, str]
    stale: Sequence[str]

    @classmethod
    def of(cls, config: Mapping[str, Any] | None, where: str) -> Pending | None:
        match (config or {}).get(PENDING):
            case None:
                return None
            case {"staged": dict(staged), "stale": list(stale)} if "config.json" in staged and all(
                STAGED.fullmatch(str(hidden)) for hidden in staged.values()
            ):
                who = f"The config of {where}"
                return cls(
                    {inside(name, who): hidden for name, hidden in staged.items()},
                    [inside(name, who) for name in stale],
                )
        raise CheckpointError(f"The config of {where} has a damaged {PENDING}.")


def as_committed(folder: Folder) -> Folder:
    """A folder as it will be once any save that has been committed in it is finished."""
    pending = Pending.of(folder.json("config.json"), folder.name)
    return folder if pending is None else _Committed(folder, pending)


class _Committed(Folder):
    def __init__(self, folder: Folder, pending: Pending):
        self.name, self.selected, self._folder = folder.name, folder.selected, folder
        present = set(folder.names())
        self._staged = {name: at for name, at in pending.staged.items() if at in present}
        kept = {name for name in present if not STAGED.fullmatch(name)} - set(pending.stale)
        self._names = sorted(kept | {"".join(name.partition("/")[:2]) for name in pending.staged})

    def names(self) -> Sequence[str]:
        return self._names

    def file(self, name: str) -> File:
        return self._folder.file(self._staged.get(name, name))

    def fetch(self, names: Sequence[str]) -> None:
        self._folder.fetch([self._staged.get(name, name) for name in names])
