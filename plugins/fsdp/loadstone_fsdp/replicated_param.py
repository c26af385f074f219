"""A parameter of which every rank holds a copy: each one under ddp, an unsharded one under FSDP."""

from __future__ import annotations

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from loadstone_fsdp.sharding import as_dtensor, to_local
from loadstone_fsdp.unit_assignment import Slot


class ReplicatedParam:
    """A parameter as the optimizer sees it (`main_param`), and as modules do (`compute_param`).

    The two are one object, unless `main_param` is a ``DTensor`` or ``param_dtype`` is not its
    dtype. Then `compute_param` is a plain tensor that takes its place during forward and backward.
    """

    def __init__(self, main_param: nn.Parameter, slots: list[Slot], dtype: torch.dtype | None):
        self.main_param = self.compute_param = main_param
        self._slots, self._dtype = slots, dtype or main_param.dtype
        self.is_swapped_in = self.has_grad_hook = False
        self.has_copy = isinstance(main_param, DTensor) or main_param.dtype != self._dtype
        if self.has_copy:
            empty = torch.empty(0, device=main_param.device)
            self.compute_param = nn.Parameter(empty, main_param.requires_grad)
        for module, name in slots:
            module._parameters[name] = main_param

    @torch.inference_mode(False)
    def swap_in(self, device: torch.device) -> None:
        self.is_swapped_in = True
        if self.has_copy:
            self.compute_param.data = to_local(self.main_param).to(device, self._dtype)
            self.compute_param.requires_grad_(self.main_param.requires_grad)
            self._set_on_modules(self.compute_param)

    def swap_out(self) -> None:
        self.is_swapped_in = False
        self._set_on_modules(self.main_param)

    def _set_on_modules(self, param: nn.Parameter) -> None:
        """A parameter that the user has put in a slot meanwhile stays there."""
        for module, name in self._slots:
            current = module._parameters.get(name)
            if current is self.main_param or current is self.compute_param:
                module._parameters[name] = param

    def set_reduced_grad(self, grad: torch.Tensor) -> None:
        """Replace this rank's ``compute_param.grad`` with the average over all ranks."""
        main = self.main_param
        if not self.has_copy and main.grad is not None:
            main.grad.copy_(grad)
            return
        self._accumulate_main_grad(grad)
        for hook in list((main._post_accumulate_grad_hooks or {}).values()):
            hook(main)

    def stash_grad(self) -> None:
        """Move an unreduced gradient to `main_param`, in whose dtype it adds up and is zeroed."""
        if self.has_copy and self.compute_param.grad is not None:
            self._accumulate_main_grad(self.compute_param.grad.to_dense())

    def unstash_grad(self) -> None:
        """Move all that has accumulated back to `compute_param`, to be all-reduced."""
        main, compute = self.main_param, self.compute_param
        if self.has_copy and main.grad is not None:
            grad, main.grad = to_local(main.grad).to(compute), None
            compute.grad = grad if compute.grad is None else grad + compute.grad

    def _accumulate_main_grad(self, grad: torch.Tensor) -> None:
        main = self.main_param
        grad = grad.to(main.device, main.dtype, copy=True)
        self.compute_param.grad = None
        if main.grad is not None:
            to_local(main.grad).add_(grad)
        else:
            main.grad = as_dtensor(grad, main) if isinstance(main, DTensor) else grad
