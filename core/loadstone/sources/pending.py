"""How a half-finished save is read.

A save writes every file under a hidden name, and commits by replacing ``config.json`` with one
that points at those. Only then does it move them into place, so a reader that finds such a config
takes each file from wherever it is at the moment. The plain config is moved last. An
adapter is committed in the same way by its ``adapter_config.json``.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from loadstone.base.errors import CheckpointError, join_names
from loadstone.checksums.manifest import (
    FORMAT_VERSION,
    MANIFEST,
    check_version,
    is_newer,
    recorded_name,
)
from loadstone.files.file import File, LocalFile
from loadstone.files.folder import Folder

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
GENERATION_CONFIG = "generation_config.json"
PENDING = "loadstone_pending"
#: Matches a hidden name. Its group is the prefix that the files of one save share.
STAGED = re.compile(r"(\.loadstone-[0-9a-f]{8}-)[\w.-]+")


@dataclass(frozen=True)
class PendingSave:
    """A committed save whose files may still have hidden names."""

    #: The hidden name of each file.
    staged: Mapping[str, str]
    #: Earlier files to delete, each with the hash that it must still have, or with "".
    stale: Mapping[str, str]

    @property
    def config(self) -> str:
        """The name of the config file whose replacement commits the save."""
        return CONFIG if CONFIG in self.staged else ADAPTER_CONFIG

    def record(self) -> dict[str, Any]:
        # With one entry lost or changed, an old file would pass for a new one.
        tables = json.dumps([self.staged, self.stale], sort_keys=True)
        return {
            "format_version": FORMAT_VERSION,
            "staged": self.staged,
            "stale": self.stale,
            "sha256": hashlib.sha256(tables.encode()).hexdigest(),
        }

    @classmethod
    def of(cls, config: Mapping[str, Any] | None, where: str, name: str) -> PendingSave | None:
        """The record in the config of this `name`, if it has one."""
        # When transformers saves a model that it loaded from a half-finished folder, it copies our
        # record and drops this field. The record then describes other files.
        if config is None or PENDING not in config:
            return None
        if name == CONFIG and "transformers_weights" not in config:
            return None
        record, origin = config[PENDING], f"The config of {where}"
        if is_newer(record):
            check_version(record, where)
        match record:
            case {"staged": dict(staged), "stale": dict(stale)} if (
                record == cls(staged, stale).record()
                and name in staged
                and name == cls(staged, stale).config
                and all(isinstance(at, str) and STAGED.fullmatch(at) for at in staged.values())
            ):
                return cls(
                    {recorded_name(name, origin): hidden for name, hidden in staged.items()},
                    {recorded_name(name, origin): digest for name, digest in stale.items()},
                )
        raise CheckpointError(f"{origin} has a damaged {PENDING}. Copy or save the model again.")


def as_committed(folder: Folder) -> Folder:
    """A folder as it will be once any save that has been committed in it is finished."""
    pending = PendingSave.of(folder.json(CONFIG), folder.name, CONFIG)
    if pending := pending or _pending_adapter_save(folder):
        folder = _CommittedFolder(folder, pending)
    elif _was_saved_since_listing(folder):
        raise CheckpointError(f"{folder.name} was saved to while it was being read. Load it again.")
    # The generation config is read late. Pinning it now makes that read notice a save in between.
    with suppress(CheckpointError):
        file = folder.file(GENERATION_CONFIG) if GENERATION_CONFIG in folder.names() else None
        if isinstance(file, LocalFile):
            file.pinned()
    return folder


def _pending_adapter_save(folder: Folder) -> PendingSave | None:
    config = None
    with suppress(CheckpointError):  # A damaged config matters only if the adapter is opened.
        config = folder.json(ADAPTER_CONFIG)
    return PendingSave.of(config, folder.name, ADAPTER_CONFIG)


def _was_saved_since_listing(folder: Folder) -> bool:
    """A listing from before a save could pair the new config with the old weights."""
    if CONFIG not in folder.names() or MANIFEST in folder.names():
        return False
    config = folder.file(CONFIG)
    return isinstance(config, LocalFile) and config.path.with_name(MANIFEST).is_file()


class _CommittedFolder(Folder):
    def __init__(self, folder: Folder, pending: PendingSave):
        self.name, self.selected, self._folder = folder.name, folder.selected, folder
        present = set(folder.names())
        if pending.staged[pending.config] not in present:
            raise CheckpointError(
                f"{self.name} holds a half-finished save, without its hidden files. If a save is "
                "under way, wait for it. If this is a copy, copy the .loadstone-* files too."
            )
        if replaced := sorted(set(self.selected or ()) & set(pending.stale)):
            raise CheckpointError(
                f"A later save to {self.name} has replaced {join_names(replaced)}. "
                "Give the folder as the source."
            )
        self._pending = pending
        self._staged = {n: hidden for n, hidden in pending.staged.items() if hidden in present}
        self._names = self._apply_changes("", folder.names())

    def _apply_changes(self, subfolder: str, present: Sequence[str]) -> list[str]:
        visible = (name for name in present if not STAGED.fullmatch(name))
        kept = {name for name in visible if subfolder + name not in self._pending.stale}
        below = (n.removeprefix(subfolder) for n in self._pending.staged if n.startswith(subfolder))
        return sorted(kept | {"".join(name.partition("/")[:2]) for name in below})

    @property
    def revision(self) -> str | None:
        return self._folder.revision

    def names(self) -> Sequence[str]:
        return self._names

    def names_in(self, subfolder: str) -> Sequence[str]:
        try:
            return self._apply_changes(subfolder, self._folder.names_in(subfolder))
        except CheckpointError:
            if staged := self._apply_changes(subfolder, ()):  # The save has yet to make it.
                return staged
            raise

    def file(self, name: str) -> File:
        return self._folder.file(self._staged.get(name, name))

    def fetch(self, names: Sequence[str]) -> None:
        self._folder.fetch([self._staged.get(name, name) for name in names])

    def explain_absence(self) -> str:
        return self._folder.explain_absence()
