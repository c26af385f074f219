"""The second half of planning: each parameter's region, encoding and bytes, with every check."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import nn

from loadstone.base.errors import OptionError, PluginError
from loadstone.base.request import matches_glob
from loadstone.base.units import dtype_name
from loadstone.execution.mapping import MmapPolicy
from loadstone.lazy.encoded import Encoded, columns_last
from loadstone.lazy.region import Region
from loadstone.lora.meta_attachment import Attached
from loadstone.lowbit.encoding import Encoding
from loadstone.model import bridge
from loadstone.model.linear import input_dim
from loadstone.model.slots import Slot, tied_slots
from loadstone.planning.calibration import plan_calibration
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job, make_job
from loadstone.planning.matching import Match, check_nothing_is_left_empty, match
from loadstone.planning.offloading import check_offload_folder, count_bytes, offloaded_blocks
from loadstone.planning.peaks import find_peaks
from loadstone.planning.placement import Placement, place_parameters
from loadstone.planning.plan import Plan, PlanEntry
from loadstone.planning.precision import choose_encodings, round_as_quantizers_do
from loadstone.planning.sharding import shard_spec
from loadstone.plugins.claims import Claim
from loadstone.plugins.param import Param
from loadstone.plugins.strategy import ChangeStage, ModelChange

_FIRST_PARTY = {"tp": "tp", "fsdp": "fsdp", "hsdp": "fsdp", "ddp": "fsdp"}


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


def make_plan(
    inputs: LoadInputs,
    warnings: Sequence[str] = (),
    calibrated: Mapping[str, Encoded] | None = None,
) -> BoundPlan:
    """Give each parameter a source, an encoding, a region and a device. It reads no weights.

    `calibrated` has the final values of the weights that a calibration has rounded.
    """
    request, model = inputs.request, inputs.model
    matching = match(inputs)
    matches, dtype_of = matching.matches, _dtype_rule(inputs)
    params = [_describe_param(each.slots, dtype_of(each.slots[0])) for each in matches]
    for pattern in request.freeze:
        if not any(matches_glob(name, [pattern]) for p in params for name in (p.name, *p.tied)):
            raise OptionError(f"freeze has {pattern!r}, which matches no parameter.")
    choices, notes = choose_encodings(inputs, params, matches)
    matches = round_as_quantizers_do(inputs, params, matches, choices)
    for index, param in enumerate(params):
        if calibrated and (values := calibrated.get(param.name)):
            source = columns_last(values, param.column_dim)  # Swapping two dims is its own inverse.
            choices[index], matches[index] = (
                values.encoding,
                dataclasses.replace(matches[index], source=source),
            )
    params = [
        dataclasses.replace(param, encoding=choice) if isinstance(choice, Encoding) else param
        for param, choice in zip(params, choices, strict=True)
    ]
    wrapped = model
    if inputs.lora.early is not None:
        wrapped = inputs.lora.early.result.model
        matches = _with_adapters(matches, inputs.lora.early.result)
        params += [_describe_param(m.slots, m.slots[0].get().dtype) for m in matches[len(params) :]]
    if not inputs.resident:
        check_nothing_is_left_empty(wrapped, (slot for each in matches for slot in each.slots))
    try:
        changes = [] if inputs.resident else _model_changes(inputs, wrapped, params)
        specs = [
            shard_spec(inputs, wrapped, p, m.source) for p, m in zip(params, matches, strict=True)
        ]
    finally:
        inputs.plugins._drop_state(wrapped)
    # A low-bit model must compute the same bits once saved, wherever its tensors then lie.
    low_bit = any(param.encoding for param in params)
    on_cpu = inputs.backend.device.type == "cpu" and not inputs.backend.offloads
    mmap_policy = MmapPolicy(request.mmap if on_cpu and not inputs.resident else False, low_bit)
    peaks = find_peaks(params, matches)
    described = list(itertools.zip_longest(params, matches, specs, choices))
    placement = place_parameters(
        inputs, lambda: [make_job(inputs, MmapPolicy(False), peaks, *each) for each in described]
    )
    jobs = [
        make_job(inputs, mmap_policy, peaks, *each, placement.places.get(each[0].name))
        for each in described
    ]
    check_offload_folder(jobs, request)
    calibration_bytes, calibration = (0, []) if calibrated else plan_calibration(inputs, jobs)
    computed = [_computed_entry(slots, placement) for slots in tied_slots(model, saved=False)]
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
        notes=(
            *inputs.converter.notes,
            *calibration,
            *(n for claim in changes for n in claim.answer.notes),
        ),
        unused=tuple(matching.unused),
        warnings=(*matching.warnings, *notes, *warnings),
        staging_bytes=0 if all(job.entry.mapped for job in jobs) else request.staging_bytes,
        calibration_bytes=calibration_bytes,
        mappable_bytes=mmap_policy.declined_bytes,
        device_map=placement.device_map,
        prefetch_bytes=2 * max(map(count_bytes, offloaded_blocks(jobs)), default=0),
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


def _computed_entry(slots: tuple[Slot, ...], placement: Placement) -> PlanEntry:
    tensor, place = slots[0].get(), placement.places.get(slots[0].name)
    return PlanEntry(
        name=slots[0].name,
        tied=tuple(slot.name for slot in slots[1:]),
        shape=tuple(tensor.shape),
        dtype=dtype_name(tensor.dtype),
        origin="computed",
        region=Region.whole(tensor.shape),
        held_shape=tuple(tensor.shape),
        region_read=Region.whole(tensor.shape),
        device=place.on_its_device.name if place else None,
        memory_bytes=tensor.nbytes,
    )
