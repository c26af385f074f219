"""The checksums that a load did not need to check, which a later save checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from torch import nn

from loadstone.base.errors import CheckpointError
from loadstone.distributed.rank_group import RankGroup
from loadstone.execution.checksums import FileChecks, run_checks
from loadstone.execution.mapping import MappedFiles
from loadstone.files.file import File, LocalFile
from loadstone.lora.save.transient import Transient

_DEFERRED = "_loadstone_deferred_checks"


@dataclass(frozen=True)
class _DeferredChecks(Transient):
    """`mapped` gives the bytes that the model maps, even if the file has since been replaced."""

    checks: FileChecks
    mapped: Callable[[], File | None]

    def resolve(self) -> FileChecks | None:
        """The checks to run now, or None if the bytes that were loaded are gone."""
        file = self.checks.file
        if (mapped := self.mapped()) is not None:
            return replace(self.checks, file=mapped)
        return self.checks if isinstance(file, LocalFile) and file.is_unchanged() else None


def defer_checks(model: nn.Module, unchecked: Iterable[FileChecks], mappings: MappedFiles) -> None:
    """Keep with the model the checks of the files that it maps, and any skipped hashes."""
    deferred = []
    for each in unchecked:
        mapped = mappings.original(each.file)
        if each.file.path is not None and (mapped() or each.hashes):
            # The original file object may hold a token or a connection.
            file = LocalFile(each.file.path).pinned()
            checks = FileChecks(file, each.stretches if mapped() else (), each.hashes)
            deferred.append(_DeferredChecks(checks, mapped))
    vars(model).pop(_DEFERRED, None)
    if deferred:
        vars(model)[_DEFERRED] = deferred


def run_deferred_checks(model: nn.Module) -> None:
    """Check what a model's load left unchecked, so that damage is not saved under a fresh hash."""
    for module in model.modules():
        deferred = vars(module).get(_DEFERRED, [])
        try:
            run_checks(filter(None, (each.resolve() for each in deferred if each)), RankGroup())
        except CheckpointError as error:
            raise CheckpointError(
                f"This model was loaded from a damaged file, so it is not saved. {error} To keep "
                "the weights as they are, use torch.save(model.state_dict(), path)."
            ) from error
        deferred.clear()
