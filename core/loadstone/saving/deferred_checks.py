"""The checksums that a load did not need to check, which a later save checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from loadstone.base.errors import CheckpointError
from loadstone.distributed.rank_group import RankGroup
from loadstone.execution.checksums import FileChecks, run_checks
from loadstone.execution.mapping import MappedFiles
from loadstone.files.file import File, LocalFile

_UNCHECKED = "_loadstone_unchecked"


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


def defer_checks(model: nn.Module, left: Iterable[FileChecks], mappings: MappedFiles) -> None:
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


def run_deferred_checks(model: nn.Module) -> None:
    """Check what a model's load left unchecked, so that damage is not saved under a fresh hash."""
    for module in model.modules():
        left = vars(module).get(_UNCHECKED, [])
        try:
            run_checks(filter(None, (each.now() for each in left)), RankGroup())
        except CheckpointError as error:
            raise CheckpointError(
                f"This model was loaded from a damaged file, so it is not saved. {error} To keep "
                "the weights as they are, use torch.save(model.state_dict(), path)."
            ) from error
        left.clear()
