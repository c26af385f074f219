"""Tensor parallel: ``loadstone.load(source, strategy="tp")`` splits a model over the ranks."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from loadstone import hookimpl
from loadstone_tp.options import TensorParallel, asked_for

if TYPE_CHECKING:
    from torch import nn

    from loadstone import Backend, LoadRequest, ModelChange, Param, Shard

__all__ = ["TensorParallel"]

# What `wrap_model` worked out for `shard_param`, by the module's id and the parameter's name in it.
_SHARDS: weakref.WeakKeyDictionary[nn.Module, Mapping[tuple[int, str], Shard]]
_SHARDS = weakref.WeakKeyDictionary()


@hookimpl
def wrap_model(
    model: nn.Module, params: Sequence[Param], backend: Backend, request: LoadRequest
) -> Sequence[ModelChange]:
    if (options := asked_for(request)) is None:
        return ()
    from loadstone_tp.answers import answers

    changes, _SHARDS[model] = answers(model, params, backend, request, options)
    return changes


@hookimpl
def shard_param(param: Param, model: nn.Module, request: LoadRequest) -> Shard | None:
    if asked_for(request) is None:
        return None
    return _SHARDS.get(model, {}).get((id(param.module), param.attribute))
