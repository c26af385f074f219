"""The second half of planning: each parameter's region, encoding and bytes, with every check."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import nn

from loadstone.base.errors import OptionError, PluginError
from loadstone.base.request import matches_glob
from loadstone.base.units import dtype_name
from loadstone.execution.mapping import MmapPolicy
from loadstone.lazy.encoded import Encoded, as_encoded, columns_last
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.views import Crop
from loadstone.lora.meta_attachment import Attached
from loadstone.lowbit.encoding import Encoding, Packing
from loadstone.lowbit.module import Held
from loadstone.lowbit.packed import stored_bytes
from loadstone.lowbit.stack import StackEncoding, pack_matrices
from loadstone.model import bridge
from loadstone.model.linear import input_dim, is_embedding
from loadstone.model.slots import Slot, tied_slots
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.matching import Match, check_nothing_is_left_empty, match
from loadstone.planning.plan import Plan, PlanEntry
from loadstone.planning.precision import choose_encodings
from loadstone.planning.sharding import ShardSpec, shard_spec
from loadstone.plugins.claims import Claim
from loadstone.plugins.param import Param
from loadstone.plugins.quantizer import Dense
from loadstone.plugins.strategy import ChangeStage, ModelChange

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
    spec: ShardSpec
    source: Node
    device: torch.device
    packing: Packing | None = None
    first_column: int = 0
    #: How the module computes with a low-bit weight, of which `packing` may store only some rows.
    held: Held | None = None
    #: The caller's own tensor, if the values go straight into it.
    target: torch.Tensor | None = None


@dataclass(frozen=True)
class BoundPlan:
    """A plan that is bound to the model's modules and the checkpoint's tensors.

    Attributes:
        summary: the same plan as plain data, which is what users see.
        jobs: one for each parameter and saved buffer, in the model's order.
        changes: the plugins' changes to the module tree, in the order of their stages.
    """

    summary: Plan
    jobs: list[Job]
    changes: list[Claim[ModelChange]]


def make_plan(inputs: LoadInputs, warnings: Sequence[str] = ()) -> BoundPlan:
    """Give each parameter a source, an encoding, a region and a device. It reads no weights."""
    request, model = inputs.request, inputs.model
    matching = match(inputs)
    matches, dtype_of = matching.matches, _dtype_rule(inputs)
    params = [_describe_param(each.slots, dtype_of(each.slots[0])) for each in matches]
    for pattern in request.freeze:
        if not any(matches_glob(name, [pattern]) for p in params for name in (p.name, *p.tied)):
            raise OptionError(f"freeze has {pattern!r}, which matches no parameter.")
    choices, notes = choose_encodings(inputs, params, matches)
    params = [
        dataclasses.replace(param, encoding=choice) if isinstance(choice, Encoding) else param
        for param, choice in zip(params, choices, strict=True)
    ]
    wrapped = model
    if inputs.lora.early is not None:
        wrapped = inputs.lora.early.result.model
        matches = _with_adapters(matches, inputs.lora.early.result)
        params += [_describe_param(m.slots, m.slots[0].get().dtype) for m in matches[len(params) :]]
    check_nothing_is_left_empty(wrapped, (slot for each in matches for slot in each.slots))
    try:
        changes = _model_changes(inputs, wrapped, params)
        specs = [
            shard_spec(inputs, wrapped, p, m.source) for p, m in zip(params, matches, strict=True)
        ]
    finally:
        inputs.plugins._drop_state(wrapped)
    # A low-bit model must compute the same bits once saved, wherever its tensors then lie.
    low_bit = any(param.encoding for param in params)
    on_cpu = inputs.backend.device.type == "cpu" and not inputs.backend.offloads
    mmap_policy = MmapPolicy(inputs.request.mmap if on_cpu else False, low_bit)
    jobs = [
        _make_job(inputs, mmap_policy, *each)
        for each in itertools.zip_longest(params, matches, specs, choices)
    ]
    computed = [_computed_entry(slots) for slots in tied_slots(model, saved=False)]
    # torch has only a placeholder for a device whose extension is not installed.
    use_backend_name = inputs.backend.offloads or inputs.backend.device.type == "privateuseone"
    plan = Plan(
        source=inputs.checkpoint.name,
        format=inputs.checkpoint.format,
        layout=inputs.converter.layout.answer.name,
        model_class=type(model).__name__,
        device=inputs.backend.name if use_backend_name else str(inputs.backend.device),
        dtype=dtype_name(inputs.dtype),
        rank=request.rank,
        world_size=request.world_size,
        entries=(*(job.entry for job in jobs), *computed),
        changes=tuple(claim.answer.name for claim in changes),
        notes=(*inputs.converter.notes, *(n for claim in changes for n in claim.answer.notes)),
        unused=tuple(matching.unused),
        warnings=(*matching.warnings, *notes, *warnings),
        staging_bytes=0 if all(job.entry.mapped for job in jobs) else request.staging_bytes,
        mappable_bytes=mmap_policy.declined_bytes,
    )
    return BoundPlan(plan, jobs, changes)


def _with_adapters(matches: list[Match], attached: Attached) -> list[Match]:
    base = [
        dataclasses.replace(each, source=attached.replaced.get(each.slots[0].key, each.source))
        for each in matches
    ]
    sources = {slot.key: each.source for each in base for slot in each.slots}
    return base + [
        Match(slots, sources[source.key] if isinstance(source, Slot) else source, "adapter", {})
        for slots, source in attached.added
    ]


def _model_changes(
    inputs: LoadInputs, model: nn.Module, params: list[Param]
) -> list[Claim[ModelChange]]:
    changes = [Claim("'lora'", inputs.lora.change)] if inputs.lora.change else []
    changes += inputs.plugins.wrap_model(model, inputs.backend, inputs.request, params)
    for strategy in inputs.request.strategies:
        name = strategy if isinstance(strategy, str) else getattr(strategy, "name", strategy)
        providers = sorted({c.plugin for c in changes if c.answer.strategy == name})
        if not providers:
            raise OptionError(
                f"No installed plugin provides the strategy {name!r}.{_how_to_get(name)}"
                f"{inputs.plugins.failures()}"
            )
        if len(providers) > 1:
            raise PluginError(f"{' and '.join(providers)} each claim the strategy {name!r}.")
    return sorted(changes, key=lambda claim: get_args(ChangeStage).index(claim.answer.stage))


def _how_to_get(strategy: object) -> str:
    if str(strategy) not in _FIRST_PARTY:
        return f" Loadstone's own plugins provide {', '.join(_FIRST_PARTY)}."
    return f" In a clone of Loadstone, run `pip install ./plugins/{_FIRST_PARTY[str(strategy)]}`."


def _dtype_rule(inputs: LoadInputs) -> Callable[[Slot], torch.dtype]:
    """Each slot keeps the dtype that it was built in, unless an option or the class says not."""
    keeps_its_own = inputs.prebuilt and inputs.request.dtype == "auto"
    in_fp32 = bridge.kept_in_fp32(inputs.model, inputs.dtype)

    def dtype_of(slot: Slot) -> torch.dtype:
        tensor = slot.get()
        if keeps_its_own or not tensor.is_floating_point():
            return tensor.dtype
        if in_fp32(slot.name):
            return torch.float32
        return inputs.dtype if inputs.prebuilt else tensor.dtype

    return dtype_of


def _describe_param(slots: tuple[Slot, ...], dtype: torch.dtype) -> Param:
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
    whole: Node, kept: Region, dim: int, encoding: Encoding, unsharded: Node
) -> tuple[Encoded, Region]:
    """What to read for a low-bit weight, with one row for each output, and its region."""
    rows = kept.along(dim, 0, whole.shape[dim])
    stored = as_encoded(Crop(whole, rows))
    # A stack's encoding is always the stored one, of which a rank may keep only some matrices.
    is_stack = isinstance(encoding, StackEncoding)
    if stored is not None and stored[1] == dim and (is_stack or stored[0].encoding == encoding):
        return stored[0], rows
    read = kept.along(dim, *encoding.columns_to_read(*kept.bounds[dim], whole.shape[dim]))
    return Encoded.of_dense(encoding, columns_last(_cropped(whole, read), dim), unsharded), read


def _cropped(whole: Node, region: Region) -> Node:
    return whole if region.shape == whole.shape else Crop(whole, region)


def stored_as_held(source: Node, packing: Packing | None) -> list[Node]:
    """What each tensor of a slot is a copy of. Nothing, if a low-bit weight must be packed."""
    if packing is None:
        return [source]
    assert isinstance(source, Encoded)
    return source.tensors_of(packing)


def _device(inputs: LoadInputs, spec: ShardSpec) -> torch.device:
    """Where a parameter is allocated. Each job has its own, and the steps after this follow it."""
    device, offloaded = inputs.backend.device, any(shard.offloaded for shard in spec.shards)
    return torch.device("cpu") if offloaded and device.type != "cpu" else device


def _packing(
    inputs: LoadInputs, match: Match, spec: ShardSpec, encoding: Encoding, rows: int, columns: int
) -> Packing:
    """A kernel's own layout may interleave rows, which ranks cannot join nor embeddings pick."""
    if not spec.gathered:
        packing = pack_matrices(
            encoding, rows, columns, lambda each: inputs.backend.packing(each, rows, columns)
        )
        if packing.is_canonical or not any(is_embedding(slot.module) for slot in match.slots):
            return packing
    return encoding.canonical(rows, columns)


def _make_job(
    inputs: LoadInputs,
    mmap_policy: MmapPolicy,
    param: Param,
    match: Match,
    spec: ShardSpec,
    choice: Encoding | Dense | None,
) -> Job:
    encoding, whole = param.encoding, spec.source
    kept = read = spec.kept
    source, packing, held, first_column = _cropped(whole, kept), None, None, 0
    memory = kept.numel * param.dtype.itemsize
    if encoding is not None:
        dim = param.column_dim
        source, read = _low_bit_source(whole, kept, dim, encoding, match.source)
        first_column = kept.bounds[dim][0] - read.bounds[dim][0]
        start, columns = kept.bounds[dim][0], kept.shape[dim]
        *stack, rows = (size for each, size in enumerate(spec.shape) if each != dim)
        transposed = dim == len(param.shape) - 2
        packing = _packing(inputs, match, spec, encoding.starting_at(start), rows, columns)
        held = Held(packing, param.dtype, transposed, tuple(stack))
        if spec.gathered:
            packing = source.encoding.starting_at(start).canonical(source.shape[-2], columns)
        memory = stored_bytes(packing, source.shape[:-2])
    notes = (inputs.lora.notes[slot.name] for slot in match.slots if slot.name in inputs.lora.notes)
    own = match.slots[0].get()
    device = _device(inputs, spec)
    same = (own.shape, own.dtype, own.device) == (kept.shape, param.dtype, device)
    target = own.detach() if inputs.prebuilt and same and not (packing or spec.shards) else None
    unchanged = target is None and (packing is not None or source.dtype == param.dtype)
    entry = PlanEntry(
        name=param.name,
        tied=param.tied,
        shape=param.shape,
        dtype=dtype_name(param.dtype),
        origin=match.origin,
        sources=whole.leaf_names(),
        steps=(*inputs.adapted.history.steps_behind(match.source), *dict.fromkeys(notes)),
        region=spec.in_whole(kept, param.shape),
        held_shape=kept.shape,
        shard=", ".join(shard.note for shard in spec.shards if shard.note) or None,
        region_read=spec.in_whole(read, param.shape),
        encoding=encoding.name if encoding else None,
        kernel=(packing.kernel or "dequantize") if packing else None,
        compute_dtype=dtype_name(packing.compute_dtype or param.dtype) if packing else None,
        dense_reason=choice.reason if isinstance(choice, Dense) else None,
        mapped=unchanged and mmap_policy.claim(stored_as_held(source, packing)),
        read_bytes=whole.cost(read).needed,
        memory_bytes=memory,
        unsplit_bytes=whole.unsplit_bytes(),
    )
    return Job(entry, param, match, spec, source, device, packing, first_column, held, target)


def _computed_entry(slots: tuple[Slot, ...]) -> PlanEntry:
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
