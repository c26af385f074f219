"""Finishing the checksum checks that reading has begun.

A load checks the CRC-32s of what it reads. A file with none is hashed if the load read most of it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from loadstone.base.errors import CheckpointError
from loadstone.checksums.hashes import KnownHash, check_hashes
from loadstone.checksums.known import KnownChecksums
from loadstone.distributed.rank_group import RankGroup
from loadstone.execution.executor import Workers
from loadstone.files.crc import CrcRange, Piece
from loadstone.files.disks import is_in_hub_cache
from loadstone.files.file import File
from loadstone.files.folder import Folder

_MIN_THREADS = 4
_NEARLY_ALL = 0.75
# Reading this much more, to check a stretch of which little was needed, is never a burden.
_SMALL_BYTES = 8 << 20

Check = Callable[[], None]


class WeightFiles(Protocol):
    """What this layer needs to know of a `Checkpoint`."""

    folder: Folder | None
    files: tuple[str, ...]


@dataclass
class FileChecks:
    """What is still to be checked of a file."""

    file: File
    stretches: Sequence[CrcRange]
    hashes: Sequence[KnownHash]

    def each(self) -> list[Check]:
        checks: list[Check] = [
            functools.partial(_check_stretch, self.file, stretch) for stretch in self.stretches
        ]
        return [functools.partial(check_hashes, self.file, self.hashes), *checks]


def _check_stretch(file: File, stretch: CrcRange) -> None:
    stretch.conclude(file.crc32)
    if not stretch.matches:
        raise CheckpointError(stretch.complaint)


def run_checks(files: Iterable[FileChecks], group: RankGroup) -> None:
    def task(check: Check) -> int:
        check()
        return 0

    checks = [check for each in files if each.stretches or each.hashes for check in each.each()]
    if checks:
        with Workers(
            max(torch.get_num_threads(), _MIN_THREADS), lambda _: group.check_alive()
        ) as workers:
            workers.run(functools.partial(task, check) for check in checks)


def check_read(
    checkpoints: Iterable[WeightFiles], *, thorough: bool = False, group: RankGroup | None = None
) -> list[FileChecks]:
    """Raise `CheckpointError` if what has been read is damaged. Returns what is left unchecked.

    Args:
        thorough: check every hash of a whole file too, whatever it costs.
        group: the ranks that have read the files between them. Each takes a share of the checks.
    """
    group, files = group or RankGroup(), []
    for checkpoint in checkpoints:
        if (folder := checkpoint.folder) is not None:
            known = KnownChecksums(folder)
            files += [(folder.file(name), known.hashes(name)) for name in checkpoint.files]
    told = group.all_gather([_progress(file) for file, _ in files])
    due, left = [], []
    for index, (file, hashes) in enumerate(files):
        progress = {rank: each[index] for rank, each in told.items()}
        own, unread = _share(file, progress, group, thorough)
        is_read = 2 * sum(each["read"] for each in progress.values()) >= file.size
        # The cache's files were hashed as they were downloaded.
        is_cached = file.path is not None and is_in_hub_cache(file.path)
        is_due = thorough or (is_read and not is_cached and not file.tally.stretches)
        is_own = group.ranks[index % len(group.ranks)] == group.rank
        due.append(FileChecks(file, own, hashes if is_due and is_own else ()))
        left.append(FileChecks(file, unread, () if is_due else hashes))
    run_checks(due, group)
    group.barrier()
    return [each for each in left if each.stretches or each.hashes]


def _progress(file: File) -> dict[str, Any]:
    """What this rank has read of a file, for the others."""
    stretches = file.tally.stretches
    begun = (each for each in stretches if each.read_bytes and not each.matches)
    return {
        "read": file.tally.read_bytes,
        "sound": [each.start for each in stretches if each.matches],
        "begun": [[each.start, each.read_bytes, each.pieces] for each in begun],
    }


def _share(
    file: File, progress: Mapping[int, Any], group: RankGroup, thorough: bool
) -> tuple[list[CrcRange], list[CrcRange]]:
    """The stretches for this rank to finish, with every rank's pieces, and those that none will."""
    sound = {start for each in progress.values() for start in each["sound"]}
    counts: dict[int, dict[int, int]] = defaultdict(dict)
    pieces: dict[int, list[Piece]] = defaultdict(list)
    for rank, each in progress.items():
        for start, count, theirs in each["begun"]:
            counts[start][rank] = count
            pieces[start] += map(tuple, theirs)
    own, unread = [], []
    for stretch in (each for each in file.tally.stretches if not each.matches):
        length, readers = stretch.stop - stretch.start, counts[stretch.start]
        read = sum(readers.values())
        if stretch.read_bytes >= _NEARLY_ALL * length:
            own.append(stretch)  # Other ranks may have read another copy of the file.
        elif stretch.start in sound:
            continue
        elif not read or not (thorough or length - read <= max(read, _SMALL_BYTES)):
            unread.append(stretch)
        elif max(readers, key=readers.__getitem__) == group.rank:
            stretch.pieces = pieces[stretch.start]
            own.append(stretch)
    return own, unread
