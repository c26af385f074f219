"""Reading every byte of a checkpoint, to find NaNs and files that differ from a known hash."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from loadstone.base.errors import CheckpointError
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint
from loadstone.checksums.hashes import KnownHash, compute_digests, listed_hashes, published_hash
from loadstone.checksums.manifest import MANIFEST, read_manifest
from loadstone.execution.executor import Transfer, execute
from loadstone.execution.progress import progress_bar
from loadstone.execution.sinks import Sink
from loadstone.files.file import File
from loadstone.files.folder import Folder
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.tensor import node_of
from loadstone.sources.resolve import weight_files


@dataclass(frozen=True)
class FileCheck:
    """`matches` is None if no hash is known for the file."""

    name: str
    bytes: int
    sha256: str
    matches: bool | None


@dataclass(frozen=True)
class Verification:
    source: str
    tensors: int
    files: list[FileCheck]
    problems: list[str]
    notes: list[str]


@dataclass
class _NonFiniteCounter(Sink):
    nans: int = 0
    infinities: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def move(self, source: Node, region: Region) -> None:
        values = source.read(region)
        if values.is_floating_point() or values.is_complex():
            values = values.float() if values.dtype.itemsize < 4 else values
            if not values.sum().isfinite():
                with self.lock:
                    self.nans += int(values.isnan().sum())
                    self.infinities += int(values.isinf().sum())


def verify(checkpoint: Checkpoint, request: LoadRequest) -> Verification:
    files, listed, saved, gone = weight_files(checkpoint), {}, {}, []
    if (folder := checkpoint.folder) is not None:
        listed = listed_hashes(folder)
        saved = {name: record.sha256 for name, record in read_manifest(folder).items()}
        if folder.selected is None:  # In a whole saved folder, the side files are checked too.
            gone = [name for name in saved if not _exists(folder, name)]
            files |= {name: folder.file(name) for name in saved if name not in gone}
        folder.fetch(list(files))
    counters = {name: _NonFiniteCounter() for name in checkpoint}
    transfers = [Transfer(node_of(checkpoint[name]), sink) for name, sink in counters.items()]
    total = sum(file.size for file in files.values()) + sum(t.source.nbytes for t in transfers)
    problems = [f"{name} was saved in this folder, and is gone." for name in gone]
    checks = []
    with progress_bar("Verifying", total, request.progress) as advance:
        for file in files.values():
            file.crc_checker.strict = False
        execute(transfers, request.staging_bytes, advance)
        for name, file in files.items():
            known = published_hash(file), listed.get(name), saved.get(name)
            check, found = _check_file(name, file, [each for each in known if each], advance)
            checks.append(check)
            problems += found
    problems += [f"{name} holds {c.nans:,} NaN." for name, c in counters.items() if c.nans]
    # Masks hold infinities on purpose.
    notes = [f"{n} holds {c.infinities:,} infinite." for n, c in counters.items() if c.infinities]
    if gone or any(c.name in saved and c.sha256 != saved[c.name].digest for c in checks):
        notes.append(
            f"{MANIFEST} describes this folder as Loadstone saved it. If you have since edited it, "
            f"or saved over it with another tool such as transformers, delete {MANIFEST}: the "
            "model loads without it."
        )
    return Verification(checkpoint.name, len(checkpoint), checks, problems, notes)


def _exists(folder: Folder, name: str) -> bool:
    if "/" not in name:
        return name in folder.names()
    try:
        return folder.file(name).size >= 0
    except CheckpointError:
        return False


def _check_file(
    name: str, file: File, known: list[KnownHash], advance: Callable[[int], None]
) -> tuple[FileCheck, list[str]]:
    found = compute_digests(file, {"sha256", *(each.algorithm for each in known)}, advance)
    problems = [
        f"{name} has the {each.algorithm} {found[each.algorithm]}, but {each.origin} gives "
        f"{each.digest}. It has been changed or damaged."
        for each in known
        if found[each.algorithm] != each.digest
    ]
    ranges = file.crc_checker.ranges
    for crc_range in ranges:
        crc_range.check(file.crc32)
    if not problems:
        problems = list(dict.fromkeys(each.error_message for each in ranges if not each.matches))
    matches = not problems if known or ranges else None
    return FileCheck(name, file.size, found["sha256"], matches), problems
