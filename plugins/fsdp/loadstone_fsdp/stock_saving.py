"""What the stock ``Accelerator`` and the stock ``Trainer`` save of a sharded model."""

from __future__ import annotations

import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

import loadstone
from loadstone import CheckpointError, OptionError
from loadstone_fsdp.callers import ACCELERATOR, TRAINER, find_caller
from loadstone_fsdp.parallel_dims import find_parallel_dims
from loadstone_fsdp.process_group import fail_together, get_cpu_group

USE_SUBCLASS = "Use loadstone_fsdp.Accelerator(model), which takes the same options."


def is_sharded(model: nn.Module) -> bool:
    dims = find_parallel_dims(model)
    is_split = dims is not None and dims.tp > 1
    return is_split or any(isinstance(param, DTensor) for param in model.parameters())


def after_state_dict(model: nn.Module, state_dict: dict[str, Any], prefix: str, _: Any) -> None:
    """Both libraries take a state dict for the whole model, and write the main rank's."""
    if call := find_caller(ACCELERATOR, "get_state_dict", "load_state"):
        outer = call.f_back or call
        is_saving = outer.f_code.co_name == "save_state" and outer.f_globals is call.f_globals
        if is_saving or call.f_code.co_name == "load_state":
            _leave_to_state_hooks(call.f_locals["self"], model, state_dict, is_saving)
        else:
            _gather(model, state_dict, prefix)
        return
    call = find_caller(TRAINER, "_save")
    if call and not hasattr(call.f_locals["self"].model, "save_pretrained"):
        _gather(model, state_dict, prefix)


def _leave_to_state_hooks(
    accelerator: Any, model: nn.Module, state_dict: dict[str, Any], is_saving: bool
) -> None:
    from loadstone_fsdp.accelerate_state import has_state_hooks, leave_out, register_state_hooks

    # A second Accelerator finds the flag set by the first, so it is seen here for the first time.
    if is_sharded(model) and not has_state_hooks(accelerator):
        if not is_saving:
            raise OptionError(
                "This Accelerator cannot load shards, since another one had prepared the model "
                f"before, or the model is inside another. {USE_SUBCLASS}"
            )
        register_state_hooks(accelerator)
    if has_state_hooks(accelerator):
        leave_out(state_dict)


def _gather(model: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    if is_sharded(model):
        for name in [name for name in state_dict if name.startswith(prefix)]:
            del state_dict[name]
        state_dict.update({prefix + k: v for k, v in loadstone.full_state_dict(model).items()})


def save_on_all_ranks(model: nn.Module) -> None:
    model = getattr(model, "_orig_mod", model)
    if is_sharded(model) and hasattr(type(model), "save_pretrained"):
        vars(model)["save_pretrained"] = partial(_save_pretrained, model)


def _save_pretrained(
    model: nn.Module,
    save_directory: str | os.PathLike[str],
    *,
    state_dict: dict[str, torch.Tensor] | None = None,
    **options: object,
) -> None:
    """An accelerate loop ends with this call on every rank, and passes ``is_main_process``."""
    if "is_main_process" not in options:
        raise OptionError(
            "This rank holds only a part of the model. Call loadstone.save(model, folder) on every "
            "rank, or call save_pretrained on every rank with is_main_process=."
        )
    if state_dict is not None:
        current = loadstone.full_state_dict(model)
        with fail_together(get_cpu_group(model)):
            if current and not _is_equal(state_dict, current):
                raise OptionError(
                    "A sharded model saves only the weights that it holds, and state_dict= has "
                    "others. Write those with accelerator.save."
                )
    loadstone.save(model, save_directory, progress=False)


def _is_equal(given: dict[str, torch.Tensor], current: dict[str, torch.Tensor]) -> bool:
    return given.keys() == current.keys() and all(
        not isinstance(given[name], DTensor) and torch.equal(given[name].cpu(), values)
        for name, values in current.items()
    )


def check_resume(model: nn.Module, *_: Any) -> None:
    """``Trainer`` would go on with a new optimizer and schedule, or with one that is not cut."""
    if (call := find_caller(TRAINER, "_load_from_checkpoint")) is None:
        return
    folder = Path(call.f_locals["resume_from_checkpoint"])
    if is_sharded(model) or not (folder / "optimizer.pt").is_file():
        raise CheckpointError(
            f"transformers' Trainer cannot restore this model's optimizer from {folder}. Save and "
            "resume with loadstone_fsdp.Trainer. To start from the checkpoint's weights, load it "
            "with loadstone.load."
        )
