"""What there is to save, as lazy tensors under the model's names: from a model, or from a plan."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import nn

from loadstone.errors import LoadstoneError
from loadstone.execution.sinks import checked_copy
from loadstone.lazy.computed import Elementwise
from loadstone.lazy.encoded import Encoded, columns_last
from loadstone.lazy.node import InMemory, Node, Reader
from loadstone.lazy.region import Region
from loadstone.lowbit.module import LowBit
from loadstone.lowbit.packed import Packed
from loadstone.model import bridge
from loadstone.model.slots import Slot, slot_groups
from loadstone.planning.planner import Job, Work


def _names_to_save(slots: Sequence[Slot], model: nn.Module) -> list[str]:
    """Tied weights are saved once if the class ties them again, and otherwise under each name."""
    ties, names = bridge.tie_targets(model), [slot.name for slot in slots]
    return [name for name in names if ties.get(name) not in names]


def _turned(node: Node, transposed: bool) -> Node:
    return columns_last(node, len(node.shape) - 2) if transposed else node


def of_model(model: nn.Module) -> dict[str, Node]:
    nodes: dict[str, Node] = {}
    for slots in slot_groups(model):
        slot, tensor = slots[0], slots[0].get()
        if tensor.is_meta or type(tensor.data) is not torch.Tensor:
            state = "on the meta device" if tensor.is_meta else f"a {type(tensor.data).__name__}"
            raise LoadstoneError(f"Cannot save {slot.name}: it is {state}.")
        weight = (
            slot.module.weight_behind(slot.attribute) if isinstance(slot.module, LowBit) else None
        )
        if weight is None:
            nodes |= dict.fromkeys(_names_to_save(slots, model), InMemory(tensor))
            continue
        names = [each.name.removesuffix(each.attribute) + weight for each in slots]
        if names[0] not in nodes:
            view = getattr(slot.module, weight)
            nodes |= dict.fromkeys(
                names, _turned(_encoded(view._packed, view.dtype), view._transposed)
            )
    return nodes


def _encoded(packed: Packed, dtype: torch.dtype) -> Encoded:
    sample = packed.matrix((0,) * len(packed.stack)).fields(0, 1)
    fields = {
        key: Reader(
            (*packed.shape[:-1], row.shape[1]),
            row.dtype,
            functools.partial(_read_field, packed, key),
            name=None,
            splits=True,
        )
        for key, row in sample.items()
    }
    return Encoded(packed.packing.encoding, fields, packed.shape, dtype)


def _read_field(packed: Packed, key: str, region: Region) -> torch.Tensor:
    *stack, rows, _ = region.bounds
    matrices = map(packed.matrix, itertools.product(*(range(*span) for span in stack)))
    pieces = [matrix.fields(*rows)[key][:, region.slices[-1]] for matrix in matrices]
    return torch.stack(pieces).view(region.shape).cpu()


def of_plan(work: Work, model: nn.Module) -> dict[str, Node]:
    return {
        name: _turned(job.source, job.transposed) if job.packing else _cast(job)
        for job in work.jobs
        for name in _names_to_save(job.match.slots, model)
    }


def _cast(job: Job) -> Node:
    def cast(parts: list[torch.Tensor]) -> torch.Tensor:
        values = torch.empty(parts[0].shape, dtype=job.param.dtype, device="cpu")
        checked_copy(job.param.name, values, parts[0])
        return values

    return job.source if job.source.dtype == job.param.dtype else Elementwise(cast, [job.source])


def dense_outline(module: nn.Module) -> nn.Module:
    """The module tree as it was before quantizing, with low-bit weights on the meta device.

    transformers' conversions look parameters up by their dense names. Nothing is copied.
    """
    twin = object.__new__(module._dense_class if isinstance(module, LowBit) else type(module))
    children = {n: c if c is None else dense_outline(c) for n, c in module._modules.items()}
    vars(twin).update(vars(module), _modules=children)
    if isinstance(module, LowBit):
        own = {n: p for n, p in module._parameters.items() if module.weight_behind(n) is None}
        for name in module._held:
            own[name] = nn.Parameter(torch.empty(getattr(module, name).shape, device="meta"))
        vars(twin)["_parameters"] = own
    return twin
