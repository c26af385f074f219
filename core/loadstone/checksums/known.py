"""Which of a folder's checksums still describe its files, and checking a file against those."""

from __future__ import annotations

import functools
import hashlib
import json
from pathlib import PurePosixPath

from loadstone.base.errors import CheckpointError
from loadstone.checksums import stamp
from loadstone.checksums.hashes import KnownHash, check_hashes, listed_hashes, published_hash
from loadstone.checksums.manifest import MANIFEST, FileRecord, read_manifest
from loadstone.files.file import File
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import MAX_JSON_BYTES
from loadstone.files.memory import read_bytes

# People edit text files, and an edit cannot be told from damage that leaves them readable.
_TEXT_SUFFIXES = ("", ".json", ".txt", ".md", ".jinja", ".py", ".yaml", ".yml")


class KnownChecksums:
    """The checksums from ``loadstone.json``, from checksum lists, and from the files' source."""

    def __init__(self, folder: Folder):
        self._folder = folder
        self._listed = functools.cache(lambda: listed_hashes(folder))

    @functools.cached_property
    def _manifest(self) -> dict[str, FileRecord]:
        return read_manifest(self._folder)

    def _current_record(self, name: str) -> FileRecord | None:
        """The manifest's record of a file, unless another file has since taken that name."""
        record = self._manifest.get(name)
        return None if record is None or self._is_replaced(name, record) else record

    def _is_replaced(self, name: str, record: FileRecord) -> bool:
        file = self._folder.file(name)
        if not name.endswith(".safetensors"):
            # A shorter file may be cut off. Text that is still readable passes in any case.
            return record.size is not None and file.size > record.size
        if stamp.read_stamp(file) != record.stamp:
            return stamp.is_complete(file)
        if record.stamp is not None or file.size == record.size or not stamp.is_complete(file):
            return False
        if record.size is not None:
            return True
        # The manifest has only a SHA-256, and neither file has a stamp.
        is_ours = stamp.is_from_loadstone(file)
        return self._has_another_config() if is_ours is None else not is_ours

    def _has_another_config(self) -> bool:
        record = self._manifest.get("config.json")
        if record is None or "config.json" not in self._folder.names():
            return False
        data = read_bytes(self._folder.file("config.json"))
        return hashlib.sha256(data).hexdigest() != record.sha256.digest

    def expect_crcs(self, name: str) -> None:
        """Have the reads of a file's tensors checked against the manifest's CRC-32s."""
        record = self._manifest.get(name)
        if record is None or not record.crcs or self._is_replaced(name, record):
            return
        file = self._folder.file(name)
        message = (
            f"{file.name} is damaged: it differs from its checksums in {MANIFEST}. Download or "
            f"copy it again. If you changed it on purpose, delete {MANIFEST}."
        )
        if file.size != record.size:
            raise CheckpointError(message)
        for start, stop, crc in record.crcs:
            file.expect_crc32(start, stop - start, crc, message)

    def hashes(self, name: str) -> list[KnownHash]:
        """The hashes to check a whole file against. It needs none if the manifest has its CRCs."""
        published = published_hash(self._folder.file(name))
        if name not in self._manifest:
            known = [published, self._listed().get(name)]
        elif (record := self._current_record(name)) is None:
            known = [published]
        else:
            # A list may be older than the save that wrote the manifest.
            known = [] if record.crcs else [published, record.sha256]
        return [each for each in known if each]

    def check_file(self, name: str) -> None:
        """Raise `CheckpointError` for a damaged file. One that was edited or replaced passes."""
        file, record = self._folder.file(name), self._current_record(name)
        try:
            check_hashes(file, [*self.hashes(name), *([record.sha256] if record else [])])
        except CheckpointError:
            if not (PurePosixPath(name).suffix in _TEXT_SUFFIXES and _is_intact_text(file)):
                raise


def _is_intact_text(file: File) -> bool:
    try:
        data = file.read_prefix(MAX_JSON_BYTES)
        if file.name.endswith(".json"):
            json.loads(data)
        return b"\0" * 4 not in data
    except (CheckpointError, RecursionError, ValueError):
        return False
