"""The answers to Loadstone's hooks: each rank's rows, and the changes to the model."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

import loadstone
from loadstone import LoadRequest, ModelChange, OptionError, Param, Region, Shard
from loadstone_fsdp import sharding
from loadstone_fsdp.buffers import BufferBroadcaster
from loadstone_fsdp.checkpointing import checkpoint_blocks, require_blocks
from loadstone_fsdp.grid import Grid
from loadstone_fsdp.options import FSDP, DataParallel
from loadstone_fsdp.owners import Owners, assign
from loadstone_fsdp.replicas import Replicas


@dataclass(frozen=True)
class _Planned:
    grid: Grid
    owners: Owners
    offloaded: bool


_PLANNED: weakref.WeakKeyDictionary[nn.Module, _Planned] = weakref.WeakKeyDictionary()


def changes(
    model: nn.Module,
    params: Sequence[Param],
    request: LoadRequest,
    options: DataParallel,
    grid: Grid,
) -> list[ModelChange]:
    backend = grid.backend
    if backend.offloads:
        raise OptionError(
            f"{options.name} needs a device that torch computes on, and {backend.name} is not one."
        )
    if backend.dtypes is not None and options.param_dtype not in (None, *backend.dtypes):
        raise OptionError(f"{backend.name} cannot compute in {options.param_dtype} (param_dtype).")
    result = []
    if options.activation_checkpointing:
        require_blocks(model)
        name = "activation-checkpointing"
        result.append(ModelChange(name, checkpoint_blocks, stage="checkpointing"))
    finish = partial(_finish, grid=grid, options=options)
    if not isinstance(options, FSDP):
        notes = [f"ddp: {len(grid.ranks) // grid.tp} copies of the model."]
        return [*result, ModelChange("ddp", finish, stage="loaded", strategy="ddp", notes=notes)]
    owners = assign(model, params, options, request.freeze)
    _PLANNED[model] = _Planned(grid, owners, options.cpu_offload)
    low_bit = any(p.encoding and (id(p.module), p.attribute) in owners.units for p in params)
    if low_bit and options.param_dtype is not None:
        sharding.check_integers_are_not_cast()
    apply = partial(sharding.shard_units, grid=grid, options=options, owners=owners)
    notes = list(_notes(model, grid, options, owners))
    return [
        *result,
        ModelChange(options.name, apply, stage="fsdp", strategy=options.name, notes=notes),
        ModelChange("average-unsharded-gradients", finish, stage="loaded"),
    ]


def _notes(model: nn.Module, grid: Grid, options: FSDP, owners: Owners) -> Iterator[str]:
    units = set(owners.units.values()) - {id(model)}
    kinds = Counter(type(each).__name__ for each in model.modules() if id(each) in units)
    listed = ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    copies = len(grid.ranks) // grid.tp // grid.shards
    yield (
        f"{options.name}: {grid.shards} shards"
        + f" in each of {copies} copies" * (len(grid.axes) > 1)
        + ", in the CPU's memory" * options.cpu_offload
        + (f". Gathered one at a time: {listed}." if kinds else ".")
    )
    for reason, names in _forced(model, owners).items():
        more = f" and {len(names) - 1} more" * (len(names) > 1)
        yield f"Every rank holds all of {names[0]}{more}, since {reason}."
    if not kinds:
        yield "No module is a unit, so all parameters are gathered at once. Choose some with wrap=."


def _forced(model: nn.Module, owners: Owners) -> dict[str, list[str]]:
    """The parameters that stay whole although nobody asked for that, by the reason."""
    found: dict[str, list[str]] = {}
    for path, module in model.named_modules():
        for attribute, _ in module.named_parameters(recurse=False):
            if reason := owners.whole.get((id(module), attribute)):
                found.setdefault(reason, []).append(f"{path}.{attribute}".lstrip("."))
    return found


def shard(param: Param, model: nn.Module) -> Shard | None:
    planned = _PLANNED.get(model)
    if planned is None or (id(param.module), param.attribute) not in planned.owners.units:
        return None
    # A low-bit weight is stored with one row for each output, whichever way its module holds it.
    dim = 1 if param.encoding is not None and param.input_dim == 0 else 0
    size, grid = param.shape[dim], planned.grid
    step = -(-size // grid.shards)
    start, stop = (min(step * at, size) for at in (grid.index, grid.index + 1))
    region = Region.whole(param.shape).along(dim, start, stop)
    return Shard(region, gathered=True, place=sharding.as_dtensor, offloaded=planned.offloaded)


def _finish(model: nn.Module, grid: Grid, options: Any) -> None:
    for module in model.modules() if options.buffer_dtype else ():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point():
                setattr(module, name, buffer.to(options.buffer_dtype))
    sharded = isinstance(options, FSDP)
    replicas = Replicas(model, grid.mesh(), options.param_dtype, options.reduce_dtype, sharded)
    if options.broadcast_buffers:
        BufferBroadcaster(model, grid.mesh(), grid.backend.device, replicas.syncs)
    if not sharded:
        vars(model)["no_sync"] = replicas.no_sync
    loadstone.mark_data_parallel(model)
