"""The dense head of a low-bit model, which is the largest weight that each token reads.

Pickled models name `Head` and its attribute `_kernel`. They must keep those names, and stay here.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from loadstone.base.readonly import ReadOnlyTensor, operand
from loadstone.lowbit.module import needs_torch

Kernel = Callable[[torch.Tensor, torch.Tensor], torch.Tensor | None]


class Head(nn.Linear):
    """An ordinary linear layer that gives its product to a backend's kernel in inference."""

    _kernel: Kernel | None = None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight, kernel = self.weight, self._kernel
        is_inference = not (self.training or torch.is_grad_enabled() or is_dynamo_compiling())
        is_readable = type(weight) is nn.Parameter or isinstance(weight, ReadOnlyTensor)
        is_plain = is_readable and self.bias is None
        # The inputs are examined last, since torch.fx passes a proxy that cannot be.
        if kernel is not None and is_inference and is_plain and not needs_torch(input):
            outputs = kernel(operand(weight), input)
            if outputs is not None:
                return outputs
        return super().forward(input)


def give_kernel(head: nn.Module | None, kernel: Kernel) -> None:
    if type(head) is nn.Linear:
        head.__class__ = Head
        vars(head)["_kernel"] = kernel


def take_kernels_away(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is Head:
            module.__class__ = nn.Linear  # type: ignore[assignment]
            del vars(module)["_kernel"]
