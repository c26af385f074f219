"""The pipeline. Every public function that loads or converts a model is one call of `run`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from loadstone.base.errors import warn
from loadstone.base.request import LoadRequest
from loadstone.model.from_pretrained import overrides_from_pretrained
from loadstone.pipeline.calibration import Calibration
from loadstone.pipeline.context import LoadContext, start_load
from loadstone.pipeline.destination import Destination, Result
from loadstone.pipeline.downloads import Downloads
from loadstone.pipeline.from_pretrained import through_from_pretrained
from loadstone.pipeline.rank_checks import plan_facts, sample_values
from loadstone.pipeline.seed import advance_generator
from loadstone.pipeline.ties import untie_differing
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.planner import make_plan
from loadstone.planning.training import with_training

#: Selects the device, opens the checkpoint, builds the model on the meta device, and applies the
#: layout and LoRA. It stays open during the load, since the main rank may read for other ranks.
OpenInputs = Callable[[LoadContext], AbstractContextManager[LoadInputs]]
MakeDestination = Callable[[LoadContext, LoadInputs], Destination]


def run(
    request: LoadRequest,
    open_inputs: OpenInputs,
    make_destination: MakeDestination | None,
    *,
    honor_from_pretrained: bool = False,
    ranks: Sequence[int] | None = None,
) -> Result:
    """Plan a load, and stream the weights into a destination. With none, stop at the plan."""
    with start_load(request, ranks) as context, open_inputs(context) as inputs:
        if honor_from_pretrained and overrides_from_pretrained(inputs.model):
            # The inner run keeps this one's seed, so that fresh values match those of `convert`.
            result = through_from_pretrained(
                inputs,
                lambda new: run(replace(context.request, **new), open_inputs, make_destination),
            )
            advance_generator(request, result.plan)
            return result

        # Plan from headers alone, and refuse what cannot work.
        plan = make_plan(inputs)
        if make_destination is None:
            return Result(inputs.model, inputs.model, with_training(inputs, plan))
        destination = make_destination(context, inputs)
        destination.check(plan)
        context.group.check_same(lambda: plan_facts(inputs, plan))
        calibration = Calibration(context, inputs, plan)

        # Settle what only the values can tell.
        downloads = Downloads(context, inputs)
        if not downloads.can_overlap(plan):
            downloads.finish()
        if untied := untie_differing(inputs.model, plan):
            plan = make_plan(inputs, warnings=untied)
            destination.check(plan)
        context.group.check_same(lambda: sample_values(plan, with_buffers=not inputs.resident))
        for message in plan.summary.warnings:
            warn(message)
        advance_generator(request, plan.summary)

        # Stream the weights.
        with calibration.apply(plan, downloads) as plan:
            destination.prepare(plan)
            destination.fill(plan.jobs, downloads)
            return destination.finish(plan)
