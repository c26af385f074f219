"""The hashes that a checkpoint's files are known to have."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from loadstone.base.errors import CheckpointError
from loadstone.files.file import File
from loadstone.files.folder import Folder

CHECKSUM_LIST = re.compile(
    r"(SHA256SUMS|MD5SUMS)(\.txt)?|checklist\.chk|.*\.(sha256|md5)", re.IGNORECASE
)
_LINE = re.compile(r"([0-9a-fA-F]{64}|[0-9a-fA-F]{32})(?:\s+\*?(?:\./)?(.+))?")
SHA256 = re.compile(r"[0-9a-f]{64}")
_MAX_LIST_BYTES = 1 << 24


@dataclass(frozen=True)
class KnownHash:
    algorithm: str
    digest: str
    origin: str
    #: What to do about a file that differs.
    remedy: str = "Download or copy it again."


def remedy_for(record: str) -> str:
    return f"{KnownHash.remedy} If you changed it on purpose, delete {record}."


def listed_hashes(folder: Folder) -> dict[str, KnownHash]:
    """The hashes in the lists that ``sha256sum`` and ``md5sum`` write, by file name."""
    hashes = {}
    for name in filter(CHECKSUM_LIST.fullmatch, folder.names()):
        file = folder.file(name)
        try:
            text = file.read_prefix(_MAX_LIST_BYTES).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise CheckpointError(
                f"The checksum list {file.name} is not UTF-8. Save it as UTF-8, or delete it."
            ) from error
        for line in text.splitlines():
            if match := _LINE.fullmatch(line.strip()):
                algorithm = "sha256" if len(match[1]) == 64 else "md5"
                subject = match[2] or name.rpartition(".")[0]
                hashes[subject] = KnownHash(algorithm, match[1].lower(), name, remedy_for(name))
    return hashes


def published_hash(file: File) -> KnownHash | None:
    """The hash that a file's source gives, or that the Hub cache names it after."""
    if file.path is not None and file.path.is_symlink():
        blob = file.path.readlink()
        if blob.parent.name == "blobs" and SHA256.fullmatch(blob.name):
            remedy = f"Delete {file.path.resolve()}, and it is downloaded again."
            return KnownHash("sha256", blob.name, "the Hub cache", remedy)
    return KnownHash("sha256", file.sha256, "its source") if file.sha256 else None


def compute_digests(
    file: File, algorithms: Iterable[str], advance: Callable[[int], None] = lambda count: None
) -> dict[str, str]:
    hashers = {name: hashlib.new(name, usedforsecurity=False) for name in algorithms}
    for chunk in file.chunks(0, file.size):
        for hasher in hashers.values():
            hasher.update(chunk)
        advance(len(chunk))
    return {name: hasher.hexdigest() for name, hasher in hashers.items()}


def check_hashes(file: File, known: Sequence[KnownHash]) -> None:
    found = compute_digests(file, {each.algorithm for each in known}) if known else {}
    for each in known:
        if found[each.algorithm] != each.digest:
            raise CheckpointError(
                f"{file.name} is damaged: it differs from the {each.algorithm} checksum that "
                f"{each.origin} gives. {each.remedy}"
            )
