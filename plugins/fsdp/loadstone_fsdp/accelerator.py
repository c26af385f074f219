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
from loadstone_fsdp.parallel_dims import ParallelDims


def adapt_arguments(args: TrainingArguments, dims: ParallelDims) -> TrainingArguments:
    """A copy of the arguments for the model's ranks and device.

    accelerate picks a device by the local rank alone, and sees no ranks on a CPU unless it is told.
    """
    args, device = copy.copy(args), dims.backend.device
    args.accelerator_config = copy.copy(args.accelerator_config)
    if args.use_cpu != (device.type == "cpu") or args.world_size != len(dims.ranks):
        args.use_cpu = device.type == "cpu"
        args.dataloader_pin_memory = args.dataloader_pin_memory and not args.use_cpu
        vars(args).pop("_setup_devices", None)  # This cached property then runs again.
    if args.device != device and device.type != "cpu":
        state: Any = args.distributed_state
        state.device = vars(args)["_setup_devices"] = device
    return args


class MeshAccelerator(Accelerator):  # type: ignore[misc]
    """Gives the ranks of a tensor-parallel group the same batches, and counts those once."""

    dims: ParallelDims

    @property
    def torch_device_mesh(self) -> Any:
        if self.dims.tp == 1:
            return None
        axes = {"dp_shard": self.dims.dp, "tp": self.dims.tp}
        return loadstone.device_mesh(self.dims.backend, axes)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if self.dims.tp == 1:
            return super().gather_for_metrics(input_data, use_gather_object)
        state = self.gradient_state
        # The last batch is padded with repeated samples, which do not count.
        count = state.remainder if state.end_of_dataloader and state.remainder > 0 else None
        if use_gather_object or not all(map(torch.is_tensor, tree_leaves(input_data))):
            groups = gather_object([input_data])[:: self.dims.tp]
            return [sample for group in groups for sample in group][:count]

        def drop_tp_duplicates(gathered: torch.Tensor) -> torch.Tensor:
            return torch.cat(gathered.chunk(self.num_processes)[:: self.dims.tp])[:count]

        return recursively_apply(drop_tp_duplicates, self.gather(input_data))

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """accelerate's method does nothing unless accelerate also autocasts the forward pass."""
        if self.scaler is None:
            return
        optimizers = self._optimizers if optimizer is None else optimizer
        if not isinstance(optimizers, Iterable):
            optimizers = [optimizers]
        for each in optimizers:
            self.scaler.unscale_(getattr(each, "optimizer", each))
