"""Attaching adapters before the base is loaded, so that a strategy can shard both alike.

peft sets an adapter up beside base weights that are all NaN and take no memory. Any value that it
derives from them is then NaN too, which reveals the initial values that need real weights.
For a plan alone, the adapter takes no memory either: shape tensors record what they derive from.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn

from loadstone.base.errors import LoadstoneError, OptionError
from loadstone.lazy.node import InMemory, Node
from loadstone.model.shape_tensors import ShapeMode, ShapeTensor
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
    shapes_only: bool = False

    @functools.cached_property
    def result(self) -> Attached:
        groups = [s for s in tied_slots(self.base) if s[0].get().is_floating_point()]
        base_keys = {slot.key for slot in slots_of(self.base)}
        originals = [(slots, slots[0].get(), self._put_placeholder(slots)) for slots in groups]
        try:
            with ShapeMode() if self.shapes_only else nullcontext():
                model: Any = self.attach(self.base)
        finally:
            for slots, original, placeholder in originals:
                original.requires_grad_(placeholder.requires_grad)
                for slot in slots:
                    slot.set(original)
        replaced = {
            slots[0].key: _as_source(placeholder)
            for slots, _, placeholder in originals
            if self._is_written(slots) and not _is_from_base(placeholder)
        }
        added = []
        for slots in tied_slots(model):
            if not any(slot.key in base_keys for slot in slots):
                added.append((slots, _find_source(slots[0], model)))
                _move_to_meta(slots)
        refuse_merging(model)
        return Attached(model, added, replaced)

    def _is_written(self, slots: tuple[Slot, ...]) -> bool:
        return any(slot.name in self.written for slot in slots)

    def _put_placeholder(self, slots: tuple[Slot, ...]) -> torch.Tensor:
        old = slots[0].get()
        values = torch.full((), torch.nan, dtype=old.dtype, device="cpu").expand(old.shape)
        if self.shapes_only:
            values = ShapeTensor.weight(old.shape, old.dtype)
        elif self._is_written(slots):
            values = values.contiguous()
        if isinstance(old, nn.Parameter):
            values = nn.Parameter(values, old.requires_grad)
        for slot in slots:
            slot.set(values)
        return values


def _is_from_base(values: torch.Tensor) -> bool:
    if isinstance(values, ShapeTensor):
        return values.shared.from_weights
    return bool(values.isnan().any())


def _as_source(values: torch.Tensor) -> Node:
    if isinstance(values, ShapeTensor):
        values = torch.zeros((), dtype=values.dtype, device="cpu").expand(values.shape)
    return InMemory(values)


def _move_to_meta(slots: tuple[Slot, ...]) -> None:
    old = slots[0].get()
    empty = torch.empty(old.shape, dtype=old.dtype, device="meta")
    if isinstance(old, ShapeTensor) and isinstance(old, nn.Parameter):
        for slot in slots:  # `assign` would carry its attributes over.
            slot.set(nn.Parameter(empty, old.requires_grad))
    assign(slots, empty)


def _find_source(slot: Slot, model: nn.Module) -> Node | Slot:
    values = slot.get()
    if not _is_from_base(values):
        return _as_source(values)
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
