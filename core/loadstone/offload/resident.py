"""Bringing offloaded weights into memory for good, so that they can be changed."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import nn

from loadstone.offload.tensor import OffloadedTensor


def make_resident(model: nn.Module, weights: Iterable[torch.Tensor]) -> None:
    """Replace those of `weights` that are offloaded, wherever `model` has them."""
    resident: dict[object, nn.Parameter] = {
        weight: nn.Parameter(weight._values().clone(), weight.requires_grad)
        for weight in set(weights)
        if isinstance(weight, OffloadedTensor)
    }
    for module in model.modules():
        for name, weight in module._parameters.items():
            if weight in resident:
                module._parameters[name] = resident[weight]
