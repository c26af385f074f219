"""The strategy's answers to the hooks: a `TPPlan` as model changes and shards."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone import Backend, LoadRequest, ModelChange, Param, Region, Shard, device_mesh
from loadstone_tp.options import TensorParallel
from loadstone_tp.plan import TPPlan, tensor_names
from loadstone_tp.planner import Planner
from loadstone_tp.runtime.collectives import SimulatedGroup, TPGroup
from loadstone_tp.runtime.parallelize import Parallelizer

_NAME = "tensor-parallel"
# `loadstone.plan` is often called for each rank in turn, and one trace serves them all.
_LAST_PLAN_CACHE: dict[object, TPPlan] = {}


def plan_changes_and_shards(
    model: nn.Module,
    params: Sequence[Param],
    backend: Backend,
    request: LoadRequest,
    options: TensorParallel,
) -> tuple[list[ModelChange], dict[tuple[int, str], Shard]]:
    """This rank's shards are keyed by the id of the parameter's module and its name in it."""
    rank, size = options.rank_and_size(request)
    if size == 1:
        notes = ["There is one rank, so tensor parallel splits nothing."]
        noop = ModelChange(
            _NAME,
            lambda _: None,
            stage="tensor_parallel",
            strategy="tp",
            notes=notes,
            simulate=lambda *_: None,
        )
        return [noop], {}

    names = tensor_names(model)
    named = {names[id(getattr(param.module, param.attribute))]: param for param in params}
    plan = _cached_plan(model, named, options, size, request)
    parallelizer = Parallelizer(model, named, plan, other_strategy=len(request.strategies) > 1)

    def parallelize(_: nn.Module) -> None:
        axes = {"data": request.world_size // size, "tp": size}
        group = options.process_group() or device_mesh(backend, axes).get_group("tp")
        parallelizer.before_loading(TPGroup(group, rank, size, backend.device))

    def simulate(*_: object) -> None:
        no_group: Any = None
        parallelizer.add_hooks(SimulatedGroup(no_group, rank, size, torch.device("cpu")))

    changes = [
        ModelChange(
            _NAME,
            parallelize,
            stage="tensor_parallel",
            strategy="tp",
            notes=plan.notes,
            simulate=simulate,
        ),
        ModelChange(f"{_NAME} gradients", lambda _: parallelizer.after_loading(), stage="loaded"),
    ]
    shards = {}
    for name, sharding in plan.shardings.items():
        param, spans = named[name], sharding.spans(rank)
        shard = Shard(Region.whole(param.shape), dim=sharding.dim, spans=spans, note=sharding.style)
        shards[id(param.module), param.attribute] = shard
    return changes, shards


def _cached_plan(
    model: nn.Module,
    params: Mapping[str, Param],
    options: TensorParallel,
    size: int,
    request: LoadRequest,
) -> TPPlan:
    """Only a dry run of a model that its class and config describe in full is cached."""
    custom = options.example_inputs is not None or request.model_kwargs or request.loras
    if not request.headers_only or custom or not isinstance(model, PreTrainedModel):
        return Planner(model, params, options, size).make_plan()
    weights = tuple((name, param.shape, repr(param.encoding)) for name, param in params.items())
    key = type(model), model.config.to_json_string(), weights, repr(options), size
    if (plan := _LAST_PLAN_CACHE.get(key)) is None:
        plan = Planner(model, params, options, size).make_plan()
        _LAST_PLAN_CACHE.clear()
        _LAST_PLAN_CACHE[key] = plan
    return plan
