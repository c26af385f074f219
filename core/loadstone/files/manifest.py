"""``loadstone.json``: the format version and the checksums of a folder that Loadstone saved."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loadstone.errors import CheckpointError
from loadstone.files.folder import Folder
from loadstone.files.hashes import SHA256, KnownHash
from loadstone.files.weightset import inside

FORMAT_VERSION = 1
MANIFEST = "loadstone.json"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def manifest_of(paths: Mapping[str, Path]) -> dict[str, Any]:
    """The manifest of the files at these paths, under the names that they are to have."""
    hashes = {name: sha256(path) for name, path in paths.items()}
    return {"format_version": FORMAT_VERSION, "sha256": hashes}


def is_newer(record: object) -> bool:
    version = record.get("format_version") if isinstance(record, Mapping) else None
    return type(version) is int and version > FORMAT_VERSION


def check_version(record: Mapping[str, Any] | None, where: str) -> None:
    version = FORMAT_VERSION if record is None else record.get("format_version")
    if type(version) is not int or version < 1:
        raise CheckpointError(
            f"{where} gives {version!r} as its Loadstone format_version, so that record is "
            "damaged. Copy or save the model again."
        )
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{where} was saved in version {version} of Loadstone's format, and this release reads "
            f"up to version {FORMAT_VERSION}. Upgrade Loadstone."
        )


def saved_hashes(folder: Folder) -> dict[str, KnownHash]:
    return hashes_in(folder.json(MANIFEST), f"{MANIFEST} of {folder.name}")


def hashes_in(manifest: Mapping[str, Any] | None, where: str) -> dict[str, KnownHash]:
    hashes = {} if manifest is None else manifest.get("sha256")
    if not isinstance(hashes, dict) or not all(
        isinstance(digest, str) and SHA256.fullmatch(digest) for digest in hashes.values()
    ):
        raise CheckpointError(
            f"{where} is damaged: it has no table of hashes. The model loads without that file."
        )
    return {
        recorded_name(name, where): KnownHash("sha256", h, MANIFEST) for name, h in hashes.items()
    }


def recorded_name(name: str, who: str) -> str:
    if not name.isprintable():
        raise CheckpointError(f"{who} names {name!r}, which is not a file inside its folder.")
    return inside(name, who)
