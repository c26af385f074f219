"""The answers to Loadstone's hooks: the changes to the model, and each rank's shards."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

import loadstone
from loadstone import LoadRequest, ModelChange, OptionError, Param, Region, Shard
from loadstone_fsdp import sharding
from loadstone_fsdp.buffers import BufferBroadcaster, cast_buffers
from loadstone_fsdp.checkpointing import apply_checkpointing, check_has_blocks
from loadstone_fsdp.ddp import DDPHooks
from loadstone_fsdp.options import FSDP, DataParallel
from loadstone_fsdp.parallel_dims import ParallelDims
from loadstone_fsdp.simulation import simulate_ddp, simulate_fsdp
from loadstone_fsdp.unit_assignment import UnitAssignment, assign_units


@dataclass(frozen=True)
class FSDPPlan:
    """What ``wrap_model`` works out and ``shard_param`` needs."""

    options: FSDP
    dims: ParallelDims
    assignment: UnitAssignment

    def find_shard(self, param: Param) -> Shard | None:
        """The rows that ``fully_shard`` gives this rank, which are those of ``torch.chunk``."""
        if (param.module, param.attribute) not in self.assignment.units:
            return None
        # A low-bit weight is stored with one row for each output, even if its module transposes it.
        dim = 1 if param.encoding is not None and param.input_dim == 0 else 0
        size = param.shape[dim]
        chunk = math.ceil(size / self.dims.dp_shard)
        start = min(chunk * self.dims.shard_rank, size)
        region = Region.whole(param.shape).along(dim, start, min(start + chunk, size))
        offloaded = self.options.cpu_offload
        return Shard(region, gathered=True, place=sharding.as_dtensor, offloaded=offloaded)


def plan_changes(
    model: nn.Module,
    params: Sequence[Param],
    request: LoadRequest,
    options: DataParallel,
    dims: ParallelDims,
    state: dict[str, FSDPPlan],
) -> Iterator[ModelChange]:
    backend = dims.backend
    if backend.offloads:
        raise OptionError(
            f"{options.name} needs a device that torch computes on, and {backend.name} is not one."
        )
    if backend.dtypes is not None and options.param_dtype not in (None, *backend.dtypes):
        raise OptionError(f"{backend.name} cannot compute in {options.param_dtype} (param_dtype).")
    if options.activation_checkpointing:
        check_has_blocks(model)
        yield ModelChange(
            "activation-checkpointing",
            apply_checkpointing,
            stage="checkpointing",
            simulate=lambda model, _: apply_checkpointing(model),
        )
    replicate = partial(_apply_ddp, dims=dims, options=options)
    if not isinstance(options, FSDP):
        notes = [f"ddp: {dims.dp} copies of the model."]
        simulate = partial(simulate_ddp, options=options)
        yield ModelChange(
            "ddp", replicate, stage="loaded", strategy="ddp", notes=notes, simulate=simulate
        )
        return

    assignment = assign_units(model, params, options, request.freeze)
    low_bit = any(p.encoding and (p.module, p.attribute) in assignment.units for p in params)
    if low_bit and options.param_dtype is not None and torch.__version__ < "2.13":
        raise OptionError(
            "param_dtype on a sharded low-bit model needs torch 2.13, before which fully_shard may "
            "cast packed integers too. Upgrade it, or choose the dtype with dtype=."
        )
    state["fsdp"] = FSDPPlan(options, dims, assignment)
    shard = partial(sharding.apply_fsdp, dims=dims, options=options, assignment=assignment)
    notes = list(_describe(model, state["fsdp"]))
    if request.train:
        notes.append("The first rank of a group has its largest shards.")
    simulate = partial(simulate_fsdp, options=options, dims=dims, assignment=assignment)
    yield ModelChange(
        options.name, shard, stage="fsdp", strategy=options.name, notes=notes, simulate=simulate
    )
    yield ModelChange("average-unsharded-gradients", replicate, stage="loaded")


def _describe(model: nn.Module, plan: FSDPPlan) -> Iterator[str]:
    """The notes that Loadstone's plan shows."""
    summary = f"{plan.options.name}: {plan.dims.dp_shard} shards"
    if len(plan.dims.dp_axes) > 1:
        summary += f" in each of {plan.dims.dp // plan.dims.dp_shard} copies"
    if plan.options.cpu_offload:
        summary += ", in the CPU's memory"
    units = set(plan.assignment.units.values()) - {model}
    classes = Counter(type(module).__name__ for module in model.modules() if module in units)
    listed = ", ".join(f"{count} {name}" for name, count in classes.items())
    yield f"{summary}. Gathered one at a time: {listed}." if units else f"{summary}."

    unsharded = defaultdict(list)
    for path, module in model.named_modules():
        for name, _ in module.named_parameters(recurse=False):
            if reason := plan.assignment.unsharded.get((module, name)):
                unsharded[reason].append(f"{path}.{name}".lstrip("."))
    for reason, (first, *others) in unsharded.items():
        more = f" and {len(others)} more" if others else ""
        yield f"Every rank holds all of {first}{more}, since {reason}."
    if not units:
        yield "No module is a unit, so all parameters are gathered at once. Choose some with wrap=."


def _apply_ddp(model: nn.Module, dims: ParallelDims, options: DataParallel) -> None:
    """Keep the ranks' copies of all that is not sharded equal: parameters, and buffers."""
    if isinstance(options.buffer_dtype, torch.dtype):
        cast_buffers(model, options.buffer_dtype)
    hooks = DDPHooks(model, dims.dp_mesh(), options)
    if options.broadcast_buffers:
        BufferBroadcaster(model, dims.dp_mesh(), dims.backend.device, lambda: hooks.sync_grads)
    if not isinstance(options, FSDP):
        vars(model)["no_sync"] = hooks.no_sync
    loadstone.mark_data_parallel(model)
