"""Parameters that every rank holds whole: all of them under ddp, and the unsharded under FSDP.

Beside sharded ones, those that train are replicated ``DTensor``s on the same mesh, since optimizers
and ``clip_grad_norm_`` cannot take a mixture. Such a parameter, or one that computes in another
dtype, has an ordinary twin that takes its place during the forward and the backward pass.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._pytree import tree_map_only

from loadstone_fsdp.averaging import Averager
from loadstone_fsdp.latecomers import refuse_latecomers
from loadstone_fsdp.sharding import local


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each)
    elif hasattr(value, "__dataclass_fields__"):
        yield from _tensors_in([getattr(value, name, None) for name in value.__dataclass_fields__])


class Replica:
    """One parameter as the optimizer sees it (`own`), and as modules compute with it (`twin`)."""

    def __init__(self, own: nn.Parameter, slots: list[tuple[nn.Module, str]], dtype: Any):
        self.own, self._slots, self._dtype = own, slots, dtype or own.dtype
        self.twin, self.in_use, self.watched = own, False, False
        for module, name in slots:
            module._parameters[name] = own
        if isinstance(own, DTensor) or own.dtype != self._dtype:
            self.twin = nn.Parameter(torch.empty(0, device=own.device), own.requires_grad)

    def _put(self, parameter: nn.Parameter) -> None:
        for module, name in self._slots:
            present = module._parameters.get(name)
            if present is self.own or present is self.twin:  # Or else the user has replaced it.
                module._parameters[name] = parameter

    @torch.inference_mode(False)
    def use_twin(self, device: torch.device) -> None:
        self.in_use = True
        if self.twin is not self.own:
            self.twin.data = local(self.own).to(device, self._dtype)
            self.twin.requires_grad_(self.own.requires_grad)
            self._put(self.twin)

    def use_own(self) -> None:
        self.in_use = False
        self._put(self.own)

    def accept(self, average: torch.Tensor) -> None:
        """Take the average of the ranks' ``twin.grad``."""
        own = self.own
        if self.twin is own and own.grad is not None:
            own.grad.copy_(average)
            return
        self._add(average)
        for hook in list((own._post_accumulate_grad_hooks or {}).values()):
            hook(own)

    def _add(self, values: torch.Tensor) -> None:
        own = self.own
        grad = values.to(own.device, own.dtype, copy=True)
        self.twin.grad = None
        if own.grad is not None:
            local(own.grad).add_(grad)
        else:
            own.grad = (
                DTensor(grad, own._spec, requires_grad=False) if isinstance(own, DTensor) else grad
            )

    def defer(self) -> None:
        """Keep a gradient that is not averaged yet unrounded, and where it can be zeroed."""
        if self.twin is not self.own and self.twin.grad is not None:
            self._add(self.twin.grad.to_dense())

    def take_back(self) -> None:
        """Hand the twin all that has accumulated, to be averaged."""
        if self.twin is not self.own and self.own.grad is not None:
            grad, self.own.grad = local(self.own.grad).to(self.twin), None
            self.twin.grad = grad if self.twin.grad is None else grad + self.twin.grad


class Replicas:
    """Hooks on a model that average the gradients of all its ordinary floating parameters."""

    def __init__(
        self,
        model: nn.Module,
        mesh: DeviceMesh,
        param_dtype: torch.dtype | None,
        reduce_dtype: torch.dtype | None,
        beside_shards: bool,
    ):
        slots: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
        for module in model.modules():
            for name, each in module.named_parameters(recurse=False, remove_duplicate=False):
                if (each.is_floating_point() or each.is_complex()) and not isinstance(
                    each, DTensor
                ):
                    slots.setdefault(each, []).append((module, name))
        shard = next((each for each in model.parameters() if isinstance(each, DTensor)), None)
        replicas = {}
        for parameter, places in slots.items():
            own = parameter if shard is None else _beside(shard, parameter)
            dtype = param_dtype if parameter.is_floating_point() else None
            replicas[own] = Replica(own, places, dtype)
        self._all = list(replicas.values())
        self._device = next(iter(slots)).device if slots else torch.device(mesh.device_type)
        self._dtype, self._syncs, self._in_backward = param_dtype, True, False
        self._deferred = False
        # FSDP's collectives share the group, and ranks might not interleave the two alike.
        self._averager = Averager(mesh, reduce_dtype, early=not beside_shards)
        self._entered: list[tuple[nn.Module, list[Replica]]] = []
        self._held: list[Replica] = []
        for module in model.modules():
            inside = [replicas[each] for each in module.parameters() if each in replicas]
            has_twins = any(each.twin is not each.own for each in inside)
            if has_twins or (inside and module is model):
                enter = functools.partial(self._enter, inside)
                module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                module.register_forward_hook(self._leave, always_call=True)
        self._watch(self._all)
        refuse_latecomers(model, {each for r in self._all for each in (r.own, r.twin)})

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Gradients stay on their rank until the first backward pass outside this block."""
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before

    def syncs(self) -> bool:
        return self._syncs

    def _watch(self, replicas: list[Replica]) -> None:
        for replica in replicas:
            if replica.twin.requires_grad and not replica.watched:
                replica.watched = True
                hook = functools.partial(_tell, weakref.ref(self), weakref.ref(replica))
                replica.twin.register_post_accumulate_grad_hook(hook)
                if replica.twin is not replica.own and not isinstance(replica.own, DTensor):
                    replica.twin.register_hook(functools.partial(_through_hooks_of, replica.own))

    def _enter(self, inside: list[Replica], module: nn.Module, *inputs: Any) -> Any:
        if self._in_backward and torch._C._current_graph_task_id() == -1:
            self._release()  # The last backward pass ended in an exception.
            for replica in self._all:
                if replica.twin is not replica.own:
                    replica.twin.grad = None
        taken = [replica for replica in inside if not replica.in_use]
        for replica in taken:
            replica.use_twin(self._device)
        self._watch(taken)
        self._entered.append((module, taken))
        if self._dtype is None or not taken:
            return None
        return tree_map_only(torch.Tensor, self._cast, inputs)

    def _cast(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

    def _leave(self, module: nn.Module, _: object, outputs: object) -> None:
        if not self._entered or self._entered[-1][0] is not module:
            return
        _, taken = self._entered.pop()
        for replica in taken:
            replica.use_own()
        if not self._entered and any(replica.own.requires_grad for replica in taken):
            # A rank must join in even if its batch reaches none of these parameters.
            for tensor in _tensors_in(outputs):
                if tensor.grad_fn is not None:
                    tensor.register_hook(lambda _: self._begin_backward())

    def _begin_backward(self) -> None:
        if self._in_backward:
            return
        self._in_backward = True
        self._held = [replica for replica in self._all if not replica.in_use]
        for replica in self._held:  # Activation checkpointing reads them again.
            replica.use_twin(self._device)
        for replica in self._all if self._deferred and self._syncs else ():
            replica.take_back()
        self._deferred = not self._syncs
        self._averager.begin([each for each in self._all if each.own.requires_grad and self._syncs])
        torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def accumulated(self, replica: Replica) -> None:
        if replica.twin.grad is not None and not self._averager.finishing:
            self._begin_backward()
            self._averager.ready(replica)

    def _end_backward(self) -> None:
        try:
            with torch.no_grad():
                self._averager.finish()
                for replica in self._all if self._deferred else ():
                    replica.defer()
        finally:
            self._release()

    def _release(self) -> None:
        for replica in self._held:
            replica.use_own()
        self._held, self._in_backward = [], False


def _tell(owner: weakref.ref[Replicas], replica: weakref.ref[Replica], _: torch.Tensor) -> None:
    """The references are weak because a cycle through a tensor's hook is never collected."""
    if (replicas := owner()) is not None and (member := replica()) is not None:
        replicas.accumulated(member)


def _through_hooks_of(own: nn.Parameter, grad: torch.Tensor) -> torch.Tensor:
    """Autograd reaches only the twin, and tensor parallel completes some gradients in a hook."""
    for hook in list((own._backward_hooks or {}).values()):
        changed = hook(grad.to(own.dtype))
        grad = grad if changed is None else changed.to(grad.dtype)
    return grad


def _beside(shard: DTensor, parameter: nn.Parameter) -> nn.Parameter:
    """A parameter in the form that an optimizer can take together with the sharded ones."""
    if not parameter.requires_grad:
        return parameter
    mesh = shard.device_mesh
    replicated = DTensor.from_local(parameter.detach(), mesh, [Replicate()] * mesh.ndim)
    values = parameter.detach().to(shard.device)  # The CPU, if shards are offloaded.
    own = nn.Parameter(DTensor(values, replicated._spec, requires_grad=False))
    vars(own).update(vars(parameter))
    return own
