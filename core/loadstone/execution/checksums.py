"""Finishing the checks that reading has begun, and keeping for `save` those that a load skips.

A load checks the CRC-32s of what it reads. A file with none is hashed if the load read most of it.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from loadstone.checkpoint import Checkpoint
from loadstone.errors import CheckpointError
from loadstone.execution.executor import Workers
from loadstone.files.disks import is_in_hub_cache
from loadstone.files.file import File, LocalFile
from loadstone.files.hashes import KnownHash, check_hashes
from loadstone.files.known import KnownChecksums
from loadstone.files.mapping import Mappings
from loadstone.files.tally import Piece, Stretch
from loadstone.ranks.team import Team

_UNCHECKED = "_loadstone_unchecked"
_MIN_THREADS = 4
_NEARLY_ALL = 0.75
# Reading this much more, to check a stretch of which little was needed, is never a burden.
_SMALL_BYTES = 8 << 20

Check = Callable[[], None]


@dataclass
class FileChecks:
    """What is still to be checked of a file."""

    file: File
    stretches: Sequence[Stretch]
    hashes: Sequence[KnownHash]

    def each(self) -> list[Check]:
        checks: list[Check] = [
            functools.partial(_check_stretch, self.file, stretch) for stretch in self.stretches
        ]
        return [functools.partial(check_hashes, self.file, self.hashes), *checks]


def _check_stretch(file: File, stretch: Stretch) -> None:
    stretch.conclude(file.crc32)
    if not stretch.matches:
        raise CheckpointError(stretch.complaint)


def _run(files: Iterable[FileChecks], team: Team) -> None:
    def task(check: Check) -> int:
        check()
        return 0

    checks = [check for each in files if each.stretches or each.hashes for check in each.each()]
    if checks:
        with Workers(max(torch.get_num_threads(), _MIN_THREADS), lambda _: team.check()) as workers:
            workers.run(functools.partial(task, check) for check in checks)


def check_read(
    checkpoints: Iterable[Checkpoint], *, thorough: bool = False, team: Team | None = None
) -> list[FileChecks]:
    """Raise `CheckpointError` if what has been read is damaged. Returns what is left unchecked.

    Args:
        thorough: check every hash of a whole file too, whatever it costs.
        team: the ranks that have read the files between them. Each takes a share of the checks.
    """
    team, files = team or Team([0], 0), []
    for checkpoint in checkpoints:
        if (folder := checkpoint.folder) is not None:
            known = KnownChecksums(folder)
            files += [(folder.file(name), known.hashes(name)) for name in checkpoint.files]
    told = team.exchange([_progress(file) for file, _ in files])
    due, left = [], []
    for index, (file, hashes) in enumerate(files):
        progress = {rank: each[index] for rank, each in told.items()}
        own, unread = _share(file, progress, team, thorough)
        is_read = 2 * sum(each["read"] for each in progress.values()) >= file.size
        # The cache's files were hashed as they were downloaded.
        is_cached = file.path is not None and is_in_hub_cache(file.path)
        is_due = thorough or (is_read and not is_cached and not file.tally.stretches)
        is_own = team.ranks[index % len(team.ranks)] == team.rank
        due.append(FileChecks(file, own, hashes if is_due and is_own else ()))
        left.append(FileChecks(file, unread, () if is_due else hashes))
    _run(due, team)
    team.exchange(None)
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
    file: File, progress: Mapping[int, Any], team: Team, thorough: bool
) -> tuple[list[Stretch], list[Stretch]]:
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
        elif max(readers, key=readers.__getitem__) == team.rank:
            stretch.pieces = pieces[stretch.start]
            own.append(stretch)
    return own, unread


@dataclass(frozen=True)
class _Later:
    checks: FileChecks
    mapped: Callable[[], File | None]

    def now(self) -> FileChecks | None:
        """None if the bytes that were loaded are gone."""
        file = self.checks.file
        if (mapped := self.mapped()) is not None:
            return replace(self.checks, file=mapped)
        return self.checks if isinstance(file, LocalFile) and file.is_unchanged() else None


class _Unchecked(list[_Later]):
    """A copy of the model shares it, and a pickle has an empty list in its place."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, ()

    def __deepcopy__(self, memo: object) -> _Unchecked:
        return self


def leave_for_save(model: nn.Module, left: Iterable[FileChecks], mappings: Mappings) -> None:
    """Keep with the model the checks of the files that it maps, and any skipped hashes."""
    kept = _Unchecked()
    for each in left:
        mapped = mappings.original(each.file)
        if each.file.path is not None and (mapped() or each.hashes):
            # The file itself may hold a token, or a connection.
            file = LocalFile(each.file.path).pinned()
            kept.append(
                _Later(FileChecks(file, each.stretches if mapped() else (), each.hashes), mapped)
            )
    vars(model).pop(_UNCHECKED, None)
    if kept:
        vars(model)[_UNCHECKED] = kept


def check_origin(model: nn.Module) -> None:
    """Check what a model's load left unchecked, so that damage is not saved under a fresh hash."""
    for module in model.modules():
        left = vars(module).get(_UNCHECKED, [])
        try:
            _run(filter(None, (each.now() for each in left)), Team([0], 0))
        except CheckpointError as error:
            raise CheckpointError(
                f"This model was loaded from a damaged file, so it is not saved. {error} To keep "
                "the weights as they are, use torch.save(model.state_dict(), path)."
            ) from error
        left.clear()
