"""Which pieces of a whole tensor a rank holds."""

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
    """A rank's part of a tensor.

    Attributes:
        shape: that of the whole tensor.
        pieces: pairs of a region of the rank's own tensor, and the region of the whole that it
            holds. Padding is in no piece, and other ranks may hold the same pieces.
    """

    shape: tuple[int, ...]
    pieces: tuple[tuple[Region, Region], ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], shard: Shard | None = None) -> Holding:
        shard = shard or Shard(Region.whole(shape))
        own = Region.whole(shard.shape)
        if shard.spans is None:
            return cls(shape, ((own, shard.region),))
        pieces, at = [], 0
        for span in shard.spans:
            if isinstance(span, range):
                whole = shard.region.along(shard.dim, span.start, span.stop)
                pieces.append((own.along(shard.dim, at, at + len(span)), whole))
            at += len(span) if isinstance(span, range) else span
        return cls(shape, tuple(pieces))

    def within(self, kept: Region) -> Holding:
        """What is left if the rank keeps only this region of its own tensor."""
        origin = Region.whole(kept.shape)
        overlaps = ((own.overlap(kept), own, whole) for own, whole in self.pieces)
        pieces = [
            (part.moved(kept, origin), part.moved(own, whole))
            for part, own, whole in overlaps
            if part.numel
        ]
        return Holding(self.shape, tuple(pieces))


def record_shard(module: nn.Module, attribute: str, shape: tuple[int, ...], shard: Shard) -> None:
    vars(module).setdefault(_SHARDS, {})[attribute] = Holding.of(shape, shard)


def recorded_holding(module: nn.Module, attribute: str, shape: tuple[int, ...]) -> Holding:
    """The holding before any cut that a ``DTensor`` describes, whose `shape` this is."""
    found: Holding | None = vars(module).get(_SHARDS, {}).get(attribute)
    return found or Holding.of(shape)


def is_split(module: nn.Module) -> bool:
    """Whether a module computes with only a part of one of its own tensors."""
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
    """Where this rank's values of a dense parameter or a buffer lie in the whole one.

    For a ``DTensor``, the rank's own tensor is its ``to_local()``.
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
    found = next((vars(m)[_RANKS] for m in model.modules() if _RANKS in vars(m)), None)
    if found is None and any(map(is_dtensor, model.parameters())):
        return tuple(range(torch.distributed.get_world_size()))
    return found or (torch.distributed.get_rank(),)
