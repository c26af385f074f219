"""The public functions: one pipeline, stopped at different points."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import nn

from loadstone.checkpoint import Checkpoint
from loadstone.distributing import from_itself, staying_offloaded, staying_put
from loadstone.errors import LoadstoneError, OptionError
from loadstone.execution.assembly import assemble
from loadstone.execution.clock import Clock
from loadstone.execution.running import attach_report, ready, report_of, timed
from loadstone.files.opening import open_source
from loadstone.lazy.tensor import LazyTensor, realised
from loadstone.model import bridge
from loadstone.model.overrides import as_the_class_loads
from loadstone.planning.configuring import has_config
from loadstone.planning.draft import Draft, draft
from loadstone.planning.memory import check_memory
from loadstone.planning.plan import Plan, Report
from loadstone.planning.planner import Work, make_plan
from loadstone.planning.reading import Reading
from loadstone.plugins.manager import PluginManager, manager_for
from loadstone.ranks.agreement import agree, options_of
from loadstone.ranks.drafting import from_the_source
from loadstone.ranks.groups import members, on_this_rank, start_group
from loadstone.ranks.holding import record_ranks
from loadstone.ranks.team import Team, together
from loadstone.request import (
    LOAD_OPTIONS,
    PLAN_OPTIONS,
    SOURCE_OPTIONS,
    LoadRequest,
    make_request,
    takes_options,
)
from loadstone.saving.origin import origin_of_load, remember
from loadstone.seeding import use_up_seed, with_seed

M = TypeVar("M", bound=nn.Module)
_Drafting = Callable[[LoadRequest, PluginManager, Team], AbstractContextManager[Draft]]


@takes_options(LoadRequest, LOAD_OPTIONS)
def load(request: LoadRequest) -> Any:
    """Load a checkpoint, and return an ordinary ``torch.nn.Module`` in eval mode.

    Every check that headers and configs allow is made before a weight is downloaded or read.

    Args:
        source: a Hub id, a folder, a file, a glob or a URL.
        device: ``"auto"``, a name such as ``"cpu"``, or a ``torch.device``.
        dtype: ``"auto"`` for the checkpoint's, a ``torch.dtype``, or its name.
        quantize: ``"int4"``, ``"int8"``, or a `Quantization`.
        strategy: how a plugin splits the model over ranks: a name, its options, or a list.
        lora: a peft adapter's id or path, a `Lora`, a peft config for a new adapter, or a list.
        merge_lora: None merges where nothing is lost; True merges or refuses; False attaches, and
            returns a ``PeftModel``.
        layout: the layout's name; detected when None.
        checkpoint_sharding: how several files share the tensors, if that is ambiguous: whole
            tensors (``"layer"``), or one file for each rank (``"tp"``, ``"fsdp"``).
        model_class: a model class, an Auto class, or the name of one; by default the config's.
        model_kwargs: further arguments for that class.
        config: a config, its id or path, or a dict of overrides.
        attn_implementation: as in transformers.
        weights: False gives initial weights, and reads no weight file.
        seed: for every value that is freshly initialised; by default they follow torch's seed.
        allow_missing: globs of parameters that may be initialised if absent or of another shape.
        freeze: globs of parameters that do not train.
        mmap: map unchanged tensors from their files: ``"auto"`` only where nothing rewrites them in
            place (the Hub cache, read-only mounts), True wherever possible, False never.
        staging_bytes: the memory that blocks in flight may take.
        check_memory: False loads a model that seems not to fit the memory, or its own files.
        progress: whether to show a bar; by default, if standard error is a terminal.
        plugins: objects to add to the installed plugins, or a `PluginManager` to replace them.
        revision, subfolder, cache_dir, token, local_files_only: as in ``huggingface_hub``.
        trust_remote_code: whether Python files that come with the checkpoint may run.

    Raises:
        LoadstoneError: naming the file, tensor or option at fault.
    """
    with timed() as clock:
        return _run(request, partial(from_the_source, None), clock).eval()


@takes_options(LoadRequest, PLAN_OPTIONS)
def plan(request: LoadRequest) -> Plan:
    """What `load` would do with the same options, from headers alone.

    ``world_size=`` and ``rank=`` choose whose plan it is; no process group is needed.
    """
    with timed():
        return make_plan(draft(dataclasses.replace(request, headers_only=True))).plan


def load_into(module: M, source: str | os.PathLike[str], **options: Any) -> M:
    """Fill a module that is already built, on the meta device or not, with `load`'s options.

    Real parameters are filled in place, and with ``dtype="auto"`` each keeps its dtype. Those in
    ``allow_missing`` keep their values, and none becomes low-bit without ``quantize=``. Returns the
    module, or the wrapper that a plugin made.
    """
    request = staying_offloaded(make_request(source, options=options), module)
    with timed() as clock:
        return cast(M, _run(request, partial(from_the_source, module), clock))


def distribute(model: M, strategy: object, **options: Any) -> M:
    """Apply a strategy, as `load` takes it, to a model that is already built.

    Call it on every rank. The model is changed in place, and keeps its training mode and what is
    frozen. Its parameters are new objects, so make the optimizer afterwards. Where ranks differ,
    the first one's values count, and the others may have theirs on the meta device.

    It takes `load`'s ``device``, ``staging_bytes``, ``check_memory``, ``progress`` and ``plugins``.
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"distribute needs a torch.nn.Module, not {type(model).__name__}.")
    known = ("strategy", "device", "staging_bytes", "check_memory", "progress", "plugins")
    request = make_request("the model", known=known, options={"strategy": strategy, **options})
    if not request.strategies:
        raise OptionError("distribute needs a strategy, such as 'fsdp'.")
    with timed() as clock:
        return cast(M, _run(staying_put(request, model), partial(from_itself, model), clock))


def open_checkpoint(source: str | os.PathLike[str], **options: Any) -> Checkpoint:
    """A checkpoint's lazy tensors under the files' own names. Only headers are read.

    It takes those of `load`'s options that find a source.
    """
    request = make_request(source, known=SOURCE_OPTIONS, options=options)
    return open_source(request, manager_for(request.plugins))


def adapt(tensors: Mapping[str, torch.Tensor], **options: Any) -> dict[str, torch.Tensor]:
    """Run a layout's steps, giving the names and shapes that the model has.

    Lazy tensors stay lazy, and ordinary ones give ordinary ones. It takes `load`'s ``layout``,
    ``config``, ``model_class`` and ``plugins``. Steps that need a config do nothing, or refuse,
    if there is none.
    """
    known = (
        "layout",
        "config",
        "model_class",
        "model_kwargs",
        "trust_remote_code",
        *SOURCE_OPTIONS,
    )
    request = make_request("the state dict", known=known, options=options)
    if isinstance(tensors, Checkpoint):
        checkpoint = tensors
    elif isinstance(tensors, Mapping) and all(map(torch.is_tensor, tensors.values())):
        checkpoint = Checkpoint(tensors, name="the state dict")
    else:
        raise OptionError("adapt needs a flat mapping from names to tensors.")
    with timed():
        reading = Reading(checkpoint, request, manager_for(request.plugins))
        if request.model_class is not None or has_config(request, reading):
            adapted = draft(request, checkpoint=checkpoint).adapted.tensors
        else:
            adapted = reading.adapt(None, None).tensors
        if any(isinstance(tensor, LazyTensor) for tensor in tensors.values()):
            return dict(adapted)
        return {name: realised(tensor) for name, tensor in adapted.items()}


def report(model: nn.Module) -> Report:
    """The plan that loaded `model`, with timings and the tensors that were left unused."""
    found = report_of(model) if isinstance(model, nn.Module) else None
    if found is None:
        raise LoadstoneError(f"This {type(model).__name__} was not loaded by Loadstone.")
    return found


def _checked_plan(draft: Draft) -> Work:
    work = make_plan(draft)
    if draft.request.check_memory:
        held = sum(job.entry.memory_bytes for job in work.jobs if job.target is not None)
        offloaded = sum(job.entry.memory_bytes for job in work.jobs if job.share.offloaded)
        check_memory(work.plan, draft.backend, held, offloaded)
    return work


def _run(request: LoadRequest, drafting: _Drafting, clock: Clock) -> nn.Module:
    request = on_this_rank(request)
    plugins, ranks = manager_for(request.plugins), members(request)
    if len(ranks) > 1:
        start_group(plugins.select_device(request))
    with together(ranks, "loading") as team:
        agree(team, lambda: options_of(request, plugins))
        with with_seed(request, team) as seeded:
            fill = partial(_filled, request, team, clock)
            return _loaded(seeded, lambda each: drafting(each, plugins, team), fill)


def _loaded(
    request: LoadRequest,
    draft_of: Callable[[LoadRequest], AbstractContextManager[Draft]],
    fill: Callable[[Draft], nn.Module],
) -> nn.Module:
    """Draft and fill. A class with a ``from_pretrained`` of its own may ask for another draft."""
    models: list[nn.Module] = []

    def load(changes: Mapping[str, Any]) -> nn.Module:
        changed = dataclasses.replace(request, **changes)
        with draft_of(changed) if changes else nullcontext(first) as final:
            models[:] = final.model, fill(final)
        return final.model

    with draft_of(request) as first:
        if first.given or not request.weights:
            return fill(first)
        result = as_the_class_loads(first.model, first.checkpoint, first.request, load)
    inner, outer = models
    if result is not inner and outer is not inner:
        raise OptionError(
            f"{type(inner).__name__}.from_pretrained wraps the model, and so would these options. "
            "Load it with no strategy and no attached adapter."
        )
    return outer if result is inner else result


def _filled(request: LoadRequest, team: Team, clock: Clock, drafted: Draft) -> nn.Module:
    work, downloads = ready(drafted, _checked_plan, clock, team)
    use_up_seed(request, work.plan)
    origin = (
        origin_of_load(drafted) if team.rank == team.leader and not drafted.own_values else None
    )
    model = assemble(drafted, work, downloads, team)
    ran = dataclasses.replace(work.plan, notes=(*work.plan.notes, *drafted.notes))
    attach_report(drafted.model, clock.report(ran))
    if drafted.record_base is not None:
        drafted.record_base()
    if origin is not None:
        remember(drafted, origin)
    if request.strategies:
        record_ranks(drafted.model, team.ranks)
    if any(job.share.shards for job in work.jobs):
        bridge.mark_split(model)
    return model if drafted.given else model.eval()
