"""Hooks that all-reduce the gradients of every parameter that is not sharded.

They do the job of ``DistributedDataParallel``, which returns a wrapper in place of the model and
cannot take over the parameters that FSDP leaves unsharded.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_map_only

import loadstone
from loadstone_fsdp.grad_reducer import GradReducer
from loadstone_fsdp.options import FSDP
from loadstone_fsdp.replicated_param import ReplicatedParam
from loadstone_fsdp.sharding import as_dtensor, is_in_backward
from loadstone_fsdp.unit_assignment import Slot, walk_slots
from loadstone_fsdp.unmanaged_params import UnmanagedParams


class DDPHooks:
    """Swaps compute parameters in for forward and backward, and drives a `GradReducer`."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh, options: Any):
        slots = defaultdict(list)
        for param, slot, _ in walk_slots(model):
            if (param.is_floating_point() or param.is_complex()) and not isinstance(param, DTensor):
                slots[param].append(slot)
        self._model, self._params = model, list[ReplicatedParam]()
        self._device = next(iter(slots)).device if slots else torch.device(mesh.device_type)
        self._param_dtype = options.param_dtype
        # FSDP's collectives use the same group, and ranks might interleave the two differently.
        self._reducer = GradReducer(mesh, options.reduce_dtype, not isinstance(options, FSDP))
        self.sync_grads, self._has_stashed_grads, self._in_backward = True, False, False
        #: The modules whose forward is running, and the parameters that each has swapped in.
        self._forward_stack: list[tuple[nn.Module, list[ReplicatedParam]]] = []
        self._swapped_for_backward: list[ReplicatedParam] = []
        #: The parameters that each hooked module swaps in.
        self._inside: dict[nn.Module, list[ReplicatedParam]] = {}
        self._unmanaged = UnmanagedParams(model, mesh, self._device)

        sharded = next((param for param in model.parameters() if isinstance(param, DTensor)), None)
        #: Where shards are kept, which is the CPU if they are offloaded.
        self._shard_place = None if sharded is None else (sharded.device_mesh, sharded.device)
        self._hook(model)
        self._manage({self._as_main(p) if p.requires_grad else p: at for p, at in slots.items()})
        self._unmanaged.watch()
        loadstone.register_adopter(model, self._adopt, "fsdp")

    def _as_main(self, param: nn.Parameter) -> nn.Parameter:
        return param if self._shard_place is None else _replicate(param, *self._shard_place)

    def _adopt(self, may_replace: bool) -> None:
        """New parameters stay plain tensors, unless they would train beside ``DTensor``s."""
        as_main = self._as_main if self._unmanaged.trains_dtensors() else None
        if slots := self._unmanaged.take(as_main, may_replace):
            self._manage(slots)

    def _manage(self, slots: Mapping[nn.Parameter, list[Slot]]) -> None:
        params = {
            main: ReplicatedParam(main, at, self._param_dtype if main.is_floating_point() else None)
            for main, at in slots.items()
        }
        self._params += params.values()
        self._unmanaged.replicated.update(params, (each.compute_param for each in params.values()))
        for module in self._model.modules():
            inside = [params[param] for param in module.parameters() if param in params]
            if module in self._inside or any(param.has_copy for param in inside):
                self._hook(module).extend(inside)
        self._register_grad_hooks(list(params.values()))

    def _hook(self, module: nn.Module) -> list[ReplicatedParam]:
        if module not in self._inside:
            pre_forward = partial(self._pre_forward, self._inside.setdefault(module, []))
            module.register_forward_pre_hook(pre_forward, prepend=True, with_kwargs=True)
            module.register_forward_hook(self._post_forward, always_call=True)
        return self._inside[module]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients stay on their rank until the first backward pass outside this block."""
        before, self.sync_grads = self.sync_grads, False
        try:
            yield
        finally:
            self.sync_grads = before

    def _register_grad_hooks(self, params: list[ReplicatedParam]) -> None:
        for param in params:
            if param.compute_param.requires_grad and not param.has_grad_hook:
                param.has_grad_hook = True
                # The references are weak because a cycle through a tensor's hook is never freed.
                hook = partial(self._post_accumulate_grad, weakref.ref(self), weakref.ref(param))
                param.compute_param.register_post_accumulate_grad_hook(hook)
                if param.has_copy and not isinstance(param.main_param, DTensor):
                    param.compute_param.register_hook(partial(_run_hooks_of, param.main_param))

    def _pre_forward(self, inside: list[ReplicatedParam], module: nn.Module, *inputs: Any) -> Any:
        if self._in_backward and not is_in_backward():
            self._leave_backward()  # The last backward pass ended in an exception.
            for param in self._params:
                if param.has_copy:
                    param.compute_param.grad = None
        swapped = self._swap_in(inside)
        self._register_grad_hooks(swapped)
        self._forward_stack.append((module, swapped))
        if self._param_dtype is None or not swapped:
            return None
        return tree_map_only(torch.Tensor, self._cast_input, inputs)

    def _swap_in(self, params: list[ReplicatedParam]) -> list[ReplicatedParam]:
        """Return the parameters that were not swapped in yet, for the caller to swap out."""
        swapped = [param for param in params if not param.is_swapped_in]
        for param in swapped:
            param.swap_in(self._device)
        return swapped

    def _cast_input(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._param_dtype) if tensor.is_floating_point() else tensor

    def _post_forward(self, module: nn.Module, _: object, outputs: object) -> None:
        if not self._forward_stack or self._forward_stack[-1][0] is not module:
            return
        _, swapped = self._forward_stack.pop()
        for param in swapped:
            param.swap_out()
        if not self._forward_stack and any(param.main_param.requires_grad for param in swapped):
            # A rank must join the all-reduce even if its batch reaches none of these parameters.
            for tensor in _find_tensors(outputs):
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: self._pre_backward())

    def _pre_backward(self) -> None:
        if self._in_backward:
            return
        self._in_backward = True
        # Activation checkpointing reads the parameters again.
        self._swapped_for_backward = self._swap_in(self._params)
        if self.sync_grads and self._has_stashed_grads:
            for param in self._params:
                param.unstash_grad()
        self._has_stashed_grads = not self.sync_grads
        trainable = [param for param in self._params if param.main_param.requires_grad]
        self._reducer.prepare(trainable if self.sync_grads else [])
        torch.autograd.Variable._execution_engine.queue_callback(self._post_backward)

    @staticmethod
    def _post_accumulate_grad(
        hooks_ref: weakref.ref[DDPHooks], param_ref: weakref.ref[ReplicatedParam], _: torch.Tensor
    ) -> None:
        hooks, param = hooks_ref(), param_ref()
        if hooks is not None and param is not None and param.compute_param.grad is not None:
            hooks._pre_backward()
            hooks._reducer.mark_ready(param)

    @torch.no_grad()
    def _post_backward(self) -> None:
        try:
            self._reducer.finalize()
            if self._has_stashed_grads:
                for param in self._params:
                    param.stash_grad()
        finally:
            self._leave_backward()

    def _leave_backward(self) -> None:
        for param in self._swapped_for_backward:
            param.swap_out()
        self._swapped_for_backward, self._in_backward = [], False


def _run_hooks_of(main_param: nn.Parameter, grad: torch.Tensor) -> torch.Tensor:
    """Autograd never reaches `main_param`, whose hooks tensor parallel needs to sum gradients."""
    for hook in list((main_param._backward_hooks or {}).values()):
        if (changed := hook(grad.to(main_param.dtype))) is not None:
            grad = changed.to(grad.dtype)
    return grad


def _replicate(param: nn.Parameter, mesh: DeviceMesh, device: torch.device) -> nn.Parameter:
    """Optimizers and ``clip_grad_norm_`` cannot take a mixture of tensors and ``DTensor``s."""
    like = DTensor.from_local(param.detach(), mesh, [Replicate()] * mesh.ndim)
    replicated = nn.Parameter(as_dtensor(param.detach().to(device), like), param.requires_grad)
    vars(replicated).update(vars(param))
    return replicated


def _find_tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _find_tensors(item)
    elif isinstance(value, dict):
        yield from _find_tensors(list(value.values()))
    elif hasattr(value, "__dataclass_fields__"):
        yield from _find_tensors([getattr(value, key, None) for key in value.__dataclass_fields__])
