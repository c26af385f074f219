"""`save` and `convert`."""

from __future__ import annotations

import dataclasses
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from loadstone.errors import CheckpointError, OptionError
from loadstone.execution.checksums import check_origin
from loadstone.execution.clock import Clock
from loadstone.execution.downloads import checkpoints_of
from loadstone.execution.running import ready, timed
from loadstone.files.opening import weight_files
from loadstone.files.tokenizers import is_preprocessor
from loadstone.planning.draft import Draft, draft
from loadstone.planning.plan import Report
from loadstone.planning.planner import Work, make_plan
from loadstone.ranks.holding import ranks_of
from loadstone.ranks.team import Team, together
from loadstone.request import make_request
from loadstone.saving import contents
from loadstone.saving.adapters import save_adapters
from loadstone.saving.gathering import gathered
from loadstone.saving.origin import local_folder, origin_of, origin_of_load
from loadstone.saving.target import holds_a_model
from loadstone.saving.wrappers import unwrapped
from loadstone.saving.writer import MAX_SHARD_BYTES, Destination, WholeModel, write_folder
from loadstone.seeding import use_up_seed, with_seed
from loadstone.units import dtype_name


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    progress: bool | None = None,
) -> None:
    """Write a model, dense or low-bit, as a Hugging Face folder, with all else of its source.

    That is the tokenizer and the other files as they were at the load, the tensors that the class
    ignores, and the source's own config fields and tensor names.

    Whenever this stops, the folder holds the model that it held before or this one, whole. Other
    files in it stay, and it may be the folder that the model was loaded from. Of a model with peft
    adapters, only those are saved.

    Call it on every rank of a model that was loaded with a strategy. The first rank writes, taking
    the others' parts block by block, and all return when it has finished.
    """
    destination = Destination.of(folder, max_shard_bytes)
    if not isinstance(model, nn.Module):
        raise OptionError(f"save needs a torch.nn.Module, not {type(model).__name__}.")
    contents.reshard(model)
    ranks, model = ranks_of(model), unwrapped(model)
    with (
        timed(),
        together(ranks, "saving") as team,
        gathered(team, contents.parts_of(model)) as wholes,
    ):
        if wholes is None:
            return
        if hasattr(model, "peft_config"):
            save_adapters(model, destination.folder, wholes)
        else:
            check_origin(model)
            tensors, origin = contents.of_model(model, wholes), origin_of(model)
            whole = WholeModel(tensors, contents.dense_outline(model), None, origin, origin.files())
            write_folder(destination, whole, progress)


def convert(
    source: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    **options: Any,
) -> Report:
    """Write what ``save(load(source, **options), folder)`` would, without holding the model.

    Unless ``dtype=`` is given, each tensor keeps the dtype that it is stored in.
    """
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
    _refuse_inputs(drafted, destination.folder)
    request, origin = drafted.request, origin_of_load(drafted)

    def whole_plan(each: Draft) -> Work:
        work = make_plan(each)
        if any(job.share.shards for job in work.jobs):
            raise OptionError("A plugin shards this model, and convert writes whole tensors.")
        return work

    work, downloads = ready(drafted, whole_plan, clock, Team([0], 0))
    files = origin.files(with_adapter=not drafted.lora.adapters)
    if needed := [
        why for name, why in files.absent.items() if is_preprocessor(name) or name in files.damaged
    ]:
        raise CheckpointError(needed[0])
    downloads.finish()
    whole = WholeModel(contents.of_plan(work, drafted), drafted.model, drafted.dtype, origin, files)
    warnings = write_folder(
        destination, whole, request.progress, request.staging_bytes, checkpoints_of(drafted)
    )
    dtypes = {job.param.name: contents.written_dtype(job, drafted) for job in work.jobs}
    entries = tuple(
        dataclasses.replace(entry, dtype=dtype_name(dtypes[entry.name]))
        if entry.name in dtypes
        else entry
        for entry in work.plan.entries
    )
    warned = (*work.plan.warnings, *warnings)
    return clock.report(dataclasses.replace(work.plan, entries=entries, warnings=warned))


def _refuse_inputs(drafted: Draft, target: Path) -> None:
    files = weight_files(drafted.checkpoint).values()
    homes = {file.path.parent: "the source" for file in files if file.path}
    for adapter in drafted.lora.adapters:
        if adapter.checkpoint and (home := local_folder(adapter.checkpoint)):
            homes.setdefault(home, "the adapter")
    if isinstance(config := drafted.request.config, str | os.PathLike):
        with suppress(OSError):  # It may be a Hub id, or a file.
            homes |= {Path(config): "the model of config="} if holds_a_model(Path(config)) else {}
    for home, what in homes.items():
        if target.is_dir() and home.is_dir() and home.samefile(target):
            raise OptionError(
                f"{target} holds {what}, which converting would replace. Choose another folder."
            )
