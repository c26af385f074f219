"""The second half of planning: each parameter's region, encoding and bytes, with every check."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import get_args

import torch
from torch import nn

from loadstone.errors import OptionError, PluginError
from loadstone.files.mapping import Mapper
from loadstone.lazy.encoded import Encoded, as_encoded, columns_last
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.views import Crop
from loadstone.lora.unloaded import Attached
from loadstone.lowbit.encoding import Encoding, Packing
from loadstone.lowbit.module import Held
from loadstone.lowbit.packed import stored_bytes
from loadstone.model import bridge
from loadstone.model.linear import input_dim
from loadstone.model.slots import Slot, slot_groups
from loadstone.param import Param
from loadstone.planning.draft import Draft
from loadstone.planning.matching import Match, check_nothing_is_left_empty, match
from loadstone.planning.plan import Plan, PlanEntry
from loadstone.planning.precision import choose_encodings
from loadstone.planning.sharding import Share, share_of
from loadstone.plugins.claims import Claim
from loadstone.quantizer import Dense
from loadstone.request import matches
from loadstone.strategy import ChangeStage, ModelChange
from loadstone.units import dtype_name

_FIRST_PARTY = {"tp": "tp", "fsdp": "fsdp", "hsdp": "fsdp", "ddp": "fsdp"}


@dataclass(frozen=True)
class Job:
    """One entry of a plan, bound to its slots and its source.

    `source` is the region to read. For a low-bit weight it is `Encoded`, and its
    columns from `first_column` on are kept.
    """

    entry: PlanEntry
    param: Param
    match: Match
    share: Share
    source: Node
    packing: Packing | None = None
    first_column: int = 0
    #: How the module computes with a low-bit weight, of which `packing` may store only some rows.
    held: Held | None = None
    #: The caller's own tensor, if the values go straight into it.
    target: torch.Tensor | None = None


@dataclass(frozen=True)
class Work:
    plan: Plan
    jobs: list[Job]
    changes: list[Claim[ModelChange]]


def make_plan(draft: Draft) -> Work:
    request, model = draft.request, draft.model
    matching = match(draft)
    found, dtype_of = matching.matches, _dtypes(draft)
    params = [_param(each.slots, dtype_of(each.slots[0])) for each in found]
    for pattern in request.freeze:
        if not any(matches(name, [pattern]) for p in params for name in (p.name, *p.tied)):
            raise OptionError(f"freeze has {pattern!r}, which matches no parameter.")
    choices, notes = choose_encodings(draft, params, [each.source for each in found])
    params = [
        dataclasses.replace(param, encoding=choice) if isinstance(choice, Encoding) else param
        for param, choice in zip(params, choices, strict=True)
    ]
    wrapped = model
    if draft.lora.early is not None:
        wrapped = draft.lora.early.result.model
        found = _with_adapters(found, draft.lora.early.result)
        params += [_param(m.slots, m.slots[0].get().dtype) for m in found[len(params) :]]
    check_nothing_is_left_empty(wrapped, (slot for each in found for slot in each.slots))
    try:
        changes = _changes(draft, wrapped, params)
        shares = [share_of(draft, wrapped, p, m.source) for p, m in zip(params, found, strict=True)]
    finally:
        draft.plugins._forget(wrapped)
    # A low-bit model must compute the same bits once saved, wherever its tensors then lie.
    low_bit = any(param.encoding for param in params)
    on_cpu = draft.backend.device.type == "cpu" and not draft.backend.offloads
    mapper = Mapper(draft.request.mmap if on_cpu else False, low_bit)
    jobs = [
        _job(draft, mapper, *each) for each in itertools.zip_longest(params, found, shares, choices)
    ]
    computed = [_computed(slots) for slots in slot_groups(model, saved=False)]
    # torch has only a placeholder for a device whose extension is not installed.
    unnamed = draft.backend.offloads or draft.backend.device.type == "privateuseone"
    plan = Plan(
        source=draft.checkpoint.name,
        format=draft.checkpoint.format,
        layout=draft.reading.layout.answer.name,
        model_class=type(model).__name__,
        device=draft.backend.name if unnamed else str(draft.backend.device),
        dtype=dtype_name(draft.dtype),
        rank=request.rank,
        world_size=request.world_size,
        entries=(*(job.entry for job in jobs), *computed),
        changes=tuple(claim.answer.name for claim in changes),
        notes=tuple(note for claim in changes for note in claim.answer.notes),
        unused=tuple(matching.unused),
        warnings=(*matching.warnings, *notes),
        staging_bytes=0 if all(job.entry.mapped for job in jobs) else request.staging_bytes,
        mappable_bytes=mapper.declined_bytes,
    )
    return Work(plan, jobs, changes)


def _with_adapters(found: list[Match], attached: Attached) -> list[Match]:
    base = [
        dataclasses.replace(each, source=attached.replaced.get(each.slots[0].place, each.source))
        for each in found
    ]
    sources = {slot.place: each.source for each in base for slot in each.slots}
    return base + [
        Match(slots, sources[source.place] if isinstance(source, Slot) else source, "adapter", {})
        for slots, source in attached.added
    ]


def _changes(draft: Draft, model: nn.Module, params: list[Param]) -> list[Claim[ModelChange]]:
    changes = [Claim("'lora'", draft.lora.change)] if draft.lora.change else []
    changes += draft.plugins.wrap_model(model, draft.backend, draft.request, params)
    for strategy in draft.request.strategies:
        name = strategy if isinstance(strategy, str) else getattr(strategy, "name", strategy)
        providers = sorted({c.plugin for c in changes if c.answer.strategy == name})
        if not providers:
            raise OptionError(
                f"No installed plugin provides the strategy {name!r}.{_how_to_get(name)}"
                f"{draft.plugins.failures()}"
            )
        if len(providers) > 1:
            raise PluginError(f"{' and '.join(providers)} each claim the strategy {name!r}.")
    return sorted(changes, key=lambda claim: get_args(ChangeStage).index(claim.answer.stage))


def _how_to_get(strategy: object) -> str:
    if str(strategy) not in _FIRST_PARTY:
        return f" Loadstone's own plugins provide {', '.join(_FIRST_PARTY)}."
    return f" In a clone of Loadstone, run `pip install ./plugins/{_FIRST_PARTY[str(strategy)]}`."


def _dtypes(draft: Draft) -> Callable[[Slot], torch.dtype]:
    """Each slot keeps the dtype that it was built in, unless an option or the class says not."""
    keeps_its_own = draft.given and draft.request.dtype == "auto"
    in_fp32 = bridge.kept_in_fp32(draft.model, draft.dtype)

    def dtype_of(slot: Slot) -> torch.dtype:
        tensor = slot.get()
        if keeps_its_own or not tensor.is_floating_point():
            return tensor.dtype
        if in_fp32(slot.name):
            return torch.float32
        return draft.dtype if draft.given else tensor.dtype

    return dtype_of


def _param(slots: tuple[Slot, ...], dtype: torch.dtype) -> Param:
    slot, tensor = slots[0], slots[0].get()
    return Param(
        name=slot.name,
        shape=tuple(tensor.shape),
        dtype=dtype,
        module=slot.module,
        attribute=slot.attribute,
        tied=tuple(other.name for other in slots[1:]),
        is_buffer=slot.is_buffer,
        input_dim=input_dim(slot.module, slot.attribute),
    )


def _low_bit_source(
    whole: Node, kept: Region, dim: int, encoding: Encoding
) -> tuple[Encoded, Region]:
    """What to read for a low-bit weight, with one row for each output, and its region."""
    rows = kept.along(dim, 0, whole.shape[dim])
    stored = as_encoded(Crop(whole, rows))
    if stored is not None and (stored[0].encoding, stored[1]) == (encoding, dim):
        return stored[0], rows
    read = kept.along(dim, *encoding.columns_to_read(*kept.bounds[dim], whole.shape[dim]))
    return Encoded.of_dense(encoding, columns_last(_cropped(whole, read), dim)), read


def _cropped(whole: Node, region: Region) -> Node:
    return whole if region.shape == whole.shape else Crop(whole, region)


def stored_as_held(source: Node, packing: Packing | None) -> list[Node]:
    """What each tensor of a slot is a copy of. Nothing, if a low-bit weight must be packed."""
    if packing is None:
        return [source]
    assert isinstance(source, Encoded)
    return source.tensors_of(packing)


def _job(
    draft: Draft,
    mapper: Mapper,
    param: Param,
    match: Match,
    share: Share,
    choice: Encoding | Dense | None,
) -> Job:
    encoding, whole = param.encoding, share.source
    kept = read = share.kept
    source, packing, held, first_column = _cropped(whole, kept), None, None, 0
    memory = kept.numel * param.dtype.itemsize
    if encoding is not None and (dim := param.input_dim) is not None:
        source, read = _low_bit_source(whole, kept, dim, encoding)
        first_column = kept.bounds[dim][0] - read.bounds[dim][0]
        # A kernel's layout interleaves rows, so ranks could not put their rows together.
        pack = encoding.canonical if share.gathered else partial(draft.backend.packing, encoding)
        *stack, rows = (size for each, size in enumerate(share.shape) if each != dim)
        transposed = dim == len(param.shape) - 2
        held = Held(pack(rows, kept.shape[dim]), param.dtype, transposed, tuple(stack))
        packing = pack(source.shape[-2], kept.shape[dim]) if share.gathered else held.packing
        memory = stored_bytes(packing, source.shape[:-2])
    notes = (draft.lora.notes[slot.name] for slot in match.slots if slot.name in draft.lora.notes)
    own = match.slots[0].get()
    same = (own.shape, own.dtype, own.device) == (kept.shape, param.dtype, draft.backend.device)
    target = own.detach() if draft.given and same and not (packing or share.shards) else None
    unchanged = target is None and (packing is not None or source.dtype == param.dtype)
    entry = PlanEntry(
        name=param.name,
        tied=param.tied,
        shape=param.shape,
        dtype=dtype_name(param.dtype),
        origin=match.origin,
        sources=whole.leaf_names(),
        steps=(*draft.adapted.history.steps_behind(match.source), *dict.fromkeys(notes)),
        region=share.in_whole(kept, param.shape),
        held_shape=kept.shape,
        shard=", ".join(shard.note for shard in share.shards if shard.note) or None,
        region_read=share.in_whole(read, param.shape),
        encoding=encoding.name if encoding else None,
        kernel=(packing.kernel or "dequantize") if packing else None,
        compute_dtype=dtype_name(packing.compute_dtype or param.dtype) if packing else None,
        dense_reason=choice.reason if isinstance(choice, Dense) else None,
        mapped=unchanged and mapper.claim(stored_as_held(source, packing)),
        read_bytes=whole.cost(read).needed,
        memory_bytes=memory,
        unsplit_bytes=whole.unsplit_bytes(),
    )
    return Job(entry, param, match, share, source, packing, first_column, held, target)


def _computed(slots: tuple[Slot, ...]) -> PlanEntry:
    tensor = slots[0].get()
    return PlanEntry(
        name=slots[0].name,
        tied=tuple(slot.name for slot in slots[1:]),
        shape=tuple(tensor.shape),
        dtype=dtype_name(tensor.dtype),
        origin="computed",
        region=Region.whole(tensor.shape),
        held_shape=tuple(tensor.shape),
        region_read=Region.whole(tensor.shape),
        memory_bytes=tensor.nbytes,
    )
