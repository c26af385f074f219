"""Loadstone's data-parallel strategies: ``"fsdp"``, ``"hsdp"`` and ``"ddp"``."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from loadstone import hookimpl
from loadstone_fsdp.options import DDP, FSDP, HSDP, find_options

if TYPE_CHECKING:
    from torch import nn

    from loadstone import Backend, LoadRequest, ModelChange, Param, Shard
    from loadstone_fsdp.grad_scaler import GradScaler
    from loadstone_fsdp.loop_accelerator import Accelerator
    from loadstone_fsdp.strategy import FSDPPlan
    from loadstone_fsdp.trainer import Trainer
    from loadstone_fsdp.training_state import load_state, save_state
    from loadstone_fsdp.trl_trainers import DPOTrainer as DPOTrainer
    from loadstone_fsdp.trl_trainers import GRPOTrainer as GRPOTrainer
    from loadstone_fsdp.trl_trainers import SFTTrainer as SFTTrainer

# TRL is optional, so `import *` leaves out the trainers that need it.
__all__ = [
    "DDP",
    "FSDP",
    "HSDP",
    "Accelerator",
    "GradScaler",
    "Trainer",
    "load_state",
    "save_state",
]

# Plugin discovery must not import torch, so these names are imported on first use.
_LAZY_IMPORTS = {
    "Accelerator": "loop_accelerator",
    "DPOTrainer": "trl_trainers",
    "GRPOTrainer": "trl_trainers",
    "GradScaler": "grad_scaler",
    "SFTTrainer": "trl_trainers",
    "Trainer": "trainer",
    "load_state": "training_state",
    "save_state": "training_state",
}


@hookimpl
def wrap_model(
    model: nn.Module,
    params: Sequence[Param],
    backend: Backend,
    request: LoadRequest,
    state: dict[str, FSDPPlan],
) -> list[ModelChange] | None:
    if not request.strategies:
        return None
    from loadstone_fsdp.parallel_dims import MODEL_DIMS, make_parallel_dims

    options = find_options(request)
    # `save_state` and `Trainer` need the dims of a model that has only tensor parallel, too.
    dims = MODEL_DIMS[model] = make_parallel_dims(request, backend, options)
    if options is None and dims.tp == 1 and dims.dp > 1:
        return None  # These are plain copies, which accelerate can wrap itself.
    from loadstone import ModelChange
    from loadstone_fsdp.stock_training import register_hooks

    hooks = ModelChange("accelerate-hooks", register_hooks, stage="loaded")
    if options is None:
        return [hooks]
    from loadstone_fsdp.strategy import plan_changes

    return [*plan_changes(model, params, request, options, dims, state), hooks]


@hookimpl
def shard_param(param: Param, state: dict[str, FSDPPlan]) -> Shard | None:
    return state["fsdp"].find_shard(param) if "fsdp" in state else None


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_IMPORTS:
            raise AttributeError(f"module 'loadstone_fsdp' has no attribute {name!r}")
        return getattr(importlib.import_module(f"loadstone_fsdp.{_LAZY_IMPORTS[name]}"), name)
