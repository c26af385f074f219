"""Which of a folder's files belong to the model that a save replaces, and which are the user's."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from loadstone.errors import CheckpointError, listing
from loadstone.files.companions import COMPANION, TEMPLATES
from loadstone.files.file import LocalFile
from loadstone.files.jsonfile import read_json
from loadstone.files.manifest import MANIFEST, hashes_in, sha256
from loadstone.files.pending import CONFIG, GENERATION_CONFIG

WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json")


def json_in(path: Path) -> dict[str, Any] | None:
    """What an earlier save left. A damaged one must not stand in the way of a new one."""
    with suppress(CheckpointError):
        return read_json(LocalFile(path))
    return None


def obstacle(folder: Path, name: str) -> str | None:
    """Why no file can be put at `name` without leaving the folder or destroying something."""
    # Unlike pathlib's, these tests accept any name, such as one that is too long.
    for parent in PurePosixPath(name).parents[:-1]:
        if os.path.islink(folder / parent):  # noqa: PTH114
            return f"{parent} is a link to another place"
        if os.path.isfile(folder / parent):  # noqa: PTH113
            return f"{parent} is a file"
    return f"{name} is a folder" if os.path.isdir(folder / name) else None  # noqa: PTH112


def is_stale(folder: Path, name: str, digest: object) -> bool:
    """Whether a file is a part of the earlier model, or still as the earlier save wrote it."""
    if obstacle(folder, name) or name in (CONFIG, MANIFEST):
        return False
    if WEIGHTS.fullmatch(name) or name == GENERATION_CONFIG:
        return True
    return os.path.isfile(folder / name) and sha256(folder / name) == digest  # noqa: PTH113


@dataclass(frozen=True)
class Changes:
    """What a save does to a folder, beyond writing its files."""

    #: New files that give way to the user's.
    withheld: set[str]
    #: The hashes of an earlier save's files that stay.
    kept: dict[str, str]
    #: As in `Pending`.
    stale: dict[str, str]
    warning: str | None


def changes_for(folder: Path, new: Mapping[str, str]) -> Changes:
    """`new` has the hash of each file that the save brings."""
    names = {path.name for path in folder.iterdir()}
    recorded = dict.fromkeys([*filter(WEIGHTS.fullmatch, names), *names & {GENERATION_CONFIG}], "")
    with suppress(CheckpointError):
        hashes = hashes_in(json_in(folder / MANIFEST), MANIFEST)
        recorded |= {name: known.digest for name, known in hashes.items()}
    earlier = {name: digest for name, digest in recorded.items() if is_stale(folder, name, digest)}

    templates = {f"{TEMPLATES}{path.name}" for path in (folder / TEMPLATES).glob("*.jinja")}
    brought = {name for name in new if COMPANION.fullmatch(name) or name.startswith(TEMPLATES)}
    found = {n for n in {*filter(COMPANION.fullmatch, names), *templates} if (folder / n).is_file()}
    others, warning = found - earlier.keys(), None
    if CONFIG in names and MANIFEST not in names:
        # Another tool's model: a tokenizer beside it is that model's, and is replaced with it.
        edited = []
        if brought and (left := sorted(others - brought)):
            warning = (
                f"{folder} still has {listing(left)} from the model that it held before, which may "
                "override the new tokenizer. Delete what you do not need."
            )
    elif edited := sorted(n for n in others & brought if sha256(folder / n) != new[n]):
        warning = (
            f"{folder} keeps the tokenizer that it had, because you added or changed "
            f"{listing(edited)}. For the tokenizer of the model's source, delete that and save "
            "again."
        )
    # Files of two tokenizers do not work together, and the only copy of one must not be lost.
    withheld = brought if edited else set()
    kept = {n: earlier[n] for n in found & earlier.keys()} if brought == withheld else {}
    stale = {n: digest for n, digest in earlier.items() if n not in new and n not in kept}
    return Changes(withheld, kept, stale, warning)
