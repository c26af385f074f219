"""What accelerate must know of a model whose ranks and device Loadstone chose."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply
from torch.utils._pytree import tree_leaves
from transformers import TrainingArguments

import loadstone
from loadstone_fsdp.grid import Grid


def on_grid(args: TrainingArguments, grid: Grid) -> TrainingArguments:
    """A copy of the arguments for the model's ranks and device.

    accelerate picks a device by the local rank alone, and sees no ranks on a CPU unless it is told.
    """
    args, device = copy.copy(args), grid.backend.device
    args.accelerator_config = copy.copy(args.accelerator_config)
    if args.use_cpu != (device.type == "cpu") or args.world_size != len(grid.ranks):
        args.use_cpu = device.type == "cpu"
        args.dataloader_pin_memory = args.dataloader_pin_memory and not args.use_cpu
        vars(args).pop("_setup_devices", None)
    if args.device != device and device.type != "cpu":
        state: Any = args.distributed_state
        state.device = vars(args)["_setup_devices"] = device
    return args


class GridAccelerator(Accelerator):  # type: ignore[misc]
    """Gives the ranks of a tensor-parallel group the same batches, and counts those once."""

    grid: Grid

    @property
    def torch_device_mesh(self) -> Any:
        if self.grid.tp == 1:
            return None
        axes = {"dp_shard": len(self.grid.ranks) // self.grid.tp, "tp": self.grid.tp}
        return loadstone.device_mesh(self.grid.backend, axes)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.grid.tp == 1:
            return super().gather_for_metrics(input_data, use_gather_object)
        state = self.gradient_state
        real = state.remainder if state.end_of_dataloader and state.remainder > 0 else None
        if use_gather_object or not all(map(torch.is_tensor, tree_leaves(input_data))):
            groups = gather_object([input_data])[:: self.grid.tp]
            return [sample for group in groups for sample in group][:real]

        def once(joined: torch.Tensor) -> torch.Tensor:
            return torch.cat(joined.chunk(self.num_processes)[:: self.grid.tp])[:real]

        return recursively_apply(once, self.gather(input_data))

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """accelerate's does nothing unless it also casts the forward pass."""
        if self.scaler is None:
            return
        given = self._optimizers if optimizer is None else optimizer
        for each in given if isinstance(given, Iterable) else [given]:
            self.scaler.unscale_(getattr(each, "optimizer", each))
