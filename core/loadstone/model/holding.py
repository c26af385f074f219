"""Which regions of a full tensor a rank holds, and which ranks share a model."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from loadstone.base.errors import LoadstoneError
from loadstone.distributed.process_group import has_group
from loadstone.lazy.region import Region
from loadstone.plugins.strategy import Shard

_SHARDS, _RANKS = "_loadstone_shards", "_loadstone_ranks"


@dataclass(frozen=True)
class Holding:
    """A rank's shard of a tensor.

    Attributes:
        shape: the shape of the full tensor.
        pieces: pairs of a region of the rank's local tensor, and the region of the full tensor
            that it holds. Padding is in no piece, and other ranks may hold the same pieces.
    """

    shape: tuple[int, ...]
    pieces: tuple[tuple[Region, Region], ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], shard: Shard | None = None) -> Holding:
        shard = shard or Shard(Region.whole(shape))
        local = Region.whole(shard.shape)
        if shard.spans is None:
            return cls(shape, ((local, shard.region),))
        pieces, at = [], 0
        for span in shard.spans:
            if isinstance(span, range):
                full = shard.region.along(shard.dim, span.start, span.stop)
                pieces.append((local.along(shard.dim, at, at + len(span)), full))
            at += len(span) if isinstance(span, range) else span
        return cls(shape, tuple(pieces))

    def within(self, kept: Region) -> Holding:
        """What is left if the rank keeps only this region of its local tensor."""
        origin = Region.whole(kept.shape)
        overlaps = ((local.overlap(kept), local, full) for local, full in self.pieces)
        pieces = [
            (part.moved(kept, origin), part.moved(local, full))
            for part, local, full in overlaps
            if part.numel
        ]
        return Holding(self.shape, tuple(pieces))


def record_shard(module: nn.Module, attribute: str, shape: tuple[int, ...], shard: Shard) -> None:
    """Say that a module holds only `shard` of a tensor of `shape`, for `holding` and `save`."""
    vars(module).setdefault(_SHARDS, {})[attribute] = Holding.of(shape, shard)


def recorded_holding(module: nn.Module, attribute: str, shape: tuple[int, ...]) -> Holding:
    """The holding of a tensor of `shape`, leaving aside any further sharding as a ``DTensor``."""
    recorded: Holding | None = vars(module).get(_SHARDS, {}).get(attribute)
    return recorded or Holding.of(shape)


def is_sharded(module: nn.Module) -> bool:
    """Whether a module computes with only a shard of one of its own tensors."""
    return _SHARDS in vars(module)


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "placements") and hasattr(tensor, "to_local")


def local_shard(tensor: Any) -> tuple[torch.Tensor, Region]:
    """A tensor's values on this rank, and where they lie in it if it is a ``DTensor``."""
    region = Region.whole(tensor.shape)
    if not is_dtensor(tensor):
        return tensor.detach(), region
    mesh = tensor.device_mesh
    for placement, index, count in zip(
        tensor.placements, mesh.get_coordinate(), mesh.shape, strict=True
    ):
        if type(placement).__name__ == "Shard":
            start, stop = region.bounds[placement.dim]
            step = -(-(stop - start) // count)
            edges = (min(start + step * at, stop) for at in (index, index + 1))
            region = region.along(placement.dim, *edges)
        elif not placement.is_replicate():
            raise LoadstoneError(f"Cannot tell where the values of a {placement!r} DTensor lie.")
    return tensor.detach().to_local(), region


def holding(module: nn.Module, attribute: str) -> Holding:
    """Where this rank's values of a dense parameter or a buffer lie in the full tensor.

    For a ``DTensor``, the rank's local tensor is its ``to_local()``.
    """
    tensor = getattr(module, attribute)
    return recorded_holding(module, attribute, tuple(tensor.shape)).within(local_shard(tensor)[1])


def record_ranks(model: nn.Module, ranks: tuple[int, ...]) -> None:
    vars(model)[_RANKS] = ranks


def is_distributed(model: nn.Module) -> bool:
    return any(_RANKS in vars(module) for module in model.modules())


def ranks_of(model: nn.Module) -> tuple[int, ...]:
    """The ranks that hold a model between them, and so must save it together."""
    if not has_group():
        return (0,)
    recorded = next((vars(m)[_RANKS] for m in model.modules() if _RANKS in vars(m)), None)
    if recorded is None and any(map(is_dtensor, model.parameters())):
        return tuple(range(torch.distributed.get_world_size()))
    return recorded or (torch.distributed.get_rank(),)
