"""Telling ``torch.distributed.checkpoint`` of a rank's tensors in the coordinates of the whole."""

from __future__ import annotations

import dataclasses
import io
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import (
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    TensorWriteData,
    WriteItem,
    WriteItemType,
)
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from loadstone import Holding, LoadstoneError, Region


@dataclass(frozen=True)
class Part:
    """A rank's own values of a tensor, and where they lie in the whole."""

    values: torch.Tensor
    holding: Holding

    @classmethod
    def whole(cls, values: torch.Tensor) -> Part:
        return cls(values, Holding.of(tuple(values.shape)))


def _chunk(region: Region) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(a for a, _ in region.bounds), torch.Size(region.shape))


def _region(offsets: torch.Size, sizes: torch.Size) -> Region:
    return Region(tuple((at, at + size) for at, size in zip(offsets, sizes, strict=True)))


def _item(name: str, region: Region, shape: Any, properties: TensorProperties) -> WriteItem:
    chunk = _chunk(region)
    data = TensorWriteData(chunk, properties, torch.Size(shape))
    return WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=data)


def _without(region: Region, hole: Region) -> Iterator[Region]:
    """Boxes that cover what is in `region` and not in `hole`."""
    common = region.overlap(hole)
    if not common.numel:
        yield region
        return
    for dim, (low, high) in enumerate(common.bounds):
        start, stop = region.bounds[dim]
        sides = region.along(dim, start, low), region.along(dim, high, stop)
        yield from (side for side in sides if side.numel)
        region = region.along(dim, low, high)


class Saving(SavePlanner):
    """What several ranks hold, such as a repeated head, is written by the first of them."""

    def __init__(self, parts: Mapping[str, Part]):
        self._parts = parts

    def set_up_planner(
        self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False
    ) -> None:
        pass

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, part in self._parts.items():
            shape, properties = part.holding.shape, TensorProperties(dtype=part.values.dtype)
            regions = (
                [whole for _, whole in part.holding.pieces]
                if math.prod(shape)
                else [Region.whole(shape)]
            )
            items += [_item(name, region, shape, properties) for region in regions]
        return SavePlan(items)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        offers: dict[str, dict[Region, int]] = defaultdict(dict)
        about: dict[str, TensorWriteData] = {}
        for rank, plan in enumerate(all_plans):
            for item in plan.items:
                assert item.tensor_data is not None
                data = about[item.index.fqn] = item.tensor_data
                offers[item.index.fqn].setdefault(
                    _region(data.chunk.offsets, data.chunk.sizes), rank
                )
        items: list[list[WriteItem]] = [[] for _ in all_plans]
        for name, offered in offers.items():
            size, properties = about[name].size, about[name].properties
            overlapping = sum(region.numel for region in offered) > size.numel()
            taken: list[Region] = []
            for region, rank in offered.items():
                left = [region]
                for hole in taken if overlapping else ():
                    left = [rest for each in left for rest in _without(each, hole)]
                taken += left
                items[rank] += [_item(name, each, size, properties) for each in left]
            if sum(region.numel for region in taken) != size.numel():
                raise LoadstoneError(f"The ranks that are saving hold only a part of {name}.")
        plans = [
            dataclasses.replace(p, items=each) for p, each in zip(all_plans, items, strict=True)
        ]
        return create_default_global_save_plan(plans)

    def finish_plan(self, new_plan: SavePlan) -> SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        assert write_item.tensor_data is not None
        part, chunk = self._parts[write_item.index.fqn], write_item.tensor_data.chunk
        wanted = _region(chunk.offsets, chunk.sizes)
        for own, whole in part.holding.pieces:
            if whole.overlap(wanted) == wanted:
                return part.values[wanted.moved(whole, own).slices].contiguous()
        return part.values  # It is empty.


class Loading(LoadPlanner):
    """Reads into the parts in place."""

    def __init__(self, parts: Mapping[str, Part], metadata: Metadata):
        self._parts, self._metadata = parts, metadata

    def set_up_planner(self, *args: Any, **options: Any) -> None:
        pass

    def create_local_plan(self) -> LoadPlan:
        items = []
        for name, part in self._parts.items():
            stored: Any = self._metadata.state_dict_metadata[name]
            chunks = [_chunk(whole) for _, whole in part.holding.pieces]
            items += create_read_items_for_chunk_list(name, stored, chunks)
        return LoadPlan(items)

    def create_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        return global_plan

    def finish_plan(self, central_plan: LoadPlan) -> LoadPlan:
        return central_plan

    def load_bytes(self, read_item: ReadItem, value: io.BytesIO) -> None:
        raise NotImplementedError("only tensors are asked for")

    def resolve_tensor(self, read_item: ReadItem) -> torch.Tensor:
        assert read_item.dest_index.index is not None
        part = self._parts[read_item.dest_index.fqn]
        own, _ = part.holding.pieces[read_item.dest_index.index]
        return part.values[own.slices][_region(read_item.dest_offsets, read_item.lengths).slices]

    def commit_tensor(self, read_item: ReadItem, tensor: torch.Tensor) -> None:
        pass
