"""The stages of a calibration in one process: data, then widths, then values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import CheckpointError
from loadstone.calibration import sampling
from loadstone.calibration.batches import Batch, make_batches
from loadstone.calibration.heap import Heap
from loadstone.calibration.rounder import Rounder, Target
from loadstone.calibration.scratch import ScratchFile
from loadstone.calibration.sensitivity import measure_sensitivity, probe_batches
from loadstone.calibration.streamed import Weight, copy_model, find_weights
from loadstone.calibration.widths import choose_widths
from loadstone.execution.progress import progress_bar
from loadstone.lazy.node import Node
from loadstone.lowbit.encoding import Encoding
from loadstone.model.tokenizer import load_tokenizer
from loadstone.planning.calibration import check_can_sample, window_length
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job
from loadstone.planning.peaks import find_peaks
from loadstone.planning.widths import find_width_choices


class Data:
    """What a model is to run on. The caller's own data is read and checked at once."""

    def __init__(self, inputs: LoadInputs, data: object, tokens: int, seed: int, shuffle: bool):
        self._inputs, self._tokens, self._seed = inputs, tokens, seed
        self._tokenizer = functools.cache(
            lambda: load_tokenizer(inputs.request, inputs.plugins, inputs.model)
        )
        self._given: list[Batch] | None = None
        if isinstance(data, str) and data == "self":
            check_can_sample(inputs.model)
        else:
            order = seed if shuffle else None
            self._given = make_batches(data, inputs.model, self._tokenizer, tokens, order)

    def batches(self, jobs: Sequence[Job], pulse: Callable[[], None]) -> list[Batch]:
        """This reads the weights if the model has to generate. It calls `pulse` often."""
        inputs, given = self._inputs, self._given
        lacking = [sampling.needs_decoder_inputs(inputs.model, each) for each in given or ()]
        if given is not None and not any(lacking):
            return given
        model = sampling.rounded_copy(inputs, jobs, find_weights(inputs, jobs))
        total = self._tokens if given is None else len(given)
        with progress_bar("Sampling", total, inputs.request.progress, in_bytes=False) as advance:
            step = _both(advance, pulse)
            if given is None:
                return sampling.sample_text(model, self._prefix(), self._tokens, self._seed, step)
            completed = []
            for batch, lacks in zip(given, lacking, strict=True):
                completed.append(sampling.with_decoder_inputs(model, batch) if lacks else batch)
                step(1)
            return completed

    def _prefix(self) -> list[int]:
        """The token that the model's texts begin with, if they begin with one."""
        with suppress(CheckpointError):
            tokenizer = self._tokenizer()
            return [
                each for each in tokenizer("")["input_ids"][:1] if each == tokenizer.bos_token_id
            ]
        config: Any = self._inputs.model.config
        first = getattr(config.get_text_config(), "bos_token_id", None)
        return [] if first is None else [first]


@dataclass(frozen=True)
class Calibrated:
    """A weight's final values, as the tensors of its encoding's canonical packing.

    Attributes:
        unseen: how many of its matrices saw too few tokens, and were rounded to nearest.
    """

    encoding: Encoding
    parts: dict[str, Node]
    unseen: int


def calibrate(
    inputs: LoadInputs,
    jobs: Sequence[Job],
    data: Data,
    scratch: ScratchFile,
    pulse: Callable[[], None],
) -> tuple[dict[str, Calibrated], int]:
    """The weights by name, and the number of tokens that they were calibrated on."""
    options, show = inputs.request.quantization, inputs.request.progress
    assert options is not None
    batches, weights = data.batches(jobs, pulse), find_weights(inputs, jobs)
    model = copy_model(inputs, jobs, weights)
    encodings = {job.param.name: job.param.encoding for job in jobs if job.is_pending}
    if (choices := find_width_choices(inputs, jobs)) is not None:
        probes = probe_batches(batches)
        with progress_bar("Measuring", len(probes), show, in_bytes=False) as advance:
            found = measure_sensitivity(model, weights, probes, options.seed, _both(advance, pulse))
        encodings |= choose_widths(choices, found)

    peaks = find_peaks([job.param for job in jobs], [job.match for job in jobs])
    targets = {
        weight: Target(encoding, peaks.get(weight.name))
        for weight in weights
        if (encoding := encodings.get(weight.name)) is not None
    }
    total = sum(each.matrices * each.rows * each.columns for each in targets)
    with progress_bar("Calibrating", total, show, in_bytes=False) as advance:
        rounder = Rounder(targets, options.effort, scratch, _both(advance, pulse))
        for weight in weights:
            weight.observer = rounder
        rounder.run(model, _find_head(inputs.model, weights), batches, inputs.backend)
    Heap().trim()  # The loaded model would not reuse what the passes have freed.
    results = {
        weight.name: Calibrated(target.encoding, rounder.result(weight), rounder.unseen[weight])
        for weight, target in targets.items()
    }
    return results, sum(batch.tokens(window_length(model)) for batch in batches)


def _both(advance: Callable[[int], None], pulse: Callable[[], None]) -> Callable[[int], None]:
    def step(count: int) -> None:
        advance(count)
        pulse()

    return step


def _find_head(model: nn.Module, weights: Sequence[Weight]) -> Weight | None:
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    return next((w for w in weights if any(s.module is head for s in w.job.match.slots)), None)
