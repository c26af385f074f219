"""Planners that let ``torch.distributed.checkpoint`` take a state dict of `LocalShard`s.

The default planners would take tensor parallel's shards, which are no ``DTensor``s, for copies.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.distributed.checkpoint import default_planner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    SavePlan,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from loadstone import Holding, LoadstoneError, Region
from loadstone_fsdp.sharding import to_local


@dataclass(frozen=True)
class LocalShard:
    """A tensor or ``DTensor``, and where this rank's values of it lie in the full tensor."""

    tensor: torch.Tensor
    holding: Holding

    @classmethod
    def full(cls, tensor: torch.Tensor) -> LocalShard:
        return cls(tensor, Holding.of(tuple(tensor.shape)))

    @cached_property
    def values(self) -> torch.Tensor:
        return to_local(self.tensor)

    @property
    def is_full(self) -> bool:
        return self.holding.shape == self.values.shape


class ShardSavePlanner(default_planner.DefaultSavePlanner):
    """Values that several ranks hold, such as a repeated head, are written by the lowest rank."""

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, shard in self.state_dict.items():
            shape, properties = shard.holding.shape, TensorProperties(dtype=shard.values.dtype)
            regions = [full for _, full in shard.holding.pieces]
            if math.prod(shape) == 0:  # An empty tensor has no pieces, but needs its metadata.
                regions = [Region.whole(shape)]
            items += [_write_item(name, region, shape, properties) for region in regions]
        return SavePlan(items)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        writers: dict[str, dict[Region, int]] = defaultdict(dict)
        tensors: dict[str, TensorWriteData] = {}
        for rank, plan in enumerate(all_plans):
            for item in plan.items:
                assert item.tensor_data is not None
                tensors[item.index.fqn], chunk = item.tensor_data, item.tensor_data.chunk
                writers[item.index.fqn].setdefault(_to_region(chunk.offsets, chunk.sizes), rank)
        plans = [dataclasses.replace(plan, items=[]) for plan in all_plans]
        for name, ranks in writers.items():
            size, properties = tensors[name].size, tensors[name].properties
            overlapping = sum(region.numel for region in ranks) > size.numel()
            covered: list[Region] = []
            for region, rank in ranks.items():
                new = [region]
                if overlapping:
                    for hole in covered:
                        new = [rest for each in new for rest in _subtract(each, hole)]
                covered += new
                plans[rank].items.extend(_write_item(name, each, size, properties) for each in new)
            if sum(region.numel for region in covered) != size.numel():
                raise LoadstoneError(f"The ranks that are saving hold only a part of {name}.")
        return default_planner.create_default_global_save_plan(plans)

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        assert write_item.tensor_data is not None
        shard: LocalShard = self.state_dict[write_item.index.fqn]
        chunk = write_item.tensor_data.chunk
        wanted = _to_region(chunk.offsets, chunk.sizes)
        for local, full in shard.holding.pieces:
            if full.overlap(wanted) == wanted:
                return shard.values[wanted.moved(full, local).slices].contiguous()
        return shard.values  # The tensor is empty.


class ShardLoadPlanner(default_planner.DefaultLoadPlanner):
    """Reads into the shards in place. It asks only for tensors, so no object is unpickled."""

    def set_up_planner(
        self, state_dict: Any, metadata: Metadata | None = None, is_coordinator: bool = False
    ) -> None:
        # The default method replaces values of a type that it does not know with None.
        self.state_dict, self.metadata = state_dict, metadata

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        items = []
        for name, shard in self.state_dict.items():
            stored: Any = self.metadata.state_dict_metadata[name]
            chunks = [_to_chunk(full) for _, full in shard.holding.pieces]
            items += create_read_items_for_chunk_list(name, stored, chunks)
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        assert index.index is not None
        shard: LocalShard = self.state_dict[index.fqn]
        local, _ = shard.holding.pieces[index.index]
        return shard.values[local.slices]


def _to_chunk(region: Region) -> ChunkStorageMetadata:
    offsets = torch.Size(start for start, _ in region.bounds)
    return ChunkStorageMetadata(offsets, torch.Size(region.shape))


def _to_region(offsets: torch.Size, sizes: torch.Size) -> Region:
    return Region(tuple((start, start + size) for start, size in zip(offsets, sizes, strict=True)))


def _write_item(name: str, region: Region, shape: Any, properties: TensorProperties) -> WriteItem:
    chunk = _to_chunk(region)
    data = TensorWriteData(chunk, properties, torch.Size(shape))
    return WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)


def _subtract(region: Region, hole: Region) -> Iterator[Region]:
    """Regions that cover what is in `region` and not in `hole`."""
    common = region.overlap(hole)
    if not common.numel:
        yield region
        return
    for dim, (low, high) in enumerate(common.bounds):
        start, stop = region.bounds[dim]
        sides = region.along(dim, start, low), region.along(dim, high, stop)
        yield from (side for side in sides if side.numel)
        region = region.along(dim, low, high)
