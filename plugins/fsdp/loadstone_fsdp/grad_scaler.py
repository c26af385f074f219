"""Loss scaling for float16."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from loadstone_fsdp.parallel_dims import find_parallel_dims
from loadstone_fsdp.process_group import get_cpu_group


class GradScaler(torch.amp.GradScaler):
    """``torch.amp.GradScaler`` for a model on several ranks: if one overflows, all skip the step.

    It takes that class's options, and its device from the model.
    """

    def __init__(self, model: nn.Module, **options: Any):
        dims = find_parallel_dims(model)
        device = dims.backend.device if dims else next(model.parameters()).device
        super().__init__(device.type, **options)
        self._group = get_cpu_group(model)

    def _unscale_grads_(self, *args: Any, **kwargs: Any) -> dict[torch.device, torch.Tensor]:
        found_inf = super()._unscale_grads_(*args, **kwargs)
        if self._group is not None:
            overflowed = any(flag.item() for flag in found_inf.values())
            on_any_rank = torch.tensor(float(overflowed), device="cpu")
            dist.all_reduce(on_any_rank, dist.ReduceOp.MAX, self._group)
            for flag in found_inf.values():
                flag.copy_(on_any_rank)
        return found_inf
