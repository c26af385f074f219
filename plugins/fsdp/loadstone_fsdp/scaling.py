"""Loss scaling for float16."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from loadstone_fsdp.grid import grid_of, host_group


class GradScaler(torch.amp.GradScaler):
    """``torch.amp.GradScaler`` for a model on several ranks: if one overflows, all skip the step.

    It takes that class's options, and its device from the model.
    """

    def __init__(self, model: nn.Module, **options: Any):
        grid = grid_of(model)
        device = grid.backend.device if grid else next(model.parameters()).device
        super().__init__(device.type, **options)
        self._group = host_group(model)

    def _unscale_grads_(self, *args: Any, **options: Any) -> dict[torch.device, torch.Tensor]:
        found = super()._unscale_grads_(*args, **options)
        if self._group is not None:
            overflow = torch.tensor(
                float(any(flag.item() for flag in found.values())), device="cpu"
            )
            dist.all_reduce(overflow, dist.ReduceOp.MAX, self._group)
            for flag in found.values():
                flag.copy_(overflow)
        return found
