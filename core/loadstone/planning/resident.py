"""How a live model holds one of its tensors, which a refresh must keep."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from loadstone.base.errors import OptionError
from loadstone.lazy.region import Region
from loadstone.lowbit.encoding import Encoding
from loadstone.lowbit.module import Held, LowBit
from loadstone.model.holding import Holding, local_shard, recorded_holding
from loadstone.model.slots import Slot
from loadstone.plugins.strategy import Shard


@dataclass(frozen=True)
class Resident:
    """A parameter or buffer that has its memory already. It answers in place of the plugins.

    Attributes:
        slot: its place in the live model. For a low-bit weight, the attribute is the weight's.
        shape: its whole shape.
        split: the shard that its module computes with, if any.
        gathered: the shard of that which this rank keeps, if it is gathered for computing.
        tensors: this rank's memory. A low-bit weight has one for each key of its packing.
        identity: equal for tensors that are tied.
    """

    slot: Slot
    shape: tuple[int, ...]
    dtype: torch.dtype
    split: Shard | None
    gathered: Shard | None
    held: Held | None
    tensors: tuple[torch.Tensor, ...]
    identity: int

    @classmethod
    def of(cls, slot: Slot) -> Resident:
        module = slot.module
        held = module._held.get(slot.attribute) if isinstance(module, LowBit) else None
        if isinstance(module, LowBit) and held is not None:
            own = list(module.packed(slot.attribute).stored.values())
            sizes = held.packing.rows, held.packing.columns
            shape, dtype = (*held.stack, *sizes[:: -1 if held.transposed else 1]), held.dtype
        else:
            own = [slot.get()]
            shape, dtype = tuple(own[0].shape), own[0].dtype
        tensors, (kept, *_) = zip(*map(local_shard, own), strict=True)
        if any(type(tensor) is not torch.Tensor or tensor.is_meta for tensor in tensors):
            state = "on the meta device" if tensors[0].is_meta else f"a {type(own[0]).__name__}"
            raise OptionError(f"{slot.name} is {state}, and a live model needs ordinary tensors.")
        gathered = None
        if kept.shape != tuple(own[0].shape):
            if held is not None:  # Packed tensors are cut by their first dim, that of the outputs.
                dim = int(held.transposed and not held.stack)
                kept = Region.whole(shape).along(dim, *kept.bounds[0])
            gathered = Shard(kept, gathered=True)
        found = recorded_holding(module, slot.attribute, shape)
        split = _shard_of(found, shape)
        return cls(slot, found.shape, dtype, split, gathered, held, tensors, id(own[0]))

    @property
    def encoding(self) -> Encoding | None:
        """That of the whole weight."""
        return self.held.packing.encoding.starting_at(0) if self.held else None


def _shard_of(found: Holding, local: tuple[int, ...]) -> Shard | None:
    """The inverse of `Holding.of`, for a local tensor of the shape `local`."""
    if found == Holding.of(local):
        return None
    if len(found.pieces) == 1 and found.pieces[0][0].shape == local:
        return Shard(found.pieces[0][1])
    parts = [part.shape for part, _ in found.pieces] or [found.shape]
    dim = next((d for d, size in enumerate(local) if any(part[d] != size for part in parts)), 0)
    spans: list[range | int] = []
    end = 0
    for part, full in found.pieces:
        spans += [part.bounds[dim][0] - end, range(*full.bounds[dim])]
        end = part.bounds[dim][1]
    spans.append(local[dim] - end)
    box = found.pieces[0][1] if found.pieces else Region.whole(local)
    region = box.along(dim, 0, found.shape[dim])
    return Shard(region, dim=dim, spans=[span for span in spans if span != 0])
