"""Checking that all ranks are loading the same thing."""

from __future__ import annotations

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

from loadstone.errors import RankError, listing
from loadstone.lazy.region import blocks
from loadstone.planning.draft import Draft
from loadstone.planning.planner import Work
from loadstone.plugins.manager import PluginManager
from loadstone.ranks.team import Team
from loadstone.request import LoadRequest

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


def agree(team: Team, facts: Callable[[], Mapping[str, object]]) -> None:
    """Raise on every rank, naming the first of the facts on which they differ."""
    if len(team.ranks) == 1:
        return
    texts = {name: re.sub(r" at 0x\w+", "", str(value)) for name, value in facts().items()}
    if len(set(team.exchange(_digest(texts)).values())) == 1:
        return
    told = team.exchange(texts)
    for name in dict.fromkeys(name for each in told.values() for name in each):
        sides = defaultdict(list)
        for rank, each in told.items():
            sides[each.get(name, "nothing")].append(str(rank))
        if len(sides) > 1:
            has = "; ".join(f"rank {listing(ranks, 4)}: {text}" for text, ranks in sides.items())
            raise RankError(f"The ranks differ in {name} ({has}). All must load the same model.")


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def options_of(request: LoadRequest, plugins: PluginManager) -> dict[str, object]:
    active = sorted(info.name for info in plugins.plugins if info.status == "active")
    facts: dict[str, object] = {f"the plugin {name!r}": "active" for name in active}
    return facts | {f"their {option}": getattr(request, option) for option in _OPTIONS}


def plan_of(draft: Draft, work: Work) -> dict[str, object]:
    plan = work.plan
    facts: dict[str, object] = {
        "their kind of device": draft.backend.name,
        "their class": plan.model_class,
        "their changes": (*plan.changes, *plan.notes),
    }
    for key, value in sorted(draft.config.to_dict().items()) if draft.config else ():
        if key != "_name_or_path":
            facts[f"the config's {key}"] = re.sub(r"'_name_or_path': '.*?'", "", str(value))
    for entry in plan.entries:
        facts[entry.name] = f"{entry.encoding or entry.dtype} {list(entry.shape)} {entry.origin}"
        facts[f"the steps for {entry.name}"] = entry.steps
    return facts


def samples_of(work: Work) -> dict[str, object]:
    """A few values, which tell apart two checkpoints of one architecture, or two adapters."""
    cheap = [job for job in work.jobs if not job.match.source.unsplit_bytes()]
    cheap = [job for job in cheap if job.match.source.nbytes]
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
