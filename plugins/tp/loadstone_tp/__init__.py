"""Tensor parallel: ``loadstone.load(source, strategy="tp")`` shards a model over the ranks.

`planner` makes a `plan.TPPlan` with the help of `tracing`, `runtime` applies it to the model, and
`strategy` connects the two to the hooks below.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from loadstone import hookimpl
from loadstone_tp.options import TensorParallel, find_options

if TYPE_CHECKING:
    from torch import nn

    from loadstone import Backend, LoadRequest, ModelChange, Param, Shard

__all__ = ["TensorParallel"]


@hookimpl
def wrap_model(
    model: nn.Module,
    params: Sequence[Param],
    backend: Backend,
    request: LoadRequest,
    state: dict[str, Any],
) -> Sequence[ModelChange]:
    if (options := find_options(request)) is None:
        return ()
    from loadstone_tp.strategy import plan_changes_and_shards

    changes, state["shards"] = plan_changes_and_shards(model, params, backend, request, options)
    return changes


@hookimpl
def shard_param(param: Param, state: dict[str, Any]) -> Shard | None:
    shard: Shard | None = state.get("shards", {}).get((id(param.module), param.attribute))
    return shard
