"""``loadstone.json``: the format version and the checksums of a folder that Loadstone saved."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zlib_ng.zlib_ng import crc32

from loadstone.base.errors import CheckpointError
from loadstone.checksums.hashes import SHA256, KnownHash, remedy_for
from loadstone.checksums.stamp import fill_stamp
from loadstone.files.crc import PartialCrc
from loadstone.files.file import LocalFile
from loadstone.files.folder import Folder
from loadstone.files.names import relative_name

#: A folder states the oldest version that can hold it, so that older releases read what they can.
FORMAT_VERSION = 1
#: This version adds the encodings other than `SymmetricInt`.
NEWEST_VERSION = 2
MANIFEST = "loadstone.json"

_BLOCK_BYTES = 8 << 20
_THREADS = 8
_CRC = re.compile(r"[0-9a-f]{8}")


@dataclass(frozen=True)
class FileRecord:
    """What a manifest says of one file. It may give nothing but the SHA-256."""

    sha256: KnownHash
    size: int | None = None
    stamp: str | None = None
    crcs: Sequence[PartialCrc] = ()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def manifest_of(paths: Mapping[str, Path]) -> dict[str, Any]:
    """The manifest of the files at these paths, under the names that they are to have.

    It first fills in their blank stamps. ``sha256`` maps each name to a hash, and ``contents`` maps
    each hash to the file's size, stamp and CRC-32s.
    """
    pool = ThreadPoolExecutor(_THREADS)
    try:
        records = [_make_record(name, path, pool) for name, path in paths.items()]
        hashes = dict(zip(paths, pool.map(sha256, paths.values()), strict=True))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    contents = dict(zip(hashes.values(), records, strict=True))
    return {"format_version": FORMAT_VERSION, "sha256": hashes, "contents": contents}


def _blocks(size: int, block_bytes: int) -> list[tuple[int, int]]:
    return [(start, min(start + block_bytes, size)) for start in range(0, size, block_bytes)]


def _make_record(name: str, path: Path, pool: ThreadPoolExecutor) -> dict[str, Any]:
    file = LocalFile(path)
    if not name.endswith(".safetensors") or not file.size:
        return {"size": file.size}
    blocks = _blocks(file.size, _BLOCK_BYTES)
    crcs = list(pool.map(lambda block: file.crc32(*block), blocks))
    if stamp := fill_stamp(path, crc32(repr(crcs).encode())):
        crcs[0] = LocalFile(path).crc32(*blocks[0])
    text = " ".join(f"{crc:08x}" for crc in crcs)
    return {"size": file.size, "stamp": stamp, "block_bytes": _BLOCK_BYTES, "crc32": text}


def is_newer(record: object) -> bool:
    version = record.get("format_version") if isinstance(record, Mapping) else None
    return type(version) is int and version > NEWEST_VERSION


def check_version(record: Mapping[str, Any] | None, where: str) -> None:
    version = FORMAT_VERSION if record is None else record.get("format_version")
    if type(version) is not int or version < 1:
        raise CheckpointError(
            f"{where} gives {version!r} as its Loadstone format_version, so that record is "
            "damaged. Copy or save the model again."
        )
    if version > NEWEST_VERSION:
        raise CheckpointError(
            f"{where} was saved in version {version} of Loadstone's format, and this release reads "
            f"up to version {NEWEST_VERSION}. Upgrade Loadstone."
        )


def read_manifest(folder: Folder) -> dict[str, FileRecord]:
    manifest, where = folder.json(MANIFEST), f"{MANIFEST} of {folder.name}"
    contents = (manifest or {}).get("contents", {})
    return {
        name: _parse_record(
            known, contents.get(known.digest) if isinstance(contents, dict) else {}, where
        )
        for name, known in hashes_in(manifest, where).items()
    }


def _parse_record(known: KnownHash, record: object, where: str) -> FileRecord:
    match record:
        case None:
            return FileRecord(known)
        case {"size": int(size), **rest} if "crc32" not in rest:
            return FileRecord(known, size)
        case {
            "size": int(size),
            "stamp": str() | None as stamp,
            "block_bytes": int(block_bytes),
            "crc32": str(text),
        } if block_bytes > 0 and len(crcs := _CRC.findall(text)) == -(-size // block_bytes):
            pairs = zip(_blocks(size, block_bytes), crcs, strict=True)
            return FileRecord(known, size, stamp, [(*block, int(crc, 16)) for block, crc in pairs])
    raise CheckpointError(
        f"{where} is damaged: a file's checksums are malformed. The model loads without that file."
    )


def hashes_in(manifest: Mapping[str, Any] | None, where: str) -> dict[str, KnownHash]:
    hashes = {} if manifest is None else manifest.get("sha256")
    if not isinstance(hashes, dict) or not all(
        isinstance(digest, str) and SHA256.fullmatch(digest) for digest in hashes.values()
    ):
        raise CheckpointError(
            f"{where} is damaged: it has no table of hashes. The model loads without that file."
        )
    return {
        recorded_name(name, where): KnownHash("sha256", digest, MANIFEST, remedy_for(MANIFEST))
        for name, digest in hashes.items()
    }


def recorded_name(name: str, origin: str) -> str:
    """`relative_name` for a name that a save records, which must also be printable."""
    if not name.isprintable():
        raise CheckpointError(f"{origin} names {name!r}, which is not a file inside its folder.")
    return relative_name(name, origin)
