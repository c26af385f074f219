"""A sharded model's state dict, as one process would have it."""

from __future__ import annotations

import itertools

import torch
from torch import nn

from loadstone.base.errors import OptionError
from loadstone.distributed.rank_group import rank_group
from loadstone.execution.modes import weight_mode
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lowbit.module import Held, LowBit, make_low_bit
from loadstone.lowbit.packed import Packed
from loadstone.model.holding import ranks_of
from loadstone.model.slots import tied_slots
from loadstone.saving.full_tensors import gather_full_tensors
from loadstone.saving.plain_model import is_fsdp_module
from loadstone.saving.state_dict import local_shards, row_major_holding


def full_state_dict(model: nn.Module) -> dict[str, torch.Tensor]:
    """The ``state_dict()`` that the model would have in one process, in the CPU's memory.

    Call it on every rank of a model that was loaded with a strategy. The main rank gets the
    tensors, and the others get an empty dict.
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"full_state_dict needs a torch.nn.Module, not {type(model).__name__}.")
    for module in filter(is_fsdp_module, model.modules()):
        module.reshard()  # type: ignore[operator]
    result: dict[str, torch.Tensor] = {}
    with (
        weight_mode(),
        rank_group(ranks_of(model), "gathering a state dict") as group,
        gather_full_tensors(group, local_shards(model)) as full,
    ):
        if full is None:
            return result
        for slots in tied_slots(model):
            module, attribute = slots[0].module, slots[0].attribute
            if not isinstance(module, LowBit) or (weight := module.weight_of(attribute)) is None:
                result |= dict.fromkeys((slot.name for slot in slots), _read(full[slots[0].name]))
            elif attribute == f"{weight}_{module._held[weight].keys[0]}":
                prefixes = [slot.name.removesuffix(slot.attribute) for slot in slots]
                holder = _hold_whole(module, weight, full, prefixes[0] + weight)
                for prefix in prefixes:
                    result |= holder.state_dict(prefix=prefix)
    return result


def _read(node: Node) -> torch.Tensor:
    return node.read(Region.whole(node.shape)).cpu()


def _hold_whole(module: LowBit, weight: str, full: dict[str, Node], name: str) -> nn.Module:
    """A module with only this low-bit weight, packed anew from the fields of all its shards."""
    held, shape = module._held[weight], row_major_holding(module, weight).shape
    packing = held.packing.encoding.starting_at(0).canonical(*shape[-2:])
    prefix = f"{name}/"
    fields = {k.removeprefix(prefix): _read(n) for k, n in full.items() if k.startswith(prefix)}
    packed = Packed.empty(packing, "cpu", shape[:-2])
    for index in itertools.product(*map(range, packed.stack)):
        matrix = packed.matrix(index)
        matrix.packing.write(matrix.stored, 0, {key: each[index] for key, each in fields.items()})
    holder = nn.Module()
    holder.register_parameter(weight, None)
    make_low_bit(holder, weight, Held(packing, held.dtype, held.transposed, packed.stack))
    assert isinstance(holder, LowBit)
    holder.hold(weight, packed)
    return holder
