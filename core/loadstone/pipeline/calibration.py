"""The step that calibrates. The main rank does the work, and the others read its results."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from loadstone.base.errors import OptionError, join_names
from loadstone.calibration.calibrate import Calibrated, Data, calibrate
from loadstone.calibration.scratch import scratch_file
from loadstone.distributed.rpc import RpcCall, main_rank_rpc
from loadstone.execution.modes import full_precision
from loadstone.lazy.encoded import Encoded, columns_last
from loadstone.lazy.node import Callback, Node
from loadstone.lazy.region import Region
from loadstone.lowbit.packed import stored_specs
from loadstone.lowbit.serialization import encoding_from_json, encoding_to_json
from loadstone.pipeline.context import LoadContext
from loadstone.pipeline.downloads import Downloads
from loadstone.planning.calibration import MIN_TOKENS
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.memory import check_calibration_memory
from loadstone.planning.planner import BoundPlan, make_plan
from loadstone.saving.full_tensors import region_from_json

# The ranks meet this often, so that a long calibration does not pass their timeout.
_MEETING_SECONDS = 5
_ROUNDED = "rounded (too few tokens)"


class Calibration:
    """Making one reads and checks the data. It does nothing unless the options ask for it."""

    def __init__(self, context: LoadContext, inputs: LoadInputs, plan: BoundPlan):
        self._context, self._inputs, self._data = context, inputs, None
        self._is_asked, self._met = bool(plan.summary.calibration_bytes), time.monotonic()
        options = inputs.request.quantization
        if options is not None and self._is_asked and context.group.is_main:
            if inputs.request.check_memory:
                check_calibration_memory(plan.summary, inputs.backend)
            self._data = Data(inputs, options.calibration, options.tokens, options.seed, True)

    @contextmanager
    def apply(self, plan: BoundPlan, downloads: Downloads) -> Iterator[BoundPlan]:
        """Yields the plan with the calibrated weights as its sources, which last for the block."""
        if not self._is_asked:
            yield plan
            return
        downloads.finish()
        group, outcome = self._context.group, None
        results: dict[str, Calibrated] = {}
        with ExitStack() as stack:
            if self._data is not None:
                scratch = stack.enter_context(scratch_file())
                stack.enter_context(full_precision(self._inputs.backend.device))
                results, tokens = calibrate(
                    self._inputs, plan.jobs, self._data, scratch, self._meet
                )
                weights = {n: [encoding_to_json(r.encoding), r.unseen] for n, r in results.items()}
                outcome = {"tokens": tokens, "weights": weights}
            while (shared := group.all_gather(outcome)[group.main_rank]) is None:
                pass
            if len(group.ranks) > 1:
                read = functools.partial(_read, results)
                ask = stack.enter_context(
                    main_rank_rpc(group, group.ranks[1:], read, "calibration")
                )
                results = results or _from_main_rank(shared["weights"], plan, ask)
            self._context.clock.lap("calibrate")
            yield self._replan(plan, results, shared["tokens"])

    def _meet(self) -> None:
        if time.monotonic() - self._met > _MEETING_SECONDS:
            self._context.group.all_gather(None)
            self._met = time.monotonic()

    def _replan(self, old: BoundPlan, results: Mapping[str, Calibrated], tokens: int) -> BoundPlan:
        """The new plan reads the results. Its entries still say where the weights came from."""
        values = {
            name: Encoded.of_canonical(each.encoding, each.parts, _shape(old, name), torch.float32)
            for name, each in results.items()
        }
        new = make_plan(self._inputs, calibrated=values)
        before, entries = {entry.name: entry for entry in old.summary.entries}, []
        for entry in new.summary.entries:
            if (result := results.get(entry.name)) is not None:
                was, step = before[entry.name], _describe(result, values[entry.name])
                origin = {"sources": was.sources, "read_bytes": was.read_bytes}
                entry = dataclasses.replace(entry, steps=(*was.steps, step), **origin)  # type: ignore[arg-type]
            entries.append(entry)
        notes = [f"The weights were calibrated on {tokens:,} tokens."]
        if unseen := [name for name, each in results.items() if each.unseen]:
            notes.append(
                f"{sum(results[name].unseen for name in unseen):,} matrices saw fewer than "
                f"{MIN_TOKENS} tokens or are not used as layers, and were rounded to nearest: in "
                f"{join_names(unseen, 4)}."
            )
        if all(_describe(results[name], values[name]) == _ROUNDED for name in results):
            raise OptionError(
                f"The data has too little to calibrate on: no layer saw {MIN_TOKENS} tokens."
            )
        summary = dataclasses.replace(
            new.summary,
            entries=tuple(entries),
            notes=(*new.summary.notes, *notes),
            warnings=old.summary.warnings,
            calibration_bytes=old.summary.calibration_bytes,
        )
        jobs = [dataclasses.replace(j, entry=e) for j, e in zip(new.jobs, entries, strict=False)]
        return dataclasses.replace(new, summary=summary, jobs=jobs)


def _describe(result: Calibrated, values: Encoded) -> str:
    matrices = values.shape[0] if len(values.shape) > 2 else 1
    if result.unseen == matrices:
        return _ROUNDED
    return (
        f"calibrated ({matrices - result.unseen} of {matrices})" if result.unseen else "calibrated"
    )


def _shape(plan: BoundPlan, name: str) -> tuple[int, ...]:
    job = next(job for job in plan.jobs if job.param.name == name)
    return columns_last(job.match.source, job.param.column_dim).shape


def _read(results: Mapping[str, Calibrated], request: Any) -> torch.Tensor:
    name, key, bounds = request
    return results[name].parts[key].read(region_from_json(bounds))


def _from_main_rank(
    weights: Mapping[str, Any], plan: BoundPlan, ask: RpcCall
) -> dict[str, Calibrated]:
    def read(name: str, key: str, dtype: torch.dtype, region: Region) -> torch.Tensor:
        return ask([name, key, region.bounds]).view(dtype).view(region.shape)

    results = {}
    for name, (description, unseen) in weights.items():
        encoding, (*stack, rows, columns) = encoding_from_json(description), _shape(plan, name)
        parts: dict[str, Node] = {
            key: Callback(shape, dtype, functools.partial(read, name, key, dtype), None, True)
            for key, (shape, dtype) in stored_specs(
                encoding.canonical(rows, columns), tuple(stack)
            ).items()
        }
        results[name] = Calibrated(encoding, parts, unseen)
    return results
