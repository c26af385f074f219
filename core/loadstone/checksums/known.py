"""Which of a folder's checksums still describe its files, and checking a file against those."""

from __future__ import annotations

import functools
import hashlib
import json
from pathlib import PurePosixPath

from loadstone.base.errors import CheckpointError
from loadstone.checksums import stamp
from loadstone.checksums.hashes import KnownHash, check_hashes, listed_hashes, published_hash
from loadstone.checksums.manifest import MANIFEST, Saved, saved_files
from loadstone.files.file import File
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import MAX_JSON_BYTES

# People edit these, and nothing tells an edit from damage that leaves them readable.
_TEXT = ("", ".json", ".txt", ".md", ".jinja", ".py", ".yaml", ".yml")


class KnownChecksums:
    """Those of ``loadstone.json``, of the lists beside the files, and of the files' source."""

    def __init__(self, folder: Folder):
        self._folder = folder
        self._listed = functools.cache(lambda: listed_hashes(folder))

    @functools.cached_property
    def _saved(self) -> dict[str, Saved]:
        return saved_files(self._folder)

    def saved(self, name: str) -> Saved | None:
        """The manifest's record of a file, unless another file has since taken that name."""
        record = self._saved.get(name)
        return None if record is None or self._is_replaced(name, record) else record

    def _is_replaced(self, name: str, record: Saved) -> bool:
        file = self._folder.file(name)
        if not name.endswith(".safetensors"):
            # A shorter one may be cut off. Text that is still readable passes in any case.
            return record.size is not None and file.size > record.size
        if stamp.stamp_of(file) != record.stamp:
            return stamp.is_whole(file)
        if record.stamp is not None or file.size == record.size or not stamp.is_whole(file):
            return False
        if record.size is not None:
            return True
        is_ours = stamp.is_from_loadstone(file)
        return self._has_another_config() if is_ours is None else not is_ours

    def _has_another_config(self) -> bool:
        if "config.json" not in self._saved or "config.json" not in self._folder.names():
            return False
        file = self._folder.file("config.json")
        digest = hashlib.sha256(file.read(0, file.size)).hexdigest()
        return digest != self._saved["config.json"].sha256.digest

    def expect_crcs(self, name: str) -> None:
        """Have the reads of a file's tensors checked against the manifest's CRC-32s."""
        if (
            name not in self._saved
            or not self._saved[name].crcs
            or not (record := self.saved(name))
        ):
            return
        file = self._folder.file(name)
        fault = (
            f"{file.name} is damaged: it differs from its checksums in {MANIFEST}. Download or "
            f"copy it again. If you changed it on purpose, delete {MANIFEST}."
        )
        if file.size != record.size:
            raise CheckpointError(fault)
        for start, stop, crc in record.crcs:
            file.expect_crc32(start, stop - start, crc, fault)

    def hashes(self, name: str) -> list[KnownHash]:
        """The hashes of a whole file that its CRC-32s in the manifest do not stand in for."""
        published = published_hash(self._folder.file(name))
        if name not in self._saved:
            known = [published, self._listed().get(name)]
        elif (record := self.saved(name)) is None:
            known = [published]
        else:
            # A list may be older than the save that wrote the manifest.
            known = [] if record.crcs else [published, record.sha256]
        return [each for each in known if each]

    def check_file(self, name: str) -> None:
        """Raise `CheckpointError` for a damaged file. One that was edited or replaced passes."""
        file, record = self._folder.file(name), self.saved(name)
        try:
            check_hashes(file, [*self.hashes(name), *([record.sha256] if record else [])])
        except CheckpointError:
            if not (PurePosixPath(name).suffix in _TEXT and _is_readable(file)):
                raise


def _is_readable(file: File) -> bool:
    try:
        data = file.read(0, min(file.size, MAX_JSON_BYTES))
        if file.name.endswith(".json"):
            json.loads(data)
        return b"\0" * 4 not in data
    except (CheckpointError, RecursionError, ValueError):
        return False
