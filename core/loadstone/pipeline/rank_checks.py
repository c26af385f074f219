"""What ranks compare, to be sure that all of them are loading the same model."""

from __future__ import annotations

import re

import torch

from loadstone.base.request import LoadRequest
from loadstone.lazy.region import blocks
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.planner import BoundPlan
from loadstone.plugins.manager import PluginManager

# Not the source, the cache or the device, which may rightly differ between machines.
_OPTIONS = (
    "dtype",
    "quantization",
    "strategies",
    "merge_lora",
    "layout",
    "model_class",
    "attn_implementation",
    "weights",
    "seed",
    "allow_missing",
    "freeze",
)
_SAMPLED_TENSORS = 8
_SAMPLED_ELEMENTS = 1024


def option_facts(request: LoadRequest, plugins: PluginManager) -> dict[str, object]:
    active = sorted(info.name for info in plugins.plugins if info.status == "active")
    facts: dict[str, object] = {f"the plugin {name!r}": "active" for name in active}
    return facts | {f"their {option}": getattr(request, option) for option in _OPTIONS}


def plan_facts(inputs: LoadInputs, plan: BoundPlan) -> dict[str, object]:
    summary = plan.summary
    facts: dict[str, object] = {
        "their kind of device": inputs.backend.name,
        "their class": summary.model_class,
        "their changes": (*summary.changes, *summary.notes),
    }
    for key, value in sorted(inputs.config.to_dict().items()) if inputs.config else ():
        if key != "_name_or_path":
            facts[f"the config's {key}"] = re.sub(r"'_name_or_path': '.*?'", "", str(value))
    for entry in summary.entries:
        facts[entry.name] = f"{entry.encoding or entry.dtype} {list(entry.shape)} {entry.origin}"
        facts[f"the steps for {entry.name}"] = entry.steps
    return facts


def sample_values(plan: BoundPlan, with_buffers: bool) -> dict[str, object]:
    """A few values, which tell apart two checkpoints of one architecture, or two adapters.

    The buffers of a live source may rightly differ, since each rank's follow its own batches.
    """
    cheap = [job for job in plan.jobs if not job.match.source.unsplit_bytes()]
    cheap = [job for job in cheap if job.match.source.nbytes]
    if not with_buffers:
        cheap = [job for job in cheap if not job.param.is_buffer]
    changed = [job for job in cheap if job.entry.steps or job.entry.origin == "adapter"]
    facts: dict[str, object] = {}
    for jobs in (cheap, changed):
        for job in jobs[:: len(jobs) // _SAMPLED_TENSORS + 1]:
            source = job.match.source
            values = source.read(next(blocks(source.shape, _SAMPLED_ELEMENTS)))
            # Rounded, since a merged adapter's last bits may depend on the processor.
            total = values.to(torch.complex128).abs().nansum().item()
            facts[f"the values of {job.param.name}"] = f"a sample sums to {total:.5g}"
    return facts
