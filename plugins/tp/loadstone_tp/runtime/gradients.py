"""Gradients of parameters: all-reduced where ranks hold replicas, and counted once in a norm.

Parameters are plain tensors, so that nothing slows a forward pass. Only ``.grad`` gets a subclass,
through which ``clip_grad_norm_`` and ``GradScaler`` take in the other ranks' shards.
"""

from __future__ import annotations

import functools
import math
from abc import ABC
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from loadstone import Param, holding
from loadstone_tp.plan import ParamSharding
from loadstone_tp.runtime.collectives import TPGroup

_Hook = Callable[[torch.Tensor], torch.Tensor]
_HOOKED = "_tensor_parallel_hooked"


def add_gradient_hooks(param: Param, sharding: ParamSharding | None, tp: TPGroup) -> None:
    """A parameter with no `sharding` is replicated, and has a partial gradient."""
    tensor = param.module._parameters.get(param.attribute)
    if tensor is None or not tensor.is_floating_point():
        return  # It is a buffer or a low-bit weight.
    hook = tp.all_reduce if sharding is None else _make_replica_hook(sharding, tp)
    if hook is not None:
        _hook_gradient(param, hook)
    if sharding is not None:
        shard = GradShard(tp, _make_norm_mask(param, sharding, tp.rank))
        _register(tensor.register_post_accumulate_grad_hook, tensor, shard.attach)


def _make_replica_hook(sharding: ParamSharding, tp: TPGroup) -> _Hook | None:
    """All-reduce the gradient at indices that several ranks hold, and keep zero shards at zero."""
    replicated, dim = np.flatnonzero(sharding.replica_counts > 1), sharding.dim
    if not len(replicated):
        return torch.zeros_like if tp.rank in sharding.zero_ranks else None
    _, *indices = np.intersect1d(sharding.held_by(tp.rank), replicated, return_indices=True)
    in_shard, in_buffer = (torch.from_numpy(each).to(tp.device) for each in indices)

    def hook(grad: torch.Tensor) -> torch.Tensor:
        buffer = grad.new_zeros(*grad.shape[:dim], len(replicated), *grad.shape[dim + 1 :])
        tp.all_reduce_(buffer.index_copy_(dim, in_buffer, grad.index_select(dim, in_shard)))
        return grad.index_copy(dim, in_shard, buffer.index_select(dim, in_buffer))

    return hook


def _hook_gradient(param: Param, hook: _Hook) -> None:
    """FSDP gives a module another tensor while it computes, and that one gets the gradient."""

    def hook_once(module: nn.Module, *_: object) -> None:
        tensor = module._parameters[param.attribute]
        if tensor is not None and not isinstance(tensor, DTensor) and _HOOKED not in vars(tensor):
            vars(tensor)[_HOOKED] = True
            _register(tensor.register_hook, tensor, hook)

    hook_once(param.module)
    if isinstance(param.module._parameters[param.attribute], DTensor):
        param.module.register_forward_pre_hook(torch.compiler.disable(hook_once))


def _register(register: Callable[[Any], object], parameter: torch.Tensor, hook: object) -> None:
    """Register a hook even on a frozen parameter, since it may be unfrozen later."""
    requires_grad = parameter.requires_grad
    parameter.requires_grad_(True)
    register(hook)
    parameter.requires_grad_(requires_grad)


def _make_norm_mask(param: Param, sharding: ParamSharding, rank: int) -> torch.Tensor | None:
    if sharding.replica_counts.max() == 1:
        return None
    first = torch.from_numpy(sharding.first_replica_mask(rank))
    pieces = holding(param.module, param.attribute).pieces
    if not pieces:
        return None
    mask = torch.cat([first[full.slices[sharding.dim]] for _, full in pieces])
    return mask.view(-1, *[1] * (len(param.shape) - 1 - sharding.dim))


@dataclass(frozen=True)
class GradShard:
    """How a gradient is sharded. `norm_mask` is False at the replicas that another rank counts."""

    tp: TPGroup
    norm_mask: torch.Tensor | None

    def attach(self, parameter: torch.Tensor) -> None:
        grad: Any = parameter.grad
        if grad is not None and not isinstance(grad, _ShardedGrad):
            base: type = type(grad)
            grad.__class__, grad.shard = _sharded_grad_class(base), self


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """Under FSDP a gradient is a ``DTensor``, which itself reduces over the ranks on that axis."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _norm(grad: Any, order: float, **options: Any) -> torch.Tensor:
    shard, values = grad.shard if isinstance(grad, _ShardedGrad) else None, grad.detach()
    if shard is not None and shard.norm_mask is not None:
        values = values.clone()
        _local(values).mul_(shard.norm_mask.to(_local(values).device))
    norm: torch.Tensor = torch.linalg.vector_norm(values, order, **options)
    if shard is None:
        return norm
    local = _local(norm)
    wide = local.to(shard.tp.device, torch.promote_types(local.dtype, torch.float32), copy=True)
    if math.isinf(order):
        local.copy_(shard.tp.all_reduce_(wide, dist.ReduceOp.MAX))
    else:
        local.copy_(shard.tp.all_reduce_(wide**order) ** (1 / order))
    return norm


class _ShardedGrad(ABC):
    """One rank's shard of a gradient. Every result of an operator on it is an ordinary tensor.

    A tensor's class can change only to a direct subclass, so these methods are copied into one.
    """

    shard: GradShard

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in (torch.linalg.vector_norm, torch._foreach_norm) and 0 < len(args) <= 2:
                options = {key: value for key, value in kwargs.items() if key != "ord"}
                order = args[1] if len(args) > 1 else kwargs.get("ord", 2)
                if order > 0 and options.keys() <= {"dtype"}:
                    if func is torch._foreach_norm:
                        return tuple(_norm(each, order, **options) for each in args[0])
                    return _norm(args[0], order, **options)
            result = func(*args, **kwargs)
            if func is torch._amp_foreach_non_finite_check_and_unscale_:
                # An overflow on one rank must make all of them skip the step.
                shard = next(each.shard for each in args[0] if isinstance(each, _ShardedGrad))
                shard.tp.all_reduce_(args[1], dist.ReduceOp.MAX)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: Any) -> Any:
        return self.detach().clone()  # type: ignore[attr-defined]


@functools.cache
def _sharded_grad_class(base: type) -> type:
    names = ("__torch_function__", "__reduce_ex__", "__deepcopy__")
    methods = {name: vars(_ShardedGrad)[name] for name in names}
    return _ShardedGrad.register(type(f"Partial{base.__name__}", (base,), methods))
