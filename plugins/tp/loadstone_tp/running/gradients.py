"""Gradients of parameters: summed where several ranks hold one value, and counted once in a norm.

Parameters are plain tensors, so that nothing slows a forward pass. Only ``.grad`` gets a subclass,
through which ``clip_grad_norm_`` and ``GradScaler`` learn of the other ranks' parts.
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

from loadstone_tp.running.collectives import Ranks
from loadstone_tp.split import Held

Hook = Callable[[torch.Tensor], torch.Tensor]


def completing(held: Held | None, ranks: Ranks) -> Hook | None:
    """What turns a rank's gradient into the true one of the values that it holds, if anything."""
    if held is None:
        return ranks.summed
    shared = np.flatnonzero(held.holders > 1)
    if not len(shared):
        return torch.zeros_like if isinstance(held.ranks[ranks.rank], int) else None
    _, own, common = np.intersect1d(held.indices(ranks.rank), shared, return_indices=True)
    rows, places = (torch.from_numpy(each).to(ranks.device) for each in (own, common))

    def hook(gradient: torch.Tensor) -> torch.Tensor:
        shape = list(gradient.shape)
        shape[held.dim] = len(shared)
        parts = gradient.new_zeros(shape)
        ranks.reduce_(parts.index_copy_(held.dim, places, gradient.index_select(held.dim, rows)))
        return gradient.index_copy(held.dim, rows, parts.index_select(held.dim, places))

    return hook


def always(register: Callable[[Any], object], parameter: torch.Tensor, hook: object) -> None:
    """Register a hook on a frozen parameter too, since it may be thawed."""
    trains = parameter.requires_grad
    parameter.requires_grad_(True)
    register(hook)
    parameter.requires_grad_(trains)


@dataclass(frozen=True)
class Part:
    """A gradient's place. `counted` broadcasts to it, and is 0 where an earlier rank counts."""

    ranks: Ranks
    counted: torch.Tensor | None

    def mark(self, parameter: torch.Tensor) -> None:
        gradient: Any = parameter.grad
        if gradient is not None and not isinstance(gradient, _Partial):
            kind: type = type(gradient)
            gradient.__class__ = _partial_class(kind)
            gradient.part = self


def _local(tensor: Any) -> torch.Tensor:
    """Under FSDP a gradient is a ``DTensor``, which takes care of the ranks on that axis."""
    local: torch.Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return local


def _norm(gradient: Any, order: float = 2, **options: Any) -> torch.Tensor:
    part: Part | None = gradient.part if isinstance(gradient, _Partial) else None
    values = gradient.detach()
    if part is not None and part.counted is not None:
        values = values.clone()
        _local(values).mul_(part.counted.to(_local(values).device))
    result: torch.Tensor = torch.linalg.vector_norm(values, order, **options)
    if part is None:
        return result
    own = _local(result)
    wide = own.to(part.ranks.device, torch.promote_types(own.dtype, torch.float32), copy=True)
    if math.isinf(order):
        own.copy_(part.ranks.reduce_(wide, dist.ReduceOp.MAX))
    else:
        own.copy_(part.ranks.reduce_(wide**order) ** (1 / order))
    return result


class _Partial(ABC):
    """One rank's part of a gradient. Every result of an operator on it is an ordinary tensor.

    Its methods are copied into a direct subclass, since a tensor's class can change only to one.
    """

    part: Part

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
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
                part = next(each.part for each in args[0] if isinstance(each, _Partial))
                part.ranks.reduce_(args[1], dist.ReduceOp.MAX)
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: Any) -> Any:
        return self.detach().clone()  # type: ignore[attr-defined]


@functools.cache
def _partial_class(base: type) -> type:
    methods = ("__torch_function__", "__reduce_ex__", "__deepcopy__")
    kind = type(
        f"Partial{base.__name__}", (base,), {name: vars(_Partial)[name] for name in methods}
    )
    _Partial.register(kind)
    return kind
