"""Where a model keeps its tensors. Plans bind to these places, since wrappers change names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from loadstone.model import bridge

_DEFAULT_DISPATCH = torch.Tensor.__torch_dispatch__
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Slot:
    """One parameter or buffer of a module, with its full name in the model."""

    name: str
    module: nn.Module
    attribute: str

    @property
    def is_buffer(self) -> bool:
        return self.attribute in self.module._buffers

    @property
    def key(self) -> tuple[int, str]:
        """A key that is equal for two names of one slot, as when a module is used twice."""
        return id(self.module), self.attribute

    def get(self) -> torch.Tensor:
        table = self.module._buffers if self.is_buffer else self.module._parameters
        tensor = table[self.attribute]
        assert tensor is not None
        return tensor

    def set(self, tensor: torch.Tensor) -> None:
        # setattr runs torch's global registration hooks, which another thread may be changing.
        if self.is_buffer:
            self.module._buffers[self.attribute] = tensor
        else:
            assert isinstance(tensor, nn.Parameter)
            self.module._parameters[self.attribute] = tensor


def slots_of(model: nn.Module, saved: bool = True) -> list[Slot]:
    """The slots of the state dict, or with ``saved=False`` those of non-persistent buffers."""
    return [
        Slot(f"{path}.{attribute}" if path else attribute, module, attribute)
        for path, module in model.named_modules(remove_duplicate=False)
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and (attribute not in module._non_persistent_buffers_set) == saved
    ]


def group_tied(slots: Sequence[Slot]) -> list[tuple[Slot, ...]]:
    """Group the slots that hold the same tensor."""
    groups: dict[int, list[Slot]] = {}
    for slot in slots:
        groups.setdefault(id(slot.get()), []).append(slot)
    return [tuple(each) for each in groups.values()]


def tied_slots(model: nn.Module, saved: bool = True) -> list[tuple[Slot, ...]]:
    return group_tied(slots_of(model, saved))


def untie(slots: Sequence[Slot]) -> torch.Tensor:
    """Give some of a tensor's slots an empty one of their own."""
    old = slots[0].get()
    empty = torch.empty_like(old)
    untied = nn.Parameter(empty, old.requires_grad) if isinstance(old, nn.Parameter) else empty
    for slot in slots:
        slot.set(untied)
    return untied


def assign(slots: tuple[Slot, ...], values: torch.Tensor) -> None:
    """Put values in tied slots, keeping a parameter's class, attributes and trainability."""
    old = slots[0].get()
    is_plain, same_device = type(values) is torch.Tensor, old.device == values.device
    if isinstance(old, nn.Parameter) and is_plain and same_device and not old.is_meta:
        # The caller's optimizer may hold this very parameter.
        old.data, values = values, old
    elif isinstance(old, nn.Parameter):
        if is_plain and type(old).__torch_dispatch__ is _DEFAULT_DISPATCH:
            values = torch.Tensor._make_subclass(type(old), values, old.requires_grad)
        else:
            values = nn.Parameter(values, old.requires_grad)
        values.__dict__.update({k: v for k, v in old.__dict__.items() if k not in values.__dict__})
    bridge.mark_loaded(values)
    for slot in slots:
        slot.set(values)


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, without the dicts and hooks that every module has."""
    return {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}


def rebind(model: nn.Module, replacements: Mapping[int, torch.Tensor]) -> None:
    """Point plain attributes, and lists and dicts among them, at the tensors that replaced theirs.

    `replacements` is keyed by the ``id`` of tensors that the caller keeps alive.
    """
    if not replacements:
        return

    def replace(value: object) -> object:
        return replacements.get(id(value), value)

    for module in model.modules():
        attributes = vars(module)
        for name, value in plain_attributes(module).items():
            if type(value) is list:
                value[:] = map(replace, value)
            elif type(value) is dict:
                value.update({key: replace(each) for key, each in value.items()})
            elif type(value) is tuple and any(id(each) in replacements for each in value):
                attributes[name] = tuple(map(replace, value))
            elif id(value) in replacements:
                attributes[name] = replace(value)
