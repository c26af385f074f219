"""accelerate's ``Accelerator`` for a training loop, on the ranks and the device of a model."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from accelerate.scheduler import AcceleratedScheduler
from torch import nn

from loadstone import OptionError
from loadstone_fsdp.accelerator import MeshAccelerator
from loadstone_fsdp.grad_scaler import GradScaler
from loadstone_fsdp.parallel_dims import find_parallel_dims
from loadstone_fsdp.stock_training import adopt


class Accelerator(MeshAccelerator):
    """``accelerate.Accelerator`` for a model with any strategy, tensor parallel included.

    It takes the model, and then that class's options by keyword. The ranks of a tensor-parallel
    group get the same batches, and count as one process for schedulers and metrics.
    """

    def __init__(self, model: nn.Module, **options: Any):
        dims = find_parallel_dims(model) if isinstance(model, nn.Module) else None
        if dims is None:
            raise OptionError(
                "loadstone_fsdp.Accelerator needs a model that was loaded with strategy=, or "
                "passed to loadstone.distribute. For any other, use accelerate.Accelerator."
            )
        self.dims, device = dims, dims.backend.device
        if options.setdefault("cpu", device.type == "cpu") != (device.type == "cpu"):
            raise OptionError(f"The model is on {device}. Leave out cpu=.")
        super().__init__(**options)
        if device.type != "cpu":  # accelerate picks a device by the local rank alone.
            self.state.device = device
            dims.backend.activate()
        if dims.tp > 1:
            if self.dispatch_batches:
                raise OptionError(
                    "dispatch_batches=True would give each rank of a tensor-parallel group another "
                    "batch. Leave it out."
                )
            config: Any = self.dataloader_config  # type: ignore[has-type]
            self.dataloader_config = dataclasses.replace(config, dispatch_batches=False)
        if self.scaler is not None or dims.param_dtype == torch.float16:  # type: ignore[has-type]
            handler = self.scaler_handler
            self.scaler = GradScaler(model, **(handler.to_kwargs() if handler else {}))
        adopt(self, model, dims)
        self._models.append(model)  # A state then has the weights even if `prepare` never saw them.

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        if (dims := find_parallel_dims(model)) is None:
            return super().prepare_model(model, device_placement, evaluation_mode)
        adopt(self, model, dims)
        if (inner := getattr(model, "_orig_mod", model)) in self._models:
            self._models.remove(inner)
        # In this mode accelerate adds autocast and compiles, but neither moves nor wraps.
        return super().prepare_model(model, False, evaluation_mode=True)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        prepared = super().prepare_scheduler(scheduler)
        if self.dims.tp == 1 or prepared.split_batches or not prepared.step_with_optimizer:
            return prepared
        index = self._schedulers.index(prepared)
        self._schedulers[index] = _GroupScheduler(prepared, self.dims.dp)
        return self._schedulers[index]


class _GroupScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """Steps once for each tensor-parallel group, where accelerate's steps once for each rank."""

    def __init__(self, prepared: Any, groups: int):
        super().__init__(prepared.scheduler, prepared.optimizers, split_batches=True)
        self._groups = groups

    def step(self, *args: Any, **kwargs: Any) -> None:
        for _ in range(self._groups if self.gradient_state.sync_gradients else 1):
            # OneCycleLR raises beyond its last step, which a padded last batch can reach.
            if self.scheduler._step_count <= getattr(self.scheduler, "total_steps", float("inf")):
                super().step(*args, **kwargs)
