"""The hashes that a checkpoint's files are known to have."""

from __future__ import annotations

import re
from dataclasses import dataclass

from loadstone.files.file import File
from loadstone.files.folder import Folder

_LISTS = re.compile(r"(SHA256SUMS|MD5SUMS)(\.txt)?|checklist\.chk|.*\.(sha256|md5)", re.IGNORECASE)
_LINE = re.compile(r"([0-9a-fA-F]{64}|[0-9a-fA-F]{32})(?:\s+\*?(?:\./)?(.+))?")
SHA256 = re.compile(r"[0-9a-f]{64}")
_MAX_LIST_BYTES = 1 << 24


@dataclass(frozen=True)
class KnownHash:
    algorithm: str
    digest: str
    origin: str


def listed_hashes(folder: Folder) -> dict[str, KnownHash]:
    """The hashes in the lists that ``sha256sum`` and ``md5sum`` write, by file name."""
    hashes = {}
    for name in filter(_LISTS.fullmatch, folder.names()):
        file = folder.file(name)
        data = file.read(0, min(file.size, _MAX_LIST_BYTES))
        encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
        for line in data.decode(encoding, "replace").splitlines():
            if match := _LINE.fullmatch(line.strip()):
                algorithm = "sha256" if len(match[1]) == 64 else "md5"
                subject = match[2] or name.rpartition(".")[0]
                hashes[subject] = KnownHash(algorithm, match[1].lower(), name)
    return hashes


def published_hash(file: File) -> KnownHash | None:
    """The hash that a file's source gives, or that the Hub cache names it after."""
    if file.sha256:
        return KnownHash("sha256", file.sha256, "its source")
    if file.path is not None and file.path.is_symlink():
        blob = file.path.readlink()
        if blob.parent.name == "blobs" and SHA256.fullmatch(blob.name):
            return KnownHash("sha256", blob.name, "the Hub cache")
    return None
