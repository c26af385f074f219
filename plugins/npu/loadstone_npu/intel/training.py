"""A guard that makes a backward pass fail, since the NPU computes no gradients."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import nn

from loadstone import LoadstoneError


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, outputs: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return outputs.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise LoadstoneError(
            "This model is on the Intel NPU, which cannot train or compute gradients. Load it "
            "with device='cpu' or on a GPU for that, save it, and load the result on the NPU."
        )


def forward_only(outputs: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
    """`outputs`, such that a backward pass to any of their `sources` is refused, not lost."""
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in (outputs, *sources))):
        return outputs
    guarded: torch.Tensor = _ForwardOnly.apply(outputs, *sources)  # type: ignore[no-untyped-call]
    return guarded


def refuse_backward(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """A forward hook for low-bit layers, whose gradients the CPU would otherwise take over."""
    return forward_only(outputs) if isinstance(outputs, torch.Tensor) else outputs
