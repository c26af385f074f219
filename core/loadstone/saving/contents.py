"""What there is to save, as lazy tensors under the model's names: from a model, or from a plan."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

import torch
from torch import nn

from loadstone.base.errors import LoadstoneError
from loadstone.execution.sinks import checked_copy
from loadstone.lazy.computed import Elementwise
from loadstone.lazy.encoded import Encoded, columns_last
from loadstone.lazy.node import Callback, InMemory, Node
from loadstone.lazy.region import Region
from loadstone.lowbit.encoding import Encoding, Fields
from loadstone.lowbit.module import LowBit
from loadstone.lowbit.packed import Packed
from loadstone.lowbit.weight import swap_last_two
from loadstone.model.holding import Holding, holding, is_dtensor, local_shard, recorded_holding
from loadstone.model.slots import Slot, tied_slots
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.planner import Job
from loadstone.saving.full_tensors import LocalShard


def _turned(node: Node, transposed: bool) -> Node:
    return columns_last(node, len(node.shape) - 2) if transposed else node


def _is_unit(module: nn.Module) -> bool:
    """Whether ``fully_shard`` gave it a subclass. Known by name, to spare the import."""
    return type(module).__bases__[0].__name__ == "FSDPModule"


def reshard(model: nn.Module) -> None:
    """A unit that is still gathered holds copies, which may be rounded or out of date."""
    for unit in filter(_is_unit, model.modules()):
        unit.reshard()  # type: ignore[operator]


def local_shards(model: nn.Module, empty: bool = False) -> dict[str, LocalShard]:
    """This rank's part of each tensor. A low-bit weight has one for each field, as ``name/key``.

    `empty` allows tensors on the meta device, which the caller must not read.
    """
    parts = {}
    for slots in tied_slots(model):
        slot = slots[0]
        values, _ = local_shard(slot.get())
        if (values.is_meta and not empty) or type(values) is not torch.Tensor:
            state = "on the meta device" if values.is_meta else f"a {type(values).__name__}"
            raise LoadstoneError(f"Cannot save {slot.name}: it is {state}.")
        if (weight := _weight_behind(slot)) is None:
            parts[slot.name] = LocalShard(InMemory(values), holding(slot.module, slot.attribute))
        elif isinstance(slot.module, LowBit):
            name = slot.name.removesuffix(slot.attribute) + weight
            parts |= {f"{name}/{key}": part for key, part in _fields(slot.module, weight).items()}
    return parts


def of_model(model: nn.Module, wholes: Mapping[str, Node]) -> dict[tuple[str, ...], Node]:
    """Each tensor by all its names, given the whole of each of those that `local_shards` names."""
    nodes: dict[tuple[str, ...], Node] = {}
    for slots in tied_slots(model):
        slot = slots[0]
        if (weight := _weight_behind(slot)) is None:
            nodes[tuple(each.name for each in slots)] = wholes[slot.name]
        elif isinstance(slot.module, LowBit):
            names = [each.name.removesuffix(each.attribute) + weight for each in slots]
            held, shape = slot.module._held[weight], _by_rows(slot.module, weight).shape
            encoding = held.packing.encoding
            fields = {key: wholes[f"{names[0]}/{key}"] for key in _blank_row(encoding, shape[-1])}
            encoded = Encoded(encoding, fields, shape, held.dtype)
            nodes[tuple(names)] = _turned(encoded, held.transposed)
    return nodes


def _weight_behind(slot: Slot) -> str | None:
    return slot.module.weight_behind(slot.attribute) if isinstance(slot.module, LowBit) else None


def _by_rows(module: LowBit, weight: str) -> Holding:
    """The holding of a low-bit weight as its module computes with it, with one row per output."""
    held = module._held[weight]
    turn = swap_last_two if held.transposed else tuple
    found = recorded_holding(
        module, weight, turn((*held.stack, held.packing.rows, held.packing.columns))
    )
    pieces = [(Region(turn(a.bounds)), Region(turn(b.bounds))) for a, b in found.pieces]
    return Holding(turn(found.shape), tuple(pieces))


@functools.lru_cache(maxsize=64)
def _blank_row(encoding: Encoding, columns: int) -> Fields:
    return Packed.empty(encoding.canonical(1, columns), "cpu").fields(0, 1)


def _field_region(encoding: Encoding, key: str, columns: int, region: Region) -> Region:
    """Where a region of a weight lies in one of its fields, as the encoding itself would cut it."""
    fields = _blank_row(encoding, columns).items()
    places = {name: torch.arange(row.shape[1], device="cpu")[None] for name, row in fields}
    kept = encoding.cut(places, *region.bounds[-1])[key][0]
    return region.along(-1, int(kept[0]), int(kept[-1]) + 1)


def _fields(module: LowBit, weight: str) -> dict[str, LocalShard]:
    packed, found = module.packed(weight), _by_rows(module, weight)
    packing, encoding = packed.packing, packed.packing.encoding
    if is_dtensor(first := next(iter(packed.stored.values()))):
        kept = Region(
            (*local_shard(first)[1].bounds[: len(packed.shape) - 1], (0, packing.columns))
        )
        stored = {key: local_shard(part)[0] for key, part in packed.stored.items()}
        packed = Packed(encoding.canonical(*kept.shape[-2:]), stored, kept.shape[:-2])
        found = found.within(kept)
    parts = {}
    for key, row in _blank_row(encoding, packing.columns).items():
        read = functools.partial(_read_field, packed, key)
        values = Callback((*packed.shape[:-1], row.shape[1]), row.dtype, read, None, splits=True)
        shape = *found.shape[:-1], _blank_row(encoding, found.shape[-1])[key].shape[1]
        pieces = [
            (
                _field_region(encoding, key, packing.columns, own),
                _field_region(encoding, key, found.shape[-1], whole),
            )
            for own, whole in found.pieces
        ]
        parts[key] = LocalShard(values, Holding(shape, tuple(pieces)))
    return parts


def _read_field(packed: Packed, key: str, region: Region) -> torch.Tensor:
    *stack, rows, _ = region.bounds
    matrices = map(packed.matrix, itertools.product(*(range(*span) for span in stack)))
    pieces = [matrix.fields(*rows)[key][:, region.slices[-1]] for matrix in matrices]
    return torch.stack(pieces).view(region.shape).cpu()


def of_jobs(jobs: Sequence[Job], inputs: LoadInputs) -> dict[tuple[str, ...], Node]:
    return {
        tuple(slot.name for slot in job.match.slots): (
            _turned(job.source, job.held.transposed) if job.held else _cast(job, inputs)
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
    # Single bytes are codes, of which the values were made.
    return own if own == job.source.dtype and own.itemsize > 1 else wanted


def _cast(job: Job, inputs: LoadInputs) -> Node:
    def cast(parts: list[torch.Tensor]) -> torch.Tensor:
        values = torch.empty(parts[0].shape, dtype=dtype, device="cpu")
        checked_copy(job.param.name, values, parts[0])
        return values

    dtype = written_dtype(job, inputs)
    return job.source if job.source.dtype == dtype else Elementwise(cast, [job.source])


def _own_class(module: nn.Module) -> type[nn.Module]:
    """``fully_shard`` gives a module a subclass, whose name must not reach a saved config."""
    if isinstance(module, LowBit):
        return module._dense_class
    return type(module).__bases__[1] if _is_unit(module) else type(module)


def dense_outline(module: nn.Module) -> nn.Module:
    """The module tree as it was before quantizing and sharding, where it has changed on the meta
    device. transformers' conversions look parameters up by their dense names. Nothing is copied.
    """
    twin = object.__new__(_own_class(module))
    children = {n: c if c is None else dense_outline(c) for n, c in module._modules.items()}
    own = dict(module._parameters)
    shapes = {name: tuple(p.shape) for name, p in own.items() if p is not None}
    if isinstance(module, LowBit):
        own = {name: p for name, p in own.items() if module.weight_behind(name) is None}
        shapes = {name: shapes[name] for name in own if name in shapes}
        shapes |= {name: tuple(getattr(module, name).shape) for name in module._held}
    for name, shape in shapes.items():
        whole = recorded_holding(module, name, shape).shape
        if whole != shape or name not in own:
            empty = torch.empty(whole, dtype=getattr(module, name).dtype, device="meta")
            own[name] = nn.Parameter(empty, requires_grad=False)
    vars(twin).update(vars(module), _modules=children, _parameters=own)
    return twin
