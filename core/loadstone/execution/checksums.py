"""Finishing the checksum checks that reading has begun.

A load checks the CRC-32s of what it reads. A file with none is hashed if the load read most of it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from loadstone.base.errors import CheckpointError
from loadstone.checksums.hashes import KnownHash, check_hashes
from loadstone.checksums.known import KnownChecksums
from loadstone.distributed.rank_group import RankGroup
from loadstone.execution.executor import Task, Workers
from loadstone.files.crc import CrcRange, PartialCrc
from loadstone.files.disks import is_in_hub_cache
from loadstone.files.file import File
from loadstone.files.folder import Folder

_MIN_THREADS = 4
_NEARLY_ALL = 0.75
# Reading this much more, to check a range of which little was needed, is never a burden.
_SMALL_BYTES = 8 << 20


class WeightFiles(Protocol):
    """What this layer needs to know of a `Checkpoint`."""

    folder: Folder | None
    files: tuple[str, ...]


@dataclass
class FileChecks:
    """The CRC ranges and the hashes of a file that are still to be checked."""

    file: File
    stretches: Sequence[CrcRange]
    hashes: Sequence[KnownHash]


def _check_range(file: File, crc_range: CrcRange) -> None:
    crc_range.check(file.crc32)
    if not crc_range.matches:
        raise CheckpointError(crc_range.error_message)


def run_checks(files: Iterable[FileChecks], group: RankGroup) -> None:
    tasks: list[Task] = []
    for checks in files:
        if checks.hashes:
            tasks.append(functools.partial(check_hashes, checks.file, checks.hashes))
        tasks += (functools.partial(_check_range, checks.file, each) for each in checks.stretches)
    if tasks:
        threads = max(torch.get_num_threads(), _MIN_THREADS)
        with Workers(threads, lambda _: group.check_alive()) as workers:
            workers.run(tasks)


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
    gathered = group.all_gather([_describe_reads(file) for file, _ in files])
    to_check, unchecked = [], []
    for index, (file, hashes) in enumerate(files):
        reads = {rank: each[index] for rank, each in gathered.items()}
        assigned, skipped = _assign_ranges(file, reads, group, thorough)
        is_half_read = 2 * sum(each["bytes"] for each in reads.values()) >= file.size
        # The Hub cache's files were hashed as they were downloaded.
        is_cached = file.path is not None and is_in_hub_cache(file.path)
        needs_hash = thorough or (is_half_read and not is_cached and not file.crc_checker.ranges)
        is_assigned = group.ranks[index % len(group.ranks)] == group.rank
        to_check.append(FileChecks(file, assigned, hashes if needs_hash and is_assigned else ()))
        if skipped or (hashes and not needs_hash):
            unchecked.append(FileChecks(file, skipped, () if needs_hash else hashes))
    run_checks(to_check, group)
    group.barrier()
    return unchecked


def _describe_reads(file: File) -> dict[str, Any]:
    """What this rank has read of a file, as JSON for the other ranks."""
    ranges = file.crc_checker.ranges
    started = (each for each in ranges if each.read_bytes and not each.matches)
    return {
        "bytes": file.crc_checker.read_bytes,
        "passed": [each.start for each in ranges if each.matches],
        "started": [[each.start, each.read_bytes, each.partial_crcs] for each in started],
    }


def _assign_ranges(
    file: File, reads: Mapping[int, Any], group: RankGroup, thorough: bool
) -> tuple[list[CrcRange], list[CrcRange]]:
    """The CRC ranges that this rank is to check, and those that no rank will."""
    passed = {start for each in reads.values() for start in each["passed"]}
    bytes_by_rank: dict[int, dict[int, int]] = defaultdict(dict)
    partial_crcs: dict[int, list[PartialCrc]] = defaultdict(list)
    for rank, each in reads.items():
        for start, count, crcs in each["started"]:
            bytes_by_rank[start][rank] = count
            partial_crcs[start] += map(tuple, crcs)
    assigned, skipped = [], []
    for crc_range in (each for each in file.crc_checker.ranges if not each.matches):
        length, readers = crc_range.stop - crc_range.start, bytes_by_rank[crc_range.start]
        read = sum(readers.values())
        if crc_range.read_bytes >= _NEARLY_ALL * length:
            assigned.append(crc_range)  # Other ranks may have read another copy of the file.
        elif crc_range.start in passed:
            continue
        elif not read or not (thorough or length - read <= max(read, _SMALL_BYTES)):
            skipped.append(crc_range)
        elif max(readers, key=readers.__getitem__) == group.rank:
            crc_range.partial_crcs = partial_crcs[crc_range.start]
            assigned.append(crc_range)
    return assigned, skipped
