"""The state dict to save, as lazy tensors: from a loaded model, or from the jobs of a plan."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from loadstone.base.errors import LoadstoneError
from loadstone.execution.sinks import checked_copy
from loadstone.lazy.computed import Elementwise
from loadstone.lazy.encoded import Dequantized, Encoded, columns_last, holds_encoded
from loadstone.lazy.node import Callback, InMemory, Node
from loadstone.lazy.region import Region
from loadstone.lowbit.encoding import Encoding, Fields
from loadstone.lowbit.module import LowBit
from loadstone.lowbit.packed import Packed
from loadstone.lowbit.stack import take_matrices
from loadstone.lowbit.weight import swap_last_two
from loadstone.model.holding import Holding, holding, is_dtensor, local_shard, recorded_holding
from loadstone.model.slots import Slot, tied_slots
from loadstone.offload.tensor import OffloadedTensor
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job
from loadstone.saving.full_tensors import LocalShard


def _restore_transpose(node: Node, transposed: bool) -> Node:
    return columns_last(node, len(node.shape) - 2) if transposed else node


def local_shards(model: nn.Module, allow_meta: bool = False) -> dict[str, LocalShard]:
    """This rank's shard of each tensor. A low-bit weight has one for each field, as ``name/key``.

    `allow_meta` accepts tensors on the meta device, which the caller must not read.
    """
    shards = {}
    for slots in tied_slots(model):
        slot = slots[0]
        values, _ = local_shard(slot.get())
        if (values.is_meta and not allow_meta) or type(values) not in (
            torch.Tensor,
            OffloadedTensor,
        ):
            state = "on the meta device" if values.is_meta else f"a {type(values).__name__}"
            raise LoadstoneError(f"Cannot save {slot.name}: it is {state}.")
        if (weight := _weight_of(slot)) is None:
            shards[slot.name] = LocalShard(InMemory(values), holding(slot.module, slot.attribute))
        elif isinstance(slot.module, LowBit):
            name = slot.name.removesuffix(slot.attribute) + weight
            for key, shard in _field_shards(slot.module, weight).items():
                shards[f"{name}/{key}"] = shard
    return shards


def tensors_of_model(
    model: nn.Module, full_tensors: Mapping[str, Node]
) -> dict[tuple[str, ...], Node]:
    """Each tensor under all of its tied names. `full_tensors` has the keys of `local_shards`."""
    nodes: dict[tuple[str, ...], Node] = {}
    for slots in tied_slots(model):
        slot = slots[0]
        if (weight := _weight_of(slot)) is None:
            nodes[tuple(each.name for each in slots)] = full_tensors[slot.name]
        elif isinstance(slot.module, LowBit):
            names = [each.name.removesuffix(each.attribute) + weight for each in slots]
            held, shape = slot.module._held[weight], row_major_holding(slot.module, weight).shape
            encoding = held.packing.encoding.starting_at(0)
            fields = {k: full_tensors[f"{names[0]}/{k}"] for k in _empty_row(encoding, shape[-1])}
            encoded = Encoded(encoding, fields, shape, held.dtype)
            nodes[tuple(names)] = _restore_transpose(encoded, held.transposed)
    return nodes


def _weight_of(slot: Slot) -> str | None:
    return slot.module.weight_of(slot.attribute) if isinstance(slot.module, LowBit) else None


def row_major_holding(module: LowBit, weight: str) -> Holding:
    """The holding of a low-bit weight as its module computes with it, with one row per output."""
    held = module._held[weight]
    reorder = swap_last_two if held.transposed else tuple
    shape = reorder((*held.stack, held.packing.rows, held.packing.columns))
    found = recorded_holding(module, weight, shape)
    pieces = [(Region(reorder(a.bounds)), Region(reorder(b.bounds))) for a, b in found.pieces]
    return Holding(reorder(found.shape), tuple(pieces))


@functools.lru_cache(maxsize=64)
def _empty_row(encoding: Encoding, columns: int) -> Fields:
    """One empty row of each field, which gives the field's width and dtype."""
    return Packed.empty(encoding.canonical(1, columns), "cpu").fields(0, 1)


def _field_region(encoding: Encoding, key: str, columns: int, region: Region) -> Region:
    """Where a region of a weight lies in one of its fields, as the encoding itself would cut it."""
    fields = _empty_row(encoding, columns).items()
    columns_of = {name: torch.arange(row.shape[1], device="cpu")[None] for name, row in fields}
    kept = encoding.cut(columns_of, *region.bounds[-1])[key][0]
    return region.along(-1, int(kept[0]), int(kept[-1]) + 1)


def _field_shards(module: LowBit, weight: str) -> dict[str, LocalShard]:
    packed, found = module.packed(weight), row_major_holding(module, weight)
    packing, encoding = packed.packing, packed.packing.encoding
    if is_dtensor(first := next(iter(packed.stored.values()))):
        rows = local_shard(first)[1].bounds[: len(packed.shape) - 1]
        region = Region((*rows, (0, packing.columns)))
        stored = {key: local_shard(part)[0] for key, part in packed.stored.items()}
        own = take_matrices(encoding, range(*rows[0]))
        packed = Packed(own.canonical(*region.shape[-2:]), stored, region.shape[:-2])
        found = found.within(region)
    shards, uncut = {}, encoding.starting_at(0)
    for key, row in _empty_row(encoding, packing.columns).items():
        read = functools.partial(_read_field, packed, key)
        values = Callback((*packed.shape[:-1], row.shape[1]), row.dtype, read, None, splits=True)
        shape = *found.shape[:-1], _empty_row(uncut, found.shape[-1])[key].shape[1]
        pieces = [
            (
                _field_region(encoding, key, packing.columns, local),
                _field_region(uncut, key, found.shape[-1], full),
            )
            for local, full in found.pieces
        ]
        shards[key] = LocalShard(values, Holding(shape, tuple(pieces)))
    return shards


def _read_field(packed: Packed, key: str, region: Region) -> torch.Tensor:
    *stack, rows, _ = region.bounds
    matrices = map(packed.matrix, itertools.product(*(range(*span) for span in stack)))
    pieces = [matrix.fields(*rows)[key][:, region.slices[-1]] for matrix in matrices]
    return torch.stack(pieces).view(region.shape).cpu()


def tensors_of_jobs(jobs: Sequence[Job], inputs: LoadInputs) -> dict[tuple[str, ...], Node]:
    return {
        tuple(slot.name for slot in job.match.slots): (
            _restore_transpose(job.source, job.held.transposed) if job.held else _cast(job, inputs)
        )
        for job in jobs
    }


def written_dtype(job: Job, inputs: LoadInputs) -> torch.dtype:
    """Unless a dtype is asked for, a tensor keeps the one that it is stored in."""
    stored = {node.dtype for node in job.source.walk() if node.name in inputs.checkpoint}
    if inputs.request.dtype != "auto" or job.held or len(stored) != 1:
        return job.param.dtype
    (own,), wanted = stored, job.param.dtype
    if any(slot.name in inputs.lora.notes for slot in job.match.slots):
        return own if own.is_floating_point and own.itemsize > wanted.itemsize else wanted
    # A one-byte dtype holds quantized codes, and not the values themselves.
    return own if own == job.source.dtype and own.itemsize > 1 else wanted


def _cast(job: Job, inputs: LoadInputs) -> Node:
    def cast(parts: list[torch.Tensor]) -> torch.Tensor:
        values = torch.empty(parts[0].shape, dtype=dtype, device="cpu")
        checked_copy(job.param.name, values, parts[0])
        return values

    dtype = written_dtype(job, inputs)
    source = Dequantized(job.source) if holds_encoded(job.source) else job.source
    return source if source.dtype == dtype else Elementwise(cast, [source])
