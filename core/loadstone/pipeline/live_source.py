"""A live model as a source: its whole tensors, lazily, on every rank."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from loadstone.distributed.rank_group import RankGroup
from loadstone.distributed.rpc import peer_rpc
from loadstone.lazy.encoded import Encoded, columns_last
from loadstone.lazy.node import InMemory, Node
from loadstone.lazy.region import Region
from loadstone.lazy.tensor import lazy
from loadstone.lowbit.stack import StackEncoding
from loadstone.model.holding import Holding
from loadstone.pipeline.live_model import LiveModel
from loadstone.planning.resident import Resident
from loadstone.saving.full_tensors import LocalShard, Piece, join_pieces, region_from_json
from loadstone.saving.state_dict import local_shards, tensors_of_model


@contextmanager
def read_live_model(source: LiveModel, group: RankGroup) -> Iterator[dict[str, torch.Tensor]]:
    """The tensors by the names of `source.view`. No rank leaves while another may still read."""
    with _share(group, local_shards(source.view)) as full_tensors:
        tied = tensors_of_model(source.view, full_tensors)
        nodes = {name: node for names, node in tied.items() for name in names}
        direct = {r.slot.name: node for r in source.residents.values() if (node := _as_stored(r))}
        replaced = {nodes[name]: node for name, node in direct.items()}
        yield {name: lazy(replaced.get(node, node)) for name, node in nodes.items()}


def _as_stored(resident: Resident) -> Node | None:
    """A whole weight in the canonical packing as its bytes, which are copied without unpacking."""
    held, encoding = resident.held, resident.encoding
    if held is None or encoding is None or resident.split or resident.gathered:
        return None
    packing = held.packing
    by_rows = all(
        len(shape) == 2 and shape[0] == packing.rows for shape, _ in packing.specs().values()
    )
    if not (packing.is_canonical and by_rows) or isinstance(encoding, StackEncoding):
        return None
    stored = dict(zip(held.keys, map(InMemory, resident.tensors), strict=True))
    shape = (*held.stack, packing.rows, packing.columns)
    node = Encoded.of_canonical(encoding, stored, shape, held.dtype)
    return columns_last(node, len(shape) - 2) if held.transposed else node


@contextmanager
def _share(group: RankGroup, shards: Mapping[str, LocalShard]) -> Iterator[dict[str, Node]]:
    """Each rank reads what it holds itself, and fetches the rest block by block."""
    group.check_same(lambda: {f"the source's {n}": s.holding.shape for n, s in shards.items()})
    own = {
        name: [(local.bounds, full.bounds) for local, full in shard.holding.pieces]
        for name, shard in shards.items()
        if shard.holding != Holding.of(shard.values.shape)
    }
    held = group.all_gather(own)
    if not any(held.values()):
        yield {name: shard.values for name, shard in shards.items()}
        return

    def answer(request: Any) -> torch.Tensor:
        return shards[request[0]].values.read(region_from_json(request[1]))

    # Starting from this rank spreads the requests over the ranks that hold the same piece.
    start = group.ranks.index(group.rank)
    ranks = (*group.ranks[start:], *group.ranks[:start])

    def pieces_of(name: str) -> list[Piece]:
        whole = Region.whole(shards[name].holding.shape).bounds
        pieces: dict[Region, Piece] = {}
        for rank in ranks:
            for pair in held[rank].get(name, [(whole, whole)]):
                local, full = map(region_from_json, pair)
                pieces.setdefault(full, (rank, local, full))
        return list(pieces.values())

    with peer_rpc(group, answer, "refreshing") as ask:

        def fetch(name: str, rank: int, region: Region) -> torch.Tensor:
            values = shards[name].values
            if rank == group.rank:
                return values.read(region)
            return ask(rank, [name, region.bounds]).view(values.dtype).view(region.shape)

        yield {
            name: join_pieces(name, shard, pieces_of(name), functools.partial(fetch, name))
            for name, shard in shards.items()
        }
