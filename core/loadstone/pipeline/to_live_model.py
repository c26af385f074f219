"""The destination of a refresh: the memory that a live model has already."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from loadstone.base.errors import CheckpointError, OptionError
from loadstone.execution.block_reader import BlockReader
from loadstone.execution.checksums import check_read
from loadstone.execution.executor import execute
from loadstone.execution.mapping import MappedFiles
from loadstone.execution.progress import progress_bar
from loadstone.lora.save.hooks import carry_with_adapters
from loadstone.model.slots import slots_of
from loadstone.pipeline.context import LoadContext
from loadstone.pipeline.destination import Result
from loadstone.pipeline.downloads import Downloads
from loadstone.pipeline.live_model import LiveModel
from loadstone.pipeline.refreshed_base import RefreshedBase
from loadstone.pipeline.report import attach_report, find_report
from loadstone.pipeline.to_memory import transfer_into
from loadstone.pipeline.to_model import mixed_on_failure
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job
from loadstone.planning.memory import check_memory
from loadstone.planning.planner import BoundPlan
from loadstone.planning.resident import Resident
from loadstone.saving.deferred_checks import defer_checks


class ToLiveModel:
    """Writes into the residents of the inputs. It allocates nothing, and binds nothing."""

    def __init__(
        self, context: LoadContext, inputs: LoadInputs, target: LiveModel, source: LiveModel | None
    ):
        self._context, self._inputs, self._target, self._source = context, inputs, target, source
        self._changes_base = len(inputs.checkpoint) > 0
        self._base: RefreshedBase | None = None

    def _resident(self, job: Job) -> Resident:
        return self._inputs.resident[job.match.slots[0].key]

    def check(self, plan: BoundPlan) -> None:
        inputs, backend = self._inputs, self._inputs.backend
        names: dict[int, str] = {}
        for job in plan.jobs:
            first = names.setdefault(self._resident(job).identity, job.param.name)
            if first != job.param.name:
                raise CheckpointError(
                    f"This model ties {job.param.name} to {first}, but {inputs.checkpoint.name} "
                    "gives them different values. Load the model again, which unties them."
                )
        devices = {str(job.device) for job in plan.jobs}
        if devices and str(backend.device) not in devices:
            raise OptionError(
                f"The model is on {' and '.join(sorted(devices))}, and load_into does not move it "
                f"to {backend.device}. Leave device= out."
            )
        if inputs.request.check_memory:
            # A page that was mapped from a file becomes the process's own once it is written to.
            earlier = find_report(self._target.base) if self._changes_base else None
            mapped = earlier.mapped_bytes if earlier else 0
            check_memory(plan.summary, backend, max(0, plan.summary.weight_bytes - mapped))

    def prepare(self, plan: BoundPlan) -> None:
        if self._changes_base:
            self._base = RefreshedBase(self._inputs, plan, self._target, self._source)
        self._inputs.backend.synchronize()  # A kernel may still be reading the old values.
        self._context.group.barrier()  # No rank writes until none can refuse any more.
        if self._base is not None:
            self._base.forget_earlier()
        carry_with_adapters(self._target.base, self._inputs.lora.carried)

    def fill(self, jobs: Sequence[Job], downloads: Downloads) -> None:
        request, backend = self._inputs.request, self._inputs.backend
        windows = BlockReader(backend.device.type == "cpu" and request.mmap)
        transfers = [transfer_into(j, self._resident(j).tensors, backend, windows) for j in jobs]
        total = sum(transfer.total for transfer in transfers)
        # Bytes that are read straight into a tensor would escape autograd's check for changes.
        torch.autograd.graph.increment_version([t for j in jobs for t in self._resident(j).tensors])
        with (
            mixed_on_failure(),
            progress_bar("Refreshing", total, request.progress, self._context.group) as advance,
        ):
            execute(transfers, request.staging_bytes, advance, backend)
            windows.check()
            backend.synchronize()

    def finish(self, plan: BoundPlan) -> Result:
        inputs, group, model = self._inputs, self._context.group, self._target.base
        with mixed_on_failure():
            group.barrier()
            unchecked = check_read(inputs.checkpoints, group=group)
        notes = (*plan.summary.notes, *inputs.notes)
        report = self._context.clock.report(dataclasses.replace(plan.summary, notes=notes))
        if self._base is not None:
            planned = {slot.key for job in plan.jobs for slot in job.match.slots}
            if all(slot.key in planned for slot in slots_of(inputs.model)):
                defer_checks(model, unchecked, MappedFiles())
            self._base.remember()
            attach_report(model, report)
        return Result(model, model, report)
