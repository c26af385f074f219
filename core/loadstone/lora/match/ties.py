"""Which of a model's tied tensors share their values. A checkpoint may keep some of them apart."""

from __future__ import annotations

import torch
from torch import nn

from loadstone.execution.sinks import BLOCK_ELEMENTS
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region, blocks
from loadstone.lazy.tensor import node_of
from loadstone.lora.adapter import Tensors
from loadstone.model.slots import tied_slots


class TiedWeights:
    """Without `compare` no values are read, and two stored tensors are taken to differ.

    Attributes:
        slots: for each name, all the slots that the model's class and config tie to it.
    """

    def __init__(self, model: nn.Module, tensors: Tensors, compare: bool):
        self.slots = {slot.name: slots for slots in tied_slots(model) for slot in slots}
        self._tensors, self._compare = tensors, compare

    def find(self, name: str, tensors: Tensors) -> torch.Tensor | None:
        """The tensor of this name, or else that of the first tied name which has one."""
        names = (name, *(slot.name for slot in self.slots[name]))
        return next((tensors[each] for each in names if each in tensors), None)

    def names_sharing(self, name: str) -> list[str]:
        """The names that are one tensor with this one, once transformers has loaded the base."""
        own = self.find(name, self._tensors)
        names = (slot.name for slot in self.slots[name])
        return [each for each in names if self.are_equal(own, self._tensors.get(each))]

    def are_equal(self, first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
        """A tensor that is absent takes the values of the other."""
        if first is None or second is None:
            return True
        a, b = node_of(first), node_of(second)
        return a is b or (self._compare and a.shape == b.shape and have_same_values(a, b))


def have_same_values(first: Node, second: Node) -> bool:
    whole = Region.whole(first.shape)
    extent = first.extent(whole)
    if first is second or (extent is not None and extent == second.extent(whole)):
        return True
    streams = not first.unsplit_bytes() and not second.unsplit_bytes()
    for region in blocks(first.shape, BLOCK_ELEMENTS) if streams else [whole]:
        a, b = first.read(region), second.read(region)
        if a.dtype != b.dtype:
            a, b = a.double(), b.double()
        if not torch.equal(a, b) and not ((a == b) | (a.isnan() & b.isnan())).all():
            return False
    return True
