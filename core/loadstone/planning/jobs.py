"""One parameter's job: what to read, how to hold it, and its entry in the plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from loadstone.base.units import dtype_name
from loadstone.execution.mapping import MmapPolicy
from loadstone.lazy.encoded import Encoded, as_encoded, columns_last
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.views import Crop
from loadstone.lowbit.encoding import Encoding, Packing
from loadstone.lowbit.module import Held, is_plain_linear
from loadstone.lowbit.packed import stored_bytes
from loadstone.lowbit.stack import StackEncoding, pack_matrices
from loadstone.model.linear import is_embedding
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.matching import Match
from loadstone.planning.plan import PlanEntry
from loadstone.planning.sharding import ShardSpec
from loadstone.plugins.param import Param
from loadstone.plugins.quantizer import Dense


@dataclass(frozen=True)
class Job:
    """One entry of a plan, bound to its slots and its source.

    `source` is the region to read. For a low-bit weight it is `Encoded`, and its
    columns from `first_column` on are kept.
    """

    entry: PlanEntry
    param: Param
    match: Match
    spec: ShardSpec
    source: Node
    device: torch.device
    packing: Packing | None = None
    first_column: int = 0
    #: How the module computes with a low-bit weight, of which `packing` may store only some rows.
    held: Held | None = None
    #: The caller's own tensor, if the values go straight into it.
    target: torch.Tensor | None = None

    @property
    def is_pending(self) -> bool:
        """Whether the weight is yet to be rounded. One that is stored low-bit stays as it is."""
        return isinstance(self.source, Encoded) and self.source.is_pending


def _low_bit_source(
    whole: Node, kept: Region, dim: int, encoding: Encoding, peak: Node | None
) -> tuple[Encoded, Region]:
    """What to read for a low-bit weight, with one row for each output, and its region."""
    rows = kept.along(dim, 0, whole.shape[dim])
    stored = as_encoded(Crop(whole, rows))
    # A stack's encoding is always the stored one, of which a rank may keep only some matrices.
    is_stack = isinstance(encoding, StackEncoding)
    if stored is not None and stored[1] == dim and (is_stack or stored[0].encoding == encoding):
        return stored[0], rows
    read = kept.along(dim, *encoding.columns_to_read(*kept.bounds[dim], whole.shape[dim]))
    return Encoded.of_dense(encoding, columns_last(_cropped(whole, read), dim), peak), read


def _cropped(whole: Node, region: Region) -> Node:
    return whole if region.shape == whole.shape else Crop(whole, region)


def stored_as_held(source: Node, packing: Packing | None) -> list[Node]:
    """What each tensor of a slot is a copy of. Nothing, if a low-bit weight must be packed."""
    if packing is None:
        return [source]
    assert isinstance(source, Encoded)
    return source.tensors_of(packing)


def _device(inputs: LoadInputs, spec: ShardSpec) -> torch.device:
    """Where a parameter is allocated. Each job has its own, and the steps after this follow it."""
    device, offloaded = inputs.backend.device, any(shard.offloaded for shard in spec.shards)
    return torch.device("cpu") if offloaded and device.type != "cpu" else device


def _packing(
    inputs: LoadInputs, match: Match, spec: ShardSpec, encoding: Encoding, rows: int, columns: int
) -> Packing:
    """A kernel's own layout may interleave rows, which ranks cannot join nor embeddings pick."""
    stacked = len(spec.shape) > 2
    packing = pack_matrices(
        encoding, rows, columns, lambda each: inputs.backend.packing(each, rows, columns, stacked)
    )
    needs_rows = spec.gathered or any(is_embedding(slot.module) for slot in match.slots)
    return encoding.canonical(rows, columns) if needs_rows and not packing.is_canonical else packing


def _inference_dtype(match: Match, held: Held | None) -> str | None:
    is_linear = any(is_plain_linear(type(slot.module)) for slot in match.slots)
    if held is None or not held.may_round or not (is_linear or held.stack):
        return None
    dtype = held.packing.inference_dtype
    return None if dtype is None else dtype_name(dtype)


def make_job(
    inputs: LoadInputs,
    mmap_policy: MmapPolicy,
    peaks: Mapping[str, Node],
    param: Param,
    match: Match,
    spec: ShardSpec,
    choice: Encoding | Dense | None,
) -> Job:
    encoding, whole = param.encoding, spec.source
    resident = inputs.resident.get(match.slots[0].key)
    kept = read = spec.kept
    source, packing, held, first_column = _cropped(whole, kept), None, None, 0
    memory = kept.numel * param.dtype.itemsize
    if encoding is not None:
        dim = param.column_dim
        source, read = _low_bit_source(whole, kept, dim, encoding, peaks.get(param.name))
        first_column = kept.bounds[dim][0] - read.bounds[dim][0]
        start, columns = kept.bounds[dim][0], kept.shape[dim]
        *stack, rows = (size for each, size in enumerate(spec.shape) if each != dim)
        transposed = dim == len(param.shape) - 2
        if resident is not None and resident.held is not None:
            held, packing = resident.held, resident.held.packing
        else:
            packing = _packing(inputs, match, spec, encoding.starting_at(start), rows, columns)
            rounding = inputs.request.round_activations
            held = Held(packing, param.dtype, transposed, tuple(stack), rounding)
        if spec.gathered:
            packing = source.encoding.starting_at(start).canonical(source.shape[-2], columns)
        memory = stored_bytes(packing, source.shape[:-2])
    notes = (inputs.lora.notes[slot.name] for slot in match.slots if slot.name in inputs.lora.notes)
    own = match.slots[0].get()
    device = resident.tensors[0].device if resident else _device(inputs, spec)
    same = (own.shape, own.dtype, own.device) == (kept.shape, param.dtype, device)
    target = own.detach() if inputs.prebuilt and same and not (packing or spec.shards) else None
    unchanged = target is None and (packing is not None or source.dtype == param.dtype)
    entry = PlanEntry(
        name=param.name,
        tied=param.tied,
        shape=param.shape,
        dtype=dtype_name(param.dtype),
        origin=match.origin,
        sources=whole.leaf_names(),
        steps=(*inputs.adapted.history.steps_behind(match.source), *dict.fromkeys(notes)),
        region=spec.in_whole(kept, param.shape),
        held_shape=kept.shape,
        shard=", ".join(shard.note for shard in spec.shards if shard.note) or None,
        region_read=spec.in_whole(read, param.shape),
        encoding=encoding.name if encoding else None,
        kernel=(held.packing.kernel or "dequantize") if held else None,
        compute_dtype=dtype_name(held.packing.compute_dtype or param.dtype) if held else None,
        inference_dtype=_inference_dtype(match, held),
        dense_reason=choice.reason if isinstance(choice, Dense) else None,
        mapped=unchanged and mmap_policy.claim(stored_as_held(source, packing)),
        read_bytes=whole.cost(read).needed,
        memory_bytes=memory,
        unsplit_bytes=whole.unsplit_bytes(),
    )
    return Job(entry, param, match, spec, source, device, packing, first_column, held, target)
