"""Collectives with their gradients. The gradient of a whole tensor is whole on every rank."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F


@dataclass(frozen=True, eq=False)
class Ranks:
    """Those that share one model."""

    group: dist.ProcessGroup
    rank: int
    size: int
    device: torch.device

    def __reduce__(self) -> Any:
        raise TypeError("A tensor-parallel model cannot be copied or pickled. Use loadstone.save.")

    def reduce_(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        dist.all_reduce(tensor, op, self.group)
        return tensor

    def summed(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.reduce_(tensor.clone(memory_format=torch.contiguous_format))

    def joined(self, part: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
        """Along the last dim. Collectives want parts of one size."""
        padded = F.pad(part, (0, max(sizes) - part.shape[-1])).contiguous()
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded, self.group)
        return torch.cat([each[..., :size] for each, size in zip(parts, sizes, strict=True)], -1)

    def own(self, whole: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
        return whole.narrow(-1, sum(sizes[: self.rank]), sizes[self.rank])


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, ranks: Ranks) -> torch.Tensor:
        ctx.ranks = ranks
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if gradient.requires_grad:  # For a gradient of this gradient, here and below.
            return leave(gradient, ctx.ranks), None
        return ctx.ranks.summed(gradient), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, summand: torch.Tensor, ranks: Ranks) -> torch.Tensor:
        ctx.ranks = ranks
        return ranks.summed(summand)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return enter(gradient, ctx.ranks), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, ranks: Ranks, sizes: Sequence[int]) -> torch.Tensor:
        ctx.ranks, ctx.sizes = ranks, sizes
        return ranks.joined(part, sizes)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if gradient.requires_grad:
            return scatter(gradient, ctx.ranks, ctx.sizes), None, None
        return ctx.ranks.own(gradient, ctx.sizes).contiguous(), None, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, ranks: Ranks, sizes: Sequence[int]) -> torch.Tensor:
        ctx.ranks, ctx.sizes = ranks, sizes
        return ranks.own(whole, sizes).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if gradient.requires_grad:
            return gather(gradient, ctx.ranks, ctx.sizes), None, None
        return ctx.ranks.joined(gradient, ctx.sizes), None, None


def _applied(function: Any, *arguments: object) -> torch.Tensor:
    result: torch.Tensor = function.apply(*arguments)
    return result


def enter(whole: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """A whole tensor of which each rank is about to make its own use."""
    return _applied(_Enter, whole, ranks) if whole.requires_grad else whole


def leave(summand: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    """The sum over the ranks. It may be written over `summand`."""
    if summand.requires_grad:
        return _applied(_Leave, summand, ranks)
    return ranks.reduce_(summand.contiguous())


def gather(part: torch.Tensor, ranks: Ranks, sizes: Sequence[int]) -> torch.Tensor:
    return _applied(_Gather, part, ranks, sizes)


def scatter(whole: torch.Tensor, ranks: Ranks, sizes: Sequence[int]) -> torch.Tensor:
    return _applied(_Scatter, whole, ranks, sizes)
