"""Where a model keeps its tensors. Plans bind to these places, since wrappers change names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from loadstone.model import bridge


@dataclass(frozen=True)
class Slot:
    name: str
    module: nn.Module
    attribute: str

    @property
    def is_buffer(self) -> bool:
        return self.attribute in self.module._buffers

    @property
    def place(self) -> tuple[int, str]:
        """Equal for two names of one slot, as when a module is used twice."""
        return id(self.module), self.attribute

    def get(self) -> torch.Tensor:
        tensor = (self.module._buffers if self.is_buffer else self.module._parameters)[
            self.attribute
        ]
        assert tensor is not None
        return tensor

    def set(self, tensor: torch.Tensor) -> None:
        # Not setattr: registration hooks are global, and another thread may be building a model.
        if self.is_buffer:
            self.module._buffers[self.attribute] = tensor
        else:
            assert isinstance(tensor, nn.Parameter)
            self.module._parameters[self.attribute] = tensor


def slots_of(model: nn.Module, saved: bool = True) -> list[Slot]:
    """The slot of each parameter and saved buffer, or else of each computed buffer."""
    return [
        Slot(f"{path}.{attribute}" if path else attribute, module, attribute)
        for path, module in model.named_modules(remove_duplicate=False)
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and (attribute not in module._non_persistent_buffers_set) == saved
    ]


def group_tied(slots: Sequence[Slot]) -> list[tuple[Slot, ...]]:
    """The slots of one group hold the same tensor."""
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
    own = nn.Parameter(empty, old.requires_grad) if isinstance(old, nn.Parameter) else empty
    for slot in slots:
        slot.set(own)
    return own


def assign(slots: tuple[Slot, ...], values: torch.Tensor) -> None:
    """Put values in tied slots, keeping a parameter's class, attributes and trainability."""
    old = slots[0].get()
    if (
        isinstance(old, nn.Parameter)
        and not old.is_meta
        and old.device == values.device
        and type(values) is torch.Tensor
    ):
        # The caller's optimizer may hold this very parameter.
        old.data, values = values, old
    elif isinstance(old, nn.Parameter):
        if type(values) is torch.Tensor and type(old).__torch_dispatch__ is _PLAIN:
            values = torch.Tensor._make_subclass(type(old), values, old.requires_grad)
        else:
            values = nn.Parameter(values, old.requires_grad)
        values.__dict__.update({k: v for k, v in old.__dict__.items() if k not in values.__dict__})
    bridge.mark_loaded(values)
    for slot in slots:
        slot.set(values)


_PLAIN = torch.Tensor.__torch_dispatch__
_BOOKKEEPING = frozenset(vars(nn.Module()))


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """What a module holds beside the tables and hooks that every module has."""
    return {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}


def rebind(model: nn.Module, successors: Mapping[int, torch.Tensor]) -> None:
    """Point plain attributes, and lists and dicts among them, at the tensors that replaced theirs.

    `successors` is keyed by the ``id`` of tensors that the caller keeps alive.
    """

    def moved(value: object) -> object:
        return successors.get(id(value), value)

    for module in model.modules() if successors else ():
        attributes = vars(module)
        for name, value in plain_attributes(module).items():
            if type(value) is list:
                value[:] = map(moved, value)
            elif type(value) is dict:
                value.update({key: moved(each) for key, each in value.items()})
            elif type(value) is tuple and any(id(each) in successors for each in value):
                attributes[name] = tuple(map(moved, value))
            elif id(value) in successors:
                attributes[name] = moved(value)
