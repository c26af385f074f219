"""A destination of `convert`: one file, in a format that a plugin describes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from loadstone.base.errors import OptionError, join_names
from loadstone.model.tokenizer import tokenizer_from
from loadstone.pipeline.context import LoadContext
from loadstone.pipeline.destination import Result
from loadstone.pipeline.downloads import Downloads
from loadstone.pipeline.to_folder import as_written, refuse_shards
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job
from loadstone.planning.planner import BoundPlan
from loadstone.plugins.output import OutputFile
from loadstone.saving.output_file import OutputPath
from loadstone.saving.source_record import record_source
from loadstone.saving.state_dict import tensors_of_jobs
from loadstone.sources.resolve import weight_files


class ToFile:
    """Writes the file that `save` would write from the loaded model."""

    def __init__(self, context: LoadContext, inputs: LoadInputs, output: OutputPath):
        sources = (file.path for file in weight_files(inputs.checkpoint).values() if file.path)
        if output.path.exists() and any(map(output.path.samefile, sources)):
            raise OptionError(
                f"{output.path} is the source, which converting would replace. Choose another name."
            )
        self._context, self._inputs, self._output = context, inputs, output
        self._files = record_source(inputs).files(with_adapter=not inputs.lora.adapters)
        described = self._files, inputs.checkpoint.name, inputs.model
        self._tokenizer = functools.cache(
            functools.partial(tokenizer_from, *described, inputs.request.trust_remote_code)
        )
        self._plan: BoundPlan | None = None
        self._contents = OutputFile(())
        self._notes: Sequence[str] = ()

    def check(self, plan: BoundPlan) -> None:
        refuse_shards(plan)
        inputs, self._plan = self._inputs, plan
        self._contents = self._output.describe(
            tensors_of_jobs(plan.jobs, inputs),
            inputs.model,
            self._files,
            self._tokenizer,
            inputs.request.quantization,
        )

    def prepare(self, plan: BoundPlan) -> None:
        """A calibration makes a new plan, whose weights have other sources."""
        if plan is not self._plan:
            self.check(plan)

    def fill(self, jobs: Sequence[Job], downloads: Downloads) -> None:
        request = self._inputs.request
        downloads.finish()
        self._notes = self._output.write(
            self._contents, request.progress, request.staging_bytes, self._inputs.checkpoints
        )

    def finish(self, plan: BoundPlan) -> Result:
        ran = as_written(plan, self._inputs)
        notes = [*ran.notes, *self._notes]
        if unpacked := [each.name for each in ran.entries if each.dense_reason == "dequantized"]:
            notes.append(
                f"These are low-bit in the source, and dense here: {join_names(unpacked)}."
            )
        ran = dataclasses.replace(ran, notes=tuple(notes))
        report = dataclasses.replace(
            self._context.clock.report(ran), engines=dict(self._contents.engines)
        )
        return Result(self._inputs.model, self._inputs.model, report)
