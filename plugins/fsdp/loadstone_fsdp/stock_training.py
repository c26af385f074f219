"""Hooks on a model with a strategy, for the stock ``Accelerator`` and the stock ``Trainer``.

What those classes can do with such a model, they do unchanged. The rest is refused before training.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from loadstone import OptionError
from loadstone_fsdp.callers import ACCELERATOR, TRAINER, find_caller
from loadstone_fsdp.parallel_dims import ParallelDims, find_parallel_dims
from loadstone_fsdp.stock_saving import (
    USE_SUBCLASS,
    after_state_dict,
    check_resume,
    is_sharded,
    save_on_all_ranks,
)
from loadstone_fsdp.unmanaged_params import check_no_outer_params


def register_hooks(model: nn.Module) -> None:
    vars(model)["_is_accelerate_prepared"] = _OnPrepare()
    model.register_state_dict_post_hook(after_state_dict)
    model.register_load_state_dict_pre_hook(check_resume)


class _OnPrepare:
    """accelerate tests this flag first in ``prepare_model``, and wraps no model where it holds."""

    def __bool__(self) -> bool:
        call = find_caller(ACCELERATOR, "prepare_model")
        if call is None:
            return False
        from loadstone_fsdp.accelerator import MeshAccelerator

        accelerator, model = call.f_locals["self"], call.f_locals["model"]
        if (dims := find_parallel_dims(model)) is None or isinstance(accelerator, MeshAccelerator):
            return False
        wraps = not call.f_locals["evaluation_mode"]
        if trainer_call := find_caller(TRAINER):
            _check_stock_trainer(trainer_call.f_locals["self"], model, dims, wraps)
            return False
        if not wraps:
            return False
        _check_stock_accelerator(accelerator, dims)
        adopt(accelerator, model, dims)
        accelerator.prepare_model(model, False, evaluation_mode=True)  # This only adds autocast.
        return True


def _check_stock_trainer(trainer: Any, model: nn.Module, dims: ParallelDims, wraps: bool) -> None:
    seen, count = trainer.accelerator.num_processes, len(dims.ranks)
    is_training = find_caller(TRAINER, "_prepare_for_training") is not None
    accumulates = is_training and trainer.args.gradient_accumulation_steps > 1
    if dims.tp > 1 and seen > 1:
        problem = "would give each rank of a tensor-parallel group another batch"
    elif wraps and count > 1:
        problem = "would wrap this model a second time, since it has a strategy already"
    elif is_training and seen < count:
        problem = f"sees {seen} of the model's {count} ranks. On a CPU it needs use_cpu=True"
    elif accumulates and is_sharded(model) and not hasattr(model, "config"):
        problem = "accumulates the gradients of a sharded model only if that has a config"
    else:
        return
    raise OptionError(f"This Trainer {problem}. Use loadstone_fsdp.Trainer.")


def _check_stock_accelerator(accelerator: Any, dims: ParallelDims) -> None:
    device, own = dims.backend.device, accelerator.device
    if dims.tp > 1:
        problem = "would give each rank of a tensor-parallel group another batch"
    elif accelerator.num_processes != len(dims.ranks):
        problem = f"sees {accelerator.num_processes} of this model's {len(dims.ranks)} ranks"
        problem += ", since it was made without cpu=True" if device.type == "cpu" else ""
    elif own.type != device.type or own.index not in (None, device.index or 0):
        problem = f"would put the batches on {own}, and the model is on {device}"
    elif dims.param_dtype == torch.float16 and accelerator.scaler is None:
        problem = "would not scale the loss, which param_dtype='fp16' needs"
    elif accelerator.state.dynamo_plugin.backend.value != "NO":
        problem = "would not compile a model that it does not wrap"
    else:
        return
    raise OptionError(f"accelerate's Accelerator {problem}. {USE_SUBCLASS}")


def adopt(accelerator: Any, model: nn.Module, dims: ParallelDims) -> None:
    """Check that an ``Accelerator`` can train the model, and make it save every rank's shards."""
    # This imports torch.distributed.checkpoint, which would slow every load.
    from loadstone_fsdp.accelerate_state import register_state_hooks

    wraps = accelerator.distributed_type.value in ("FSDP", "DEEPSPEED", "MEGATRON_LM")
    if wraps or accelerator.parallelism_config is not None:
        raise OptionError(
            "accelerate is set up to shard this model a second time. Launch with torchrun, or "
            "with an accelerate config that has no FSDP, DeepSpeed or parallelism_config."
        )
    if not dims.dp_axes and dims.dp > 1:
        raise OptionError(
            f"The ranks hold {dims.dp} copies of this model, which would drift apart in training. "
            "Add 'fsdp' or 'ddp' to its strategies."
        )
    if dims.ranks != tuple(range(accelerator.num_processes)):
        raise OptionError(
            "accelerate needs a mesh of all its ranks in their order, with any 'tp' axis last. It "
            f"sees {accelerator.num_processes}, and the model has {list(dims.ranks)}."
        )
    if dims.dp_axes:
        check_no_outer_params(model)
    register_state_hooks(accelerator)
    save_on_all_ranks(model)
