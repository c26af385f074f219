"""Loadstone's data-parallel strategies: ``"fsdp"``, ``"hsdp"`` and ``"ddp"``."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from loadstone import hookimpl
from loadstone_fsdp.options import DDP, FSDP, HSDP, options_in

if TYPE_CHECKING:
    from torch import nn

    from loadstone import Backend, LoadRequest, ModelChange, Param, Shard
    from loadstone_fsdp.scaling import GradScaler
    from loadstone_fsdp.state import load_state, save_state
    from loadstone_fsdp.trainer import Trainer

__all__ = ["DDP", "FSDP", "HSDP", "GradScaler", "Trainer", "load_state", "save_state"]

_HOMES = {
    "GradScaler": "scaling",
    "Trainer": "trainer",
    "load_state": "state",
    "save_state": "state",
}


@hookimpl
def wrap_model(
    model: nn.Module, params: Sequence[Param], backend: Backend, request: LoadRequest
) -> list[ModelChange] | None:
    if not request.strategies:
        return None
    from loadstone_fsdp.grid import lay_out, record

    options = options_in(request)
    grid = lay_out(request, backend, options)
    record(model, grid)  # With tensor parallel alone too, for `save_state` and `Trainer`.
    if options is None:
        return None
    from loadstone_fsdp.strategy import changes

    return changes(model, params, request, options, grid)


@hookimpl
def shard_param(param: Param, model: nn.Module, request: LoadRequest) -> Shard | None:
    if options_in(request) is None:
        return None
    from loadstone_fsdp.strategy import shard

    return shard(param, model)


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'loadstone_fsdp' has no attribute {name!r}")
        return getattr(importlib.import_module(f"loadstone_fsdp.{_HOMES[name]}"), name)
