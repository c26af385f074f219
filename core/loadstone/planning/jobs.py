"""One parameter's job: what to read, how to hold it, and its entry in the plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from loadstone.base.device_map import CPU, DISK
from loadstone.base.units import dtype_name
from loadstone.devices.backend import Backend
from loadstone.execution.mapping import MmapPolicy
from loadstone.lazy.encoded import Encoded, as_encoded, columns_last
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.spans import Span, spans_in_order
from loadstone.lazy.views import Crop
from loadstone.lowbit.encoding import Encoding, Packing
from loadstone.lowbit.module import Held, is_plain_linear
from loadstone.lowbit.packed import stored_bytes, stored_specs
from loadstone.lowbit.stack import StackEncoding, pack_matrices
from loadstone.model.linear import is_embedding
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.matching import Match
from loadstone.planning.plan import PlanEntry
from loadstone.planning.sharding import ShardSpec
from loadstone.plugins.param import Param
from loadstone.plugins.quantizer import Dense
from loadstone.sources.resolve import weight_files


@dataclass(frozen=True)
class Place:
    """Where a device map keeps a parameter, what computes with it, and the block that it is in."""

    name: str
    backend: Backend
    block: str

    @property
    def is_offloaded(self) -> bool:
        return self.name == DISK or (self.name == CPU and self.backend.device.type != CPU)

    @property
    def on_its_device(self) -> Place:
        """The place of what cannot be offloaded."""
        return replace(self, name=place_name(self.backend))


def place_name(backend: Backend) -> str:
    """What a device map calls a backend's device."""
    return CPU if backend.device.type == CPU else str(backend.device)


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
    place: Place | None = None
    #: For a weight that stays in the checkpoint, where each of its tensors lies.
    spans: list[list[Span]] | None = None

    @property
    def tensor_specs(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor that holds its values."""
        if self.packing is None:
            return [(self.source.shape, self.param.dtype)]
        return list(stored_specs(self.packing, self.source.shape[:-2]).values())

    @property
    def progress_bytes(self) -> int:
        """What it reads, or for values that come from no file, their size."""
        return self.entry.read_bytes or self.source.nbytes

    @property
    def is_offloaded(self) -> bool:
        return self.place is not None and self.place.is_offloaded

    @property
    def can_be_offloaded(self) -> bool:
        return _can_be_offloaded(self.param)

    @property
    def is_stack(self) -> bool:
        return len(self.param.shape) > 2 and self.param.input_dim is not None

    @property
    def is_sparse(self) -> bool:
        """Whether a forward pass uses only some indices of its first dim."""
        return self.is_stack or all(is_embedding(slot.module) for slot in self.match.slots)

    @property
    def is_pending(self) -> bool:
        """Whether the weight is yet to be rounded. One that is stored low-bit stays as it is."""
        return isinstance(self.source, Encoded) and self.source.is_pending

    @property
    def is_rounded_by_load(self) -> bool:
        """Whether it is pending, or a quantizer's own rounding has replaced the stored values."""
        is_replaced = self.match.source not in self.match.copies.values()
        return self.is_pending or (self.held is not None and is_replaced)


def _can_be_offloaded(param: Param) -> bool:
    """Vectors are not worth a read of their own, and a model may write to its buffers."""
    return not param.is_buffer and len(param.shape) > 1 and 0 not in param.shape


def _spans_in_checkpoint(inputs: LoadInputs, sources: list[Node]) -> list[list[Span]] | None:
    """The spans of each source, if all lie in files of the checkpoint that are on this machine."""
    paths = {file.path for file in weight_files(inputs.checkpoint).values()} - {None}
    found = [spans for source in sources if (spans := spans_in_order(source))]
    is_local = all(file.path in paths for spans in found for file, _, _ in spans)
    return found if found and len(found) == len(sources) and is_local else None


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


def _device(backend: Backend, spec: ShardSpec, is_offloaded: bool) -> torch.device:
    """Where a parameter is allocated. Each job has its own, and the steps after this follow it."""
    device, offloaded = backend.device, is_offloaded or any(each.offloaded for each in spec.shards)
    return torch.device("cpu") if offloaded and device.type != "cpu" else device


def _packing(
    backend: Backend, by_rows: bool, stacked: bool, encoding: Encoding, rows: int, columns: int
) -> Packing:
    """A kernel's own layout may interleave rows, which are then no longer read or joined alone."""
    packing = pack_matrices(
        encoding, rows, columns, lambda each: backend.packing(each, rows, columns, stacked)
    )
    return encoding.canonical(rows, columns) if by_rows and not packing.is_canonical else packing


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
    place: Place | None = None,
) -> Job:
    if place is not None and not _can_be_offloaded(param):
        place = place.on_its_device
    backend = inputs.backend if place is None else place.backend
    is_offloaded = place is not None and place.is_offloaded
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
            is_picked = any(is_embedding(slot.module) for slot in match.slots)
            by_rows = bool(spec.gathered or is_picked or is_offloaded)
            own = encoding.starting_at(start)
            packing = _packing(backend, by_rows, bool(stack), own, rows, columns)
            rounding = inputs.request.round_activations
            held = Held(packing, param.dtype, transposed, tuple(stack), rounding)
        if spec.gathered:
            packing = source.encoding.starting_at(start).canonical(source.shape[-2], columns)
        memory = stored_bytes(packing, source.shape[:-2])
    notes = (inputs.lora.notes[slot.name] for slot in match.slots if slot.name in inputs.lora.notes)
    old = match.slots[0].get()
    device = resident.tensors[0].device if resident else _device(backend, spec, is_offloaded)
    same = (old.shape, old.dtype, old.device) == (kept.shape, param.dtype, device)
    target = old.detach() if inputs.prebuilt and same and not (packing or spec.shards) else None
    unchanged = target is None and (packing is not None or source.dtype == param.dtype)
    as_held = stored_as_held(source, packing) if unchanged else []
    on_disk = place is not None and place.name == DISK
    may_map = place is None or place.name == CPU
    spans = _spans_in_checkpoint(inputs, as_held) if on_disk else None
    entry = PlanEntry(
        name=param.name,
        tied=param.tied,
        shape=param.shape,
        dtype=dtype_name(param.dtype),
        origin=match.origin,
        mismatched_shape=match.mismatched_shape,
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
        device=place.name if place else None,
        mapped=may_map and mmap_policy.claim(as_held),
        read_bytes=whole.cost(read).needed,
        memory_bytes=memory,
        # A converted weight is whole in memory before it is written to the offload folder.
        unsplit_bytes=whole.unsplit_bytes() + memory * (on_disk and spans is None),
    )
    return Job(
        entry, param, match, spec, source, device, packing, first_column, held, target, place, spans
    )
