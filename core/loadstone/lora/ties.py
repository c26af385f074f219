"""Which of a model's tied tensors share their values. A checkpoint may keep some of them apart."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from loadstone.execution.sinks import BLOCK_ELEMENTS
from loadstone.lazy.region import blocks
from loadstone.lazy.tensor import node_of
from loadstone.model.slots import tied_slots


class Ties:
    """Without `compare` no values are read, and two stored tensors are taken to differ.

    Attributes:
        groups: for each name, all the slots that the model's class and config tie to it.
    """

    def __init__(self, model: nn.Module, tensors: Mapping[str, torch.Tensor], compare: bool):
        self.groups = {slot.name: slots for slots in tied_slots(model) for slot in slots}
        self._tensors, self._compare = tensors, compare

    def stored_as(self, name: str, tensors: Mapping[str, torch.Tensor]) -> str:
        """The name under which a slot finds its values: its own, or else the first that has any."""
        names = (name, *(slot.name for slot in self.groups[name]))
        return next((each for each in names if each in tensors), name)

    def sharing(self, name: str) -> list[str]:
        """The names that are one tensor with this one, once transformers has loaded the base."""
        own = self._tensors.get(self.stored_as(name, self._tensors))
        stored = {s.name: self._tensors.get(s.name) for s in self.groups[name]}
        return [
            n for n, each in stored.items() if own is None or each is None or self._equal(own, each)
        ]

    def _equal(self, first: torch.Tensor, second: torch.Tensor) -> bool:
        a, b = node_of(first), node_of(second)
        if a is b or not self._compare or a.shape != b.shape:
            return a is b
        regions = blocks(a.shape, BLOCK_ELEMENTS)
        return all(torch.equal(a.read(each).float(), b.read(each).float()) for each in regions)
