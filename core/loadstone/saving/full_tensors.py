"""A model that is split over ranks, as whole lazy tensors on the one rank that writes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from loadstone.base.errors import RankError
from loadstone.distributed.rank_group import RankGroup, StoreRankGroup
from loadstone.distributed.rpc import RpcChannel, decode_json, encode_json
from loadstone.lazy.node import Callback, Node
from loadstone.lazy.region import Region
from loadstone.model.holding import Holding

#: The rank, the region of its own tensor, and the region of the whole.
_Piece = tuple[int, Region, Region]


@dataclass(frozen=True)
class LocalShard:
    """A rank's own values of a tensor, and where they lie in the whole."""

    values: Node
    holding: Holding


def _region(bounds: Any) -> Region:
    return Region(tuple(map(tuple, bounds)))


@contextmanager
def gathered(group: RankGroup, parts: Mapping[str, LocalShard]) -> Iterator[dict[str, Node] | None]:
    """Yields the full tensors on the main rank. The others serve their shards, then yield None."""

    def describe() -> dict[str, Any]:
        return {
            name: [(own.bounds, whole.bounds) for own, whole in part.holding.pieces]
            for name, part in parts.items()
        }

    def answer(question: Any) -> torch.Tensor:
        if question is None:
            return encode_json(describe())
        return parts[question[0]].values.read(_region(question[1]))

    lines = RpcChannel(group, "saving") if isinstance(group, StoreRankGroup) else None
    if lines is not None and not group.is_main:
        lines.serve(group.main_rank, answer)
        yield None
        return

    def fetch(name: str, rank: int, region: Region) -> torch.Tensor:
        values = parts[name].values
        if lines is None or rank == group.rank:
            return values.read(region)
        return lines.ask(rank, [name, region.bounds]).view(values.dtype).view(region.shape)

    try:
        pieces: dict[str, dict[Region, _Piece]] = {name: {} for name in parts}
        for rank in group.ranks:
            told = (
                decode_json(lines.ask(rank, None)) if lines and rank != group.rank else describe()
            )
            if odd := sorted(told.keys() ^ parts.keys()):
                raise RankError(f"Only one of ranks {group.rank} and {rank} has {odd[0]} to save.")
            for name, pairs in told.items():
                for own, whole in ((_region(a), _region(b)) for a, b in pairs):
                    pieces[name].setdefault(whole, (rank, own, whole))
        yield {
            name: _whole(name, part, list(pieces[name].values()), functools.partial(fetch, name))
            for name, part in parts.items()
        }
    finally:
        for rank in group.ranks[1:]:
            assert lines is not None
            lines.hang_up(rank)


def _whole(
    name: str, part: LocalShard, pieces: list[_Piece], fetch: Callable[[int, Region], torch.Tensor]
) -> Node:
    shape, dtype = part.holding.shape, part.values.dtype
    if part.values.shape == shape and part.holding == Holding.of(shape):
        return part.values

    def read(region: Region) -> torch.Tensor:
        values = torch.empty(region.shape, dtype=dtype, device="cpu")
        absent = torch.ones(region.shape, dtype=torch.bool, device="cpu")
        for rank, own, whole in pieces:
            overlap = whole.overlap(region)
            place = overlap.moved(region, Region.whole(region.shape)).slices
            if overlap.numel and absent[place].any():
                values[place], absent[place] = fetch(rank, overlap.moved(whole, own)), False
        if absent.any():
            raise RankError(
                f"The ranks that are saving hold only a part of {name}. Call save on every rank."
            )
        return values

    return Callback(shape, dtype, read, name=None, splits=True)
