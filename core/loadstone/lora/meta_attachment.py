"""Attaching adapters before the base is loaded, so that a strategy can shard both alike.

peft sets an adapter up beside base weights that are all NaN and take no memory. Any value that it
derives from them is then NaN too, which reveals the initial values that need real weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from loadstone.base.errors import LoadstoneError, OptionError
from loadstone.lazy.node import InMemory, Node
from loadstone.model.slots import Slot, assign, slots_of, tied_slots


@dataclass(frozen=True)
class Attached:
    """A ``PeftModel`` on the meta device.

    Attributes:
        added: the slots that peft added, each with its values or the slot that it is a copy of.
        replaced: the values that adapters gave to the base's own slots, by `Slot.key`.
    """

    model: nn.Module
    added: list[tuple[tuple[Slot, ...], Node | Slot]]
    replaced: Mapping[tuple[int, str], Node]


@dataclass(frozen=True)
class Attachment:
    """Attaches adapters on first use. `written` names the tensors that peft may write or copy."""

    base: nn.Module
    attach: Callable[[nn.Module], nn.Module]
    written: Collection[str]

    @functools.cached_property
    def result(self) -> Attached:
        groups = [s for s in tied_slots(self.base) if s[0].get().is_floating_point()]
        base_keys = {slot.key for slot in slots_of(self.base)}
        originals = [(slots, slots[0].get(), self._put_placeholder(slots)) for slots in groups]
        try:
            model: Any = self.attach(self.base)
        finally:
            for slots, original, placeholder in originals:
                original.requires_grad_(placeholder.requires_grad)
                for slot in slots:
                    slot.set(original)
        replaced = {
            slots[0].key: InMemory(placeholder)
            for slots, _, placeholder in originals
            if self._is_written(slots) and not placeholder.isnan().any()
        }
        added = []
        for slots in tied_slots(model):
            if not any(slot.key in base_keys for slot in slots):
                added.append((slots, _find_source(slots[0], model)))
                assign(slots, torch.empty_like(slots[0].get(), device="meta"))
        refuse_merging(model)
        return Attached(model, added, replaced)

    def _is_written(self, slots: tuple[Slot, ...]) -> bool:
        return any(slot.name in self.written for slot in slots)

    def _put_placeholder(self, slots: tuple[Slot, ...]) -> torch.Tensor:
        old = slots[0].get()
        values = torch.full((), torch.nan, dtype=old.dtype, device="cpu").expand(old.shape)
        values = values.contiguous() if self._is_written(slots) else values
        if isinstance(old, nn.Parameter):
            values = nn.Parameter(values, old.requires_grad)
        for slot in slots:
            slot.set(values)
        return values


def _find_source(slot: Slot, model: nn.Module) -> Node | Slot:
    values = slot.get()
    if not values.isnan().any():
        return InMemory(values)
    wrapper, is_copy, within = slot.name.partition(".modules_to_save.")
    if not is_copy:
        raise OptionError(
            f"The initial values of {slot.name} come from the base's weights, which no rank holds "
            "whole under a strategy. Make the adapter in one process, save it, and load that."
        )
    path = ".".join([wrapper, "original_module", *within.split(".")[1:-1]])
    return Slot(f"{path}.{slot.attribute}", model.get_submodule(path), slot.attribute)


def refuse_merging(model: Any) -> None:
    for method in ("merge_and_unload", "merge_adapter", "unload"):
        vars(model.base_model)[method] = _refuse_change


def _refuse_change(*args: object, **options: object) -> NoReturn:
    raise LoadstoneError(
        "An adapter cannot be merged or taken out once a strategy has split the model. Save it, "
        "and load the base again with lora=, or use `loadstone convert --lora`."
    )
