"""Weights that the model ties and the checkpoint stores more than once."""

from __future__ import annotations

import torch
from torch import nn

from loadstone.base.errors import CheckpointError
from loadstone.lora.match.ties import have_same_values
from loadstone.model import bridge
from loadstone.model.slots import untie
from loadstone.planning.planner import BoundPlan


def untie_differing(model: nn.Module, plan: BoundPlan) -> list[str]:
    """Give each stored copy with values of its own a parameter of its own. Returns warnings."""
    warnings = []
    for job in plan.jobs:
        copies, slots = job.match.copies, {slot.name: slot for slot in job.match.slots}
        distinct: dict[str, torch.Tensor] = {}
        for name in copies if len(copies) > 1 else ():
            same = next(
                (other for other in distinct if have_same_values(copies[other], copies[name])), None
            )
            if same is None and distinct:
                first = next(iter(distinct))
                if shared := [other for other in distinct if slots[other].key == slots[name].key]:
                    raise CheckpointError(
                        f"{shared[0]} and {name} are one module's weight in this model, but the "
                        "checkpoint holds different values for them."
                    )
                warnings.append(
                    f"The config ties {name} to {first}, but {plan.summary.source} holds different "
                    "values for them. Both are kept, untied."
                )
                distinct[name] = untie([slots[name]])
            elif same is None:
                distinct[name] = slots[name].get()
            slots[name].set(distinct[same or name])
    if warnings:
        bridge.forget_ties(model)
    return warnings
