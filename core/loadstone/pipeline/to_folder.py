"""A destination of `convert`: a model folder, written without holding the model."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from loadstone.base.errors import CheckpointError, OptionError
from loadstone.base.units import dtype_name
from loadstone.pipeline.context import LoadContext
from loadstone.pipeline.destination import Result
from loadstone.pipeline.downloads import Downloads
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job
from loadstone.planning.plan import Plan
from loadstone.planning.planner import BoundPlan
from loadstone.saving.existing_files import holds_a_model
from loadstone.saving.form_choice import description_of
from loadstone.saving.source_record import local_folder, record_source
from loadstone.saving.state_dict import tensors_of_jobs, written_dtype
from loadstone.saving.writer import FolderContents, OutputFolder, WrittenFolder, write_folder
from loadstone.sources.resolve import weight_files
from loadstone.sources.sidefiles import SideFiles
from loadstone.sources.tokenizers import is_preprocessor


class ToFolder:
    """Writes the folder that `save` would write from the loaded model."""

    def __init__(self, context: LoadContext, inputs: LoadInputs, output: OutputFolder):
        _refuse_overwriting(inputs, output.folder)
        self._context, self._inputs, self._output = context, inputs, output
        self._source_record = record_source(inputs)
        self._files = SideFiles()
        self._written = WrittenFolder()

    def check(self, plan: BoundPlan) -> None:
        refuse_shards(plan)
        encodings = (job.param.encoding for job in plan.jobs if job.param.encoding)
        # An encoding that cannot be saved may not be hashable either.
        for encoding in {(type(each), each.name): each for each in encodings}.values():
            description_of(encoding)

    def prepare(self, plan: BoundPlan) -> None:
        """Collect the files that go beside the weights, and refuse to lose one that matters."""
        self._files = self._source_record.files(with_adapter=not self._inputs.lora.adapters)
        for name, reason in self._files.absent.items():
            if is_preprocessor(name) or name in self._files.damaged:
                raise CheckpointError(reason)

    def fill(self, jobs: Sequence[Job], downloads: Downloads) -> None:
        """Write and commit the folder, which needs all of the plan's jobs at once."""
        inputs, request = self._inputs, self._inputs.request
        downloads.finish()
        tensors = tensors_of_jobs(jobs, inputs)
        contents = FolderContents(
            tensors, inputs.model, inputs.dtype, self._source_record, self._files
        )
        self._written = write_folder(
            self._output, contents, request.progress, request.staging_bytes, inputs.checkpoints
        )

    def finish(self, plan: BoundPlan) -> Result:
        ran = as_written(plan, self._inputs)
        ran = dataclasses.replace(ran, warnings=(*ran.warnings, *self._written.warnings))
        report = dataclasses.replace(self._context.clock.report(ran), engines=self._written.engines)
        return Result(self._inputs.model, self._inputs.model, report)


def refuse_shards(plan: BoundPlan) -> None:
    if any(job.spec.shards for job in plan.jobs):
        raise OptionError("A plugin shards this model, and convert writes whole tensors.")


def as_written(plan: BoundPlan, inputs: LoadInputs) -> Plan:
    """The plan, with the dtype in which each tensor was written."""
    entries = {entry.name: entry for entry in plan.summary.entries}
    for job in plan.jobs:
        written = dtype_name(written_dtype(job, inputs))
        entries[job.entry.name] = dataclasses.replace(job.entry, dtype=written)
    return dataclasses.replace(plan.summary, entries=tuple(entries.values()))


def _refuse_overwriting(inputs: LoadInputs, output: Path) -> None:
    files = weight_files(inputs.checkpoint).values()
    folders = {file.path.parent: "the source" for file in files if file.path}
    for folder in filter(None, map(local_folder, inputs.adapter_checkpoints)):
        folders.setdefault(folder, "the adapter")
    if isinstance(config := inputs.request.config, str | os.PathLike):
        with suppress(OSError):  # It may be a Hub id, or a file.
            if holds_a_model(Path(config)):
                folders[Path(config)] = "the model of config="
    for folder, what in folders.items():
        if output.is_dir() and folder.is_dir() and folder.samefile(output):
            raise OptionError(
                f"{output} holds {what}, which converting would replace. Choose another folder."
            )
