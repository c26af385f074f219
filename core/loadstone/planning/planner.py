"""The second half of planning: each parameter's region, encoding and bytes, with every check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import get_args

import torch

from loadstone.errors import OptionError, PluginError
from loadstone.files.mapping import Mapper
from loadstone.lazy.encoded import Encoded, as_encoded, columns_last
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.tensor import lazy, node_of
from loadstone.lazy.views import Crop
from loadstone.lowbit.encoding import Encoding, Packing
from loadstone.lowbit.packed import stored_bytes
from loadstone.model import bridge
from loadstone.model.linear import input_dim
from loadstone.model.slots import Slot, slot_groups
from loadstone.param import Param
from loadstone.planning.draft import Draft
from loadstone.planning.matching import Match, check_nothing_is_left_empty, match
from loadstone.planning.plan import Plan, PlanEntry
from loadstone.planning.precision import choose_encodings
from loadstone.plugins.claims import Claim, blaming
from loadstone.quantizer import Dense
from loadstone.request import matches
from loadstone.strategy import ChangeStage, ModelChange, Shard
from loadstone.units import dtype_name


@dataclass(frozen=True)
class Job:
    """One entry of a plan, bound to its slots and its source.

    `source` is the region to read. For a low-bit weight it is `Encoded`, and its
    columns from `first_column` on are kept.
    """

    entry: PlanEntry
    param: Param
    match: Match
    shard: Shard
    source: Node
    packing: Packing | None = None
    first_column: int = 0
    #: The caller's own tensor, if the values go straight into it.
    target: torch.Tensor | None = None

    @property
    def transposed(self) -> bool:
        """Whether a low-bit parameter has its inputs before its outputs, as ``Conv1D`` has."""
        return self.param.input_dim == len(self.param.shape) - 2


@dataclass(frozen=True)
class Work:
    plan: Plan
    jobs: list[Job]
    changes: list[Claim[ModelChange]]


def make_plan(draft: Draft) -> Work:
    request, model = draft.request, draft.model
    changes = _changes(draft)
    matching = match(draft)
    dtype_of = _dtypes(draft)
    params = [_param(each.slots, dtype_of(each.slots[0])) for each in matching.matches]
    check_nothing_is_left_empty(model, (s for each in matching.matches for s in each.slots))
    for pattern in request.freeze:
        if not any(matches(name, [pattern]) for p in params for name in (p.name, *p.tied)):
            raise OptionError(f"freeze has {pattern!r}, which matches no parameter.")
    choices, notes = choose_encodings(draft, params, [each.source for each in matching.matches])
    # A low-bit model must compute the same bits once saved, wherever its tensors then lie.
    low_bit = any(isinstance(choice, Encoding) for choice in choices)
    mapper = Mapper(draft.request.mmap if draft.backend.device.type == "cpu" else False, low_bit)
    jobs = [
        _job(draft, mapper, *each) for each in zip(params, matching.matches, choices, strict=True)
    ]
    computed = [_computed(slots) for slots in slot_groups(model, saved=False)]
    plan = Plan(
        source=draft.checkpoint.name,
        format=draft.checkpoint.format,
        layout=draft.reading.layout.answer.name,
        model_class=type(model).__name__,
        device=str(draft.backend.device),
        dtype=dtype_name(draft.dtype),
        rank=request.rank,
        world_size=request.world_size,
        entries=(*(job.entry for job in jobs), *computed),
        changes=tuple(claim.answer.name for claim in changes),
        unused=tuple(matching.unused),
        warnings=(*matching.warnings, *notes),
        staging_bytes=0 if all(job.entry.mapped for job in jobs) else request.staging_bytes,
    )
    return Work(plan, jobs, changes)


def _changes(draft: Draft) -> list[Claim[ModelChange]]:
    changes = draft.plugins.wrap_model(draft.model, draft.backend, draft.request)
    changes += [Claim("'lora'", draft.lora.change)] if draft.lora.change else []
    for strategy in draft.request.strategies:
        name = strategy if isinstance(strategy, str) else getattr(strategy, "name", strategy)
        providers = sorted({c.plugin for c in changes if c.answer.strategy == name})
        if not providers:
            raise OptionError(
                f"No installed plugin provides the strategy {name!r}.{draft.plugins.failures()}"
            )
        if len(providers) > 1:
            raise PluginError(f"{' and '.join(providers)} each claim the strategy {name!r}.")
    return sorted(changes, key=lambda claim: get_args(ChangeStage).index(claim.answer.stage))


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


def _sharded(
    draft: Draft, param: Param, source: Node, encoding: Encoding | None
) -> tuple[Shard, Node]:
    claim = draft.plugins.shard_param(param, encoding, draft.model, draft.request)
    if claim is None:
        return Shard(Region.whole(param.shape)), source
    shard = claim.answer
    with blaming(claim.plugin, f"sharding {param.name}"):
        source = source if shard.view is None else node_of(shard.view(lazy(source)))
        if not shard.region.fits(source.shape):
            raise ValueError(f"region {shard.region} is outside the shape {list(source.shape)}")
        if encoding is not None and param.input_dim is not None:
            edges = set(shard.region.bounds[param.input_dim]) - {source.shape[param.input_dim]}
            if any(edge % encoding.column_unit for edge in edges):
                raise ValueError(f"region {shard.region} cuts a group of {encoding.name}")
    return shard, source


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


def _job(
    draft: Draft, mapper: Mapper, param: Param, match: Match, choice: Encoding | Dense | None
) -> Job:
    encoding = choice if isinstance(choice, Encoding) else None
    shard, whole = _sharded(draft, param, match.source, encoding)
    kept = read = shard.region
    source, packing, first_column = _cropped(whole, kept), None, 0
    memory = kept.numel * param.dtype.itemsize
    if encoding is not None and (dim := param.input_dim) is not None:
        source, read = _low_bit_source(whole, kept, dim, encoding)
        first_column = kept.bounds[dim][0] - read.bounds[dim][0]
        packing = draft.backend.packing(encoding, source.shape[-2], kept.shape[dim])
        memory = stored_bytes(packing, source.shape[:-2])
    notes = (draft.lora.notes[slot.name] for slot in match.slots if slot.name in draft.lora.notes)
    own = match.slots[0].get()
    same = (own.shape, own.dtype, own.device) == (kept.shape, param.dtype, draft.backend.device)
    target = own.detach() if draft.given and same and packing is None else None
    entry = PlanEntry(
        name=param.name,
        tied=param.tied,
        shape=param.shape,
        dtype=dtype_name(param.dtype),
        origin=match.origin,
        sources=whole.leaf_names(),
        steps=(*draft.adapted.history.steps_behind(match.source), *dict.fromkeys(notes)),
        region=kept,
        region_read=read,
        encoding=encoding.name if encoding else None,
        kernel=(packing.kernel or "dequantize") if packing else None,
        compute_dtype=dtype_name(packing.compute_dtype or param.dtype) if packing else None,
        dense_reason=choice.reason if isinstance(choice, Dense) else None,
        mapped=target is None and source.dtype == param.dtype and mapper.claim(source),
        read_bytes=whole.cost(read).needed,
        memory_bytes=memory,
        unsplit_bytes=whole.unsplit_bytes(),
    )
    return Job(entry, param, match, shard, source, packing, first_column, target)


def _computed(slots: tuple[Slot, ...]) -> PlanEntry:
    tensor = slots[0].get()
    return PlanEntry(
        name=slots[0].name,
        tied=tuple(slot.name for slot in slots[1:]),
        shape=tuple(tensor.shape),
        dtype=dtype_name(tensor.dtype),
        origin="computed",
        region=Region.whole(tensor.shape),
        region_read=Region.whole(tensor.shape),
        memory_bytes=tensor.nbytes,
    )
