"""Hooks that make accelerate's ``save_state`` and ``load_state`` use this plugin's.

accelerate would write the main rank's shards of the model and of the optimizer, and no others.
It still saves the scheduler, the scaler, the samplers and the random states itself.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from loadstone import CheckpointError, LoadstoneWarning
from loadstone_fsdp.callers import CHECKPOINTING, find_caller
from loadstone_fsdp.parallel_dims import find_parallel_dims
from loadstone_fsdp.sharding import reshard
from loadstone_fsdp.training_state import load_state, save_state

#: What accelerate writes to ``optimizer.bin`` in place of a state that is saved as shards.
_PLACEHOLDER = {"saved_by": "loadstone_fsdp"}
_HOOKED: weakref.WeakSet[Any] = weakref.WeakSet()


def register_state_hooks(accelerator: Any) -> None:
    if accelerator not in _HOOKED:
        _HOOKED.add(accelerator)
        proxy = weakref.proxy(accelerator)
        accelerator.register_save_state_pre_hook(partial(_save, proxy))
        accelerator.register_load_state_pre_hook(partial(_load, proxy))


def has_state_hooks(accelerator: Any) -> bool:
    return accelerator in _HOOKED


def leave_out(state_dict: Any) -> None:
    """Mark a state dict that accelerate has collected, so that it is not written."""
    state_dict.is_saved_as_shards = True


def _save(accelerator: Any, models: list[nn.Module], weights: list[Any], folder: str) -> None:
    weights[:] = [each for each in weights if not hasattr(each, "is_saved_as_shards")]
    for model, optimizer, path in _find_states(accelerator, folder):
        extra = {"step": accelerator.step, "pace": _scheduler_pace(accelerator, model)}
        save_state(model, optimizer, path, extra=extra)


def _load(accelerator: Any, models: list[nn.Module], folder: str) -> None:
    models[:] = [model for model in models if find_parallel_dims(model) is None]
    for model, optimizer, path in _find_states(accelerator, folder):
        if not path.is_dir():
            raise _not_saved_with_strategy(f"{folder} has no folder {path.name}")
        extra = load_state(model, optimizer, path)
        # A rank that the saving run did not have would otherwise accumulate out of step.
        accelerator.step = extra["step"]
        before, now = extra["pace"], _scheduler_pace(accelerator, model)
        if accelerator._schedulers and before != now:
            warnings.warn(
                f"accelerate stepped the scheduler {before} times in each step of the run that "
                f"saved {folder}, and now steps it {now} times, so the learning rate takes another "
                "course. Make each Accelerator with step_scheduler_with_optimizer=False or "
                "split_batches=True.",
                LoadstoneWarning,
                stacklevel=3,
            )


def _scheduler_pace(accelerator: Any, model: nn.Module) -> int:
    """How often a prepared scheduler steps for each step of the optimizer."""
    dims = find_parallel_dims(model)
    is_once = accelerator.split_batches or not accelerator.step_scheduler_with_optimizer
    return 1 if is_once or dims is None else dims.dp


def _find_states(
    accelerator: Any, folder: str
) -> Iterator[tuple[nn.Module, Optimizer | None, Path]]:
    """Each prepared model that has a strategy, once for each of its optimizers."""
    count = 0
    for model in filter(find_parallel_dims, accelerator._models):
        reshard(model)
        optimizers = [each.optimizer for each in accelerator._optimizers]
        own: Sequence[Optimizer | None] = [each for each in optimizers if _trains(each, model)]
        for optimizer in own or [None]:
            if optimizer is not None and optimizer not in _HOOKED:
                _HOOKED.add(optimizer)
                optimizer.register_state_dict_post_hook(_give_placeholder)
                optimizer.register_load_state_dict_pre_hook(_take_placeholder)
            yield model, optimizer, Path(folder, f"state_{count}" if count else "state")
            count += 1


def _trains(optimizer: Optimizer, model: nn.Module) -> bool:
    params = {param for group in optimizer.param_groups for param in group["params"]}
    return not params.isdisjoint(model.parameters())


def _give_placeholder(optimizer: Optimizer, state_dict: Any) -> dict[str, Any] | None:
    return dict(_PLACEHOLDER) if find_caller(CHECKPOINTING, "save_accelerator_state") else None


def _take_placeholder(optimizer: Optimizer, state_dict: Any) -> dict[str, Any] | None:
    if not find_caller(CHECKPOINTING, "load_accelerator_state"):
        return None
    if state_dict != _PLACEHOLDER:
        raise _not_saved_with_strategy("The folder's optimizer.bin is newer than its shards")
    return optimizer.state_dict()  # `_load` has restored it already.


def _not_saved_with_strategy(problem: str) -> CheckpointError:
    return CheckpointError(
        f"{problem}, so it was saved without a prepared model that has a strategy. To resume "
        "under a strategy, save under one; strategy='ddp' also runs in one process."
    )
