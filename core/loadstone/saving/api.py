"""`save` and `convert`."""

from __future__ import annotations

import dataclasses
import os
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from loadstone.errors import OptionError
from loadstone.execution.clock import Clock
from loadstone.execution.running import ready, timed
from loadstone.files.companions import companions_of
from loadstone.files.opening import weight_files
from loadstone.model.slots import slot_groups
from loadstone.planning.draft import Draft, draft
from loadstone.planning.plan import Report
from loadstone.planning.planner import Work, make_plan
from loadstone.ranks.holding import ranks_of
from loadstone.ranks.team import Team, together
from loadstone.request import make_request
from loadstone.saving import contents
from loadstone.saving.adapters import save_adapters
from loadstone.saving.gathering import gathered
from loadstone.saving.origin import companions_for, origin_of
from loadstone.saving.writer import MAX_SHARD_BYTES, Destination, write_folder
from loadstone.seeding import use_up_seed, with_seed


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    progress: bool | None = None,
) -> None:
    """Write a model, dense or low-bit, as a Hugging Face folder, with its source's tokenizer.

    Whenever this stops, the folder holds the model that it held before or this one, whole. Other
    files in it stay, and it may be the folder that the model was loaded from. Of a model with peft
    adapters, only those are saved.

    Call it on every rank of a model that was loaded with a strategy. The first rank writes, taking
    the others' parts block by block, and all return when it has finished.
    """
    destination = Destination.of(folder, max_shard_bytes)
    if not isinstance(model, nn.Module):
        raise OptionError(f"save needs a torch.nn.Module, not {type(model).__name__}.")
    model = _unwrapped(model)
    with (
        timed(),
        together(ranks_of(model), "saving") as team,
        gathered(team, contents.parts_of(model)) as wholes,
    ):
        if wholes is None:
            return
        if hasattr(model, "peft_config"):
            save_adapters(model, destination.folder, wholes)
        else:
            nodes, outline = contents.of_model(model, wholes), contents.dense_outline(model)
            write_folder(destination, nodes, outline, None, companions_for(model), progress)


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model inside ``torch.compile`` or DDP, whose config would otherwise be lost."""
    children = dict(model.named_children())
    if not isinstance(model, PreTrainedModel) and list(children) in (["module"], ["_orig_mod"]):
        inner = next(iter(children.values()))
        if len(slot_groups(model)) == len(slot_groups(inner)):
            return _unwrapped(inner)
    return model


def convert(
    source: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    **options: Any,
) -> Report:
    """Write what ``save(load(source, **options), folder)`` would, without holding the model."""
    destination = Destination.of(folder, max_shard_bytes)
    request = make_request(source, options={"device": "cpu", "mmap": False, **options})
    if request.merge_lora is False:
        raise OptionError("convert writes one merged model, so merge_lora cannot be False.")
    request = dataclasses.replace(request, merge_lora=True)
    if request.strategies:
        raise OptionError("convert runs in one process: it takes no strategy=.")
    with timed() as clock, with_seed(request, Team([0], 0)) as seeded:
        report = _convert(draft(seeded), destination, clock)
        use_up_seed(request, report)
    return report


def _convert(drafted: Draft, destination: Destination, clock: Clock) -> Report:
    target, request = destination.folder, drafted.request
    homes = {file.path.parent for file in weight_files(drafted.checkpoint).values() if file.path}
    if target.is_dir() and any(home.is_dir() and home.samefile(target) for home in homes):
        raise OptionError(
            f"{target} holds the source, which converting would replace. Choose another folder."
        )

    def whole_plan(each: Draft) -> Work:
        work = make_plan(each)
        if any(job.share.shards for job in work.jobs):
            raise OptionError("A plugin shards this model, and convert writes whole tensors.")
        return work

    work, downloads = ready(drafted, whole_plan, clock, Team([0], 0))
    downloads.finish()
    write_folder(
        destination,
        contents.of_plan(work, drafted.model),
        drafted.model,
        drafted.dtype,
        companions_of(origin_of(drafted)),
        request.progress,
        request.staging_bytes,
    )
    return clock.report(work.plan)
