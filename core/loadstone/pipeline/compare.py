"""Comparing two loads. The first streams through its layers, so only the second is ever whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from loadstone.base.request import LoadRequest
from loadstone.calibration.calibrate import Data
from loadstone.calibration.comparison import Comparison, Reference
from loadstone.calibration.scratch import ScratchFile, scratch_file
from loadstone.calibration.streamed import copy_model, find_weights
from loadstone.execution.checksums import check_read
from loadstone.execution.modes import full_precision, weight_mode
from loadstone.execution.progress import progress_bar
from loadstone.pipeline.context import LoadContext
from loadstone.pipeline.destination import Result
from loadstone.pipeline.downloads import Downloads
from loadstone.pipeline.from_checkpoint import from_checkpoint
from loadstone.pipeline.run import run
from loadstone.pipeline.to_model import ToModel
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job
from loadstone.planning.planner import BoundPlan

# No calibration samples with this seed unless it is told to, so the text is new to the model.
_SEED = 0x5EED_0F_C0


class ToReference:
    """A destination that keeps no weight, but only what the model computes from some data."""

    reference: Reference

    def __init__(self, data: object, tokens: int, scratch: ScratchFile):
        self._data, self._tokens, self._scratch = data, tokens, scratch

    def open(self, context: LoadContext, inputs: LoadInputs) -> ToReference:
        self._inputs = inputs
        self._batches = Data(inputs, self._data, self._tokens, _SEED, shuffle=False).batches
        return self

    def check(self, plan: BoundPlan) -> None:
        """It takes any plan."""

    def prepare(self, plan: BoundPlan) -> None:
        """The inputs' own model stays empty."""

    def fill(self, jobs: Sequence[Job], downloads: Downloads) -> None:
        downloads.finish()
        inputs = self._inputs
        batches = self._batches(jobs, lambda: None)
        model = copy_model(inputs, jobs, find_weights(inputs, jobs))
        show = inputs.request.progress
        with (
            full_precision(inputs.backend.device),
            progress_bar("Running the reference", len(batches), show, in_bytes=False) as advance,
        ):
            self.reference = Reference(model, batches, self._scratch, advance)

    def finish(self, plan: BoundPlan) -> Result:
        check_read(self._inputs.checkpoints)
        return Result(self._inputs.model, self._inputs.model, plan.summary)


def compare_loads(first: LoadRequest, second: LoadRequest, data: object, tokens: int) -> Comparison:
    # Unlike True, a glob does not round an adapter's base as it was in training.
    dense = replace(first, merge_lora=True, dequantize=("*",))
    first = dense if first.loras or first.dequantize is True else replace(first, merge_lora=True)
    plans = [
        run(replace(r, headers_only=True), from_checkpoint, None).plan for r in (first, second)
    ]
    with scratch_file() as scratch:
        destination = ToReference(data, tokens, scratch)
        # Adapters are merged as it streams, which needs dense weights.
        run(dense, from_checkpoint, destination.open)
        loaded = run(second, from_checkpoint, ToModel, honor_from_pretrained=True)
        model: Any = loaded.unwrapped
        generates = hasattr(model, "can_generate") and model.can_generate()
        is_causal = generates and not model.config.is_encoder_decoder
        count = len(destination.reference.batches)
        with (
            weight_mode(),
            progress_bar("Comparing", count, second.progress, in_bytes=False) as advance,
        ):
            found = destination.reference.compare(loaded.model, is_causal, advance)
    return Comparison(
        bytes=loaded.plan.weight_bytes, reference_bytes=plans[0].weight_bytes, **found
    )
