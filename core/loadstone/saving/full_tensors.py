"""The shards of all ranks, as full lazy tensors on the main rank, which writes them."""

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

#: The rank, the region of its local shard, and the same region in the full tensor.
Piece = tuple[int, Region, Region]


@dataclass(frozen=True)
class LocalShard:
    """A rank's own values of a tensor, and where they lie in the full tensor."""

    values: Node
    holding: Holding


def region_from_json(bounds: Any) -> Region:
    return Region(tuple(map(tuple, bounds)))


@contextmanager
def gather_full_tensors(
    group: RankGroup, shards: Mapping[str, LocalShard]
) -> Iterator[dict[str, Node] | None]:
    """Yields the full tensors on the main rank. The others serve their shards, then yield None."""

    def describe() -> dict[str, Any]:
        return {
            name: [(local.bounds, full.bounds) for local, full in shard.holding.pieces]
            for name, shard in shards.items()
        }

    def answer(request: Any) -> torch.Tensor:
        if request is None:
            return encode_json(describe())
        return shards[request[0]].values.read(region_from_json(request[1]))

    channel = RpcChannel(group, "saving") if isinstance(group, StoreRankGroup) else None
    if channel is not None and not group.is_main:
        channel.serve(group.main_rank, answer)
        yield None
        return

    def fetch(name: str, rank: int, region: Region) -> torch.Tensor:
        values = shards[name].values
        if channel is None or rank == group.rank:
            return values.read(region)
        return channel.ask(rank, [name, region.bounds]).view(values.dtype).view(region.shape)

    try:
        pieces: dict[str, dict[Region, Piece]] = {name: {} for name in shards}
        for rank in group.ranks:
            is_remote = rank != group.rank
            regions = decode_json(channel.ask(rank, None)) if channel and is_remote else describe()
            if lone := sorted(regions.keys() ^ shards.keys()):
                raise RankError(f"Only one of ranks {group.rank} and {rank} has {lone[0]} to save.")
            for name, pairs in regions.items():
                for local, full in ((region_from_json(a), region_from_json(b)) for a, b in pairs):
                    pieces[name].setdefault(full, (rank, local, full))
        yield {
            name: join_pieces(name, shard, [*pieces[name].values()], functools.partial(fetch, name))
            for name, shard in shards.items()
        }
    finally:
        for rank in group.ranks[1:]:
            assert channel is not None
            channel.hang_up(rank)


def join_pieces(
    name: str, shard: LocalShard, pieces: list[Piece], fetch: Callable[[int, Region], torch.Tensor]
) -> Node:
    """The full tensor. Where pieces overlap, the first one counts."""
    shape, dtype = shard.holding.shape, shard.values.dtype
    if shard.values.shape == shape and shard.holding == Holding.of(shape):
        return shard.values

    def read(region: Region) -> torch.Tensor:
        values = torch.empty(region.shape, dtype=dtype, device="cpu")
        missing = torch.ones(region.shape, dtype=torch.bool, device="cpu")
        for rank, local, full in pieces:
            overlap = full.overlap(region)
            place = overlap.moved(region, Region.whole(region.shape)).slices
            if overlap.numel and missing[place].any():
                values[place], missing[place] = fetch(rank, overlap.moved(full, local)), False
        if missing.any():
            raise RankError(
                f"The ranks that are saving hold only a part of {name}. Call save on every rank."
            )
        return values

    return Callback(shape, dtype, read, name=None, splits=True)
