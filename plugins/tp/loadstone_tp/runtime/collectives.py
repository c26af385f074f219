"""The tensor-parallel group, and its differentiable collectives under Megatron's names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

# The backward pass of each collective is its conjugate.
_CONJUGATES = {"copy": "reduce", "reduce": "copy", "gather": "scatter", "scatter": "gather"}


@dataclass(frozen=True, eq=False)
class TPGroup:
    """The ranks that share one model. `sizes` are those of their shards of the last dim."""

    group: dist.ProcessGroup
    rank: int
    size: int
    device: torch.device

    def __reduce__(self) -> Any:
        raise TypeError(
            "A tensor-parallel model cannot be copied or pickled. Use loadstone.save. If peft is "
            "copying a layer for modules_to_save, pass that adapter's config to load as lora=."
        )

    def all_reduce_(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        dist.all_reduce(tensor, op, self.group)
        return tensor

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self.all_reduce_(tensor.clone(memory_format=torch.contiguous_format))

    def all_gather(self, shard: Tensor, sizes: Sequence[int]) -> Tensor:
        padded = F.pad(shard, (0, max(sizes) - shard.shape[-1])).contiguous()
        shards = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(shards, padded, self.group)
        return torch.cat([each[..., :size] for each, size in zip(shards, sizes, strict=True)], -1)

    def local_shard(self, full: Tensor, sizes: Sequence[int]) -> Tensor:
        return full.narrow(-1, sum(sizes[: self.rank]), sizes[self.rank])


class SimulatedGroup(TPGroup):
    """Makes the tensors that the collectives would, and has no other ranks."""

    def all_reduce_(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        return tensor

    def all_gather(self, shard: Tensor, sizes: Sequence[int]) -> Tensor:
        return torch.cat([shard.new_empty(*shard.shape[:-1], size) for size in sizes], -1)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, kind: str, tp: TPGroup, sizes: Sequence[int]) -> Tensor:
        ctx.kind, ctx.tp, ctx.sizes = kind, tp, sizes
        return _run(tensor, kind, tp, sizes)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # A gradient that requires a gradient itself is for a double backward pass.
        run = _run_with_grad if grad.requires_grad else _run
        return run(grad, _CONJUGATES[ctx.kind], ctx.tp, ctx.sizes), None, None, None


def _run(tensor: Tensor, kind: str, tp: TPGroup, sizes: Sequence[int]) -> Tensor:
    if kind == "copy":
        return tensor.view_as(tensor)
    if kind == "reduce":
        return tp.all_reduce(tensor)
    if kind == "gather":
        return tp.all_gather(tensor, sizes)
    return tp.local_shard(tensor, sizes).clone(memory_format=torch.contiguous_format)


def _run_with_grad(tensor: Tensor, kind: str, tp: TPGroup, sizes: Sequence[int] = ()) -> Tensor:
    result: Tensor = _Collective.apply(tensor, kind, tp, sizes)  # type: ignore[no-untyped-call]
    return result


def copy_to_tp(full: Tensor, tp: TPGroup) -> Tensor:
    """The identity, whose gradient is all-reduced."""
    return _run_with_grad(full, "copy", tp) if full.requires_grad else full


def reduce_from_tp(partial: Tensor, tp: TPGroup) -> Tensor:
    """An all-reduce, whose gradient is the identity. It may overwrite `partial`."""
    if partial.requires_grad:
        return _run_with_grad(partial, "reduce", tp)
    return tp.all_reduce_(partial.contiguous())


def gather_from_tp(shard: Tensor, tp: TPGroup, sizes: Sequence[int]) -> Tensor:
    return _run_with_grad(shard, "gather", tp, sizes)


def scatter_to_tp(full: Tensor, tp: TPGroup, sizes: Sequence[int]) -> Tensor:
    return _run_with_grad(full, "scatter", tp, sizes)
