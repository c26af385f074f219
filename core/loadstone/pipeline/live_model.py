"""A live model, and the empty model that a refresh plans with in its place.

Layouts, adapters and the planner know only plain models. They get a copy without wrappers, peft's
layers, packed weights or shards, and each of its slots has a `Resident` in the live model.
"""

from __future__ import annotations

import copy
import enum
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from loadstone.lowbit.module import LowBit
from loadstone.model.holding import is_distributed, is_dtensor
from loadstone.model.slots import Slot, plain_attributes, slots_of
from loadstone.planning.resident import Resident
from loadstone.saving.plain_model import is_fsdp_module, original_class, unwrap_model

_CONFIGS = ("config", "generation_config")
# These say that a model is low-bit or has adapters, which the empty one is not and has not.
_MARKS = ("_held", "is_quantized", "is_loaded_in_8bit", "peft_config", "_hf_peft_config_loaded")
_SCALARS = (type(None), int, float, str, type, enum.Enum, torch.dtype)

Residents = dict[tuple[int, str], Resident]


@dataclass(frozen=True)
class LiveModel:
    """A model that is in use.

    Attributes:
        view: the model without the wrappers that compile or replicate it. It shares its tensors.
        base: the module within any ``PeftModel``, with which Loadstone keeps its records.
        adapters: peft's config for each of its adapters.
        empty: the plain model on the meta device.
        residents: by the `Slot.key` of `empty`'s slots.
    """

    view: Any
    base: nn.Module
    adapters: Mapping[str, Any]
    empty: nn.Module
    residents: Residents

    @classmethod
    def of(cls, model: nn.Module, keep_adapters: bool = False) -> LiveModel:
        """With `keep_adapters`, the empty model has peft's layers and names."""
        # A module that is still all-gathered holds copies, which would be thrown away.
        for module in filter(is_fsdp_module, model.modules()):
            module.reshard()  # type: ignore[operator]
        view: Any = unwrap_model(model)
        inner = view.get_base_model() if hasattr(type(view), "get_base_model") else view
        base = next(each for each in model.modules() if each._parameters is inner._parameters)
        adapters = dict(view.peft_config) if has_adapters(view) else {}
        copier = _EmptyCopier(view, strips_adapters=bool(adapters) and not keep_adapters)
        empty = copier.copy(view if keep_adapters else inner)
        return cls(view, base, adapters, empty, copier.residents)

    def base_slots(self) -> list[Slot]:
        """The live slots of the base, under their plain names."""
        pairs = ((slot.name, self.residents[slot.key].slot) for slot in slots_of(self.empty))
        return [Slot(name, live.module, live.attribute) for name, live in pairs]


def has_adapters(model: nn.Module) -> bool:
    if not hasattr(model, "peft_config"):
        return False
    return hasattr(type(model), "get_base_model") or any(map(_wrapped_by_peft, model.modules()))


def is_low_bit_or_sharded(model: nn.Module) -> bool:
    is_low_bit = any(isinstance(module, LowBit) for module in model.modules())
    return is_low_bit or is_distributed(model) or any(map(is_dtensor, model.parameters()))


def _wrapped_by_peft(module: nn.Module) -> list[nn.Module]:
    """The module that one of peft's layers stands in for. The list is empty for any other."""
    if "peft" not in sys.modules:
        return []
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    if isinstance(module, BaseTunerLayer):
        return [module.get_base_layer()]
    return [module.original_module] if isinstance(module, AuxiliaryTrainingWrapper) else []


def empty_like(resident: Resident, is_buffer: bool = False) -> torch.Tensor:
    empty = torch.empty(resident.shape, dtype=resident.dtype, device="meta")
    return empty if is_buffer else nn.Parameter(empty, empty.is_floating_point())


def _is_data(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_data, value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_data, value))
    return isinstance(value, _SCALARS)


class _EmptyCopier:
    """Copies keep only configs and plain data. Hooks and process groups could not be deep-copied,
    and planning must not reach the live model through anything that they share."""

    def __init__(self, view: nn.Module, strips_adapters: bool):
        self.residents: Residents = {}
        self._strips_adapters = strips_adapters
        self._paths = {id(module): f"{path}." * bool(path) for path, module in view.named_modules()}
        self._modules: dict[int, nn.Module] = {}
        self._tensors: dict[int, torch.Tensor] = {}
        self._configs: dict[int, Any] = {}

    def copy(self, module: nn.Module) -> nn.Module:
        if self._strips_adapters and (inner := _wrapped_by_peft(module)):
            return self.copy(inner[0])
        # The view may have a copy of a module for each of its names, and they share this dict.
        if (known := self._modules.get(id(module._parameters))) is not None:
            return known
        empty = self._modules[id(module._parameters)] = object.__new__(original_class(module))
        nn.Module.__init__(empty)
        for name, value in plain_attributes(module).items():
            if name in _CONFIGS:
                vars(empty)[name] = copy.deepcopy(value, self._configs)
            elif name not in _MARKS and _is_data(value):
                vars(empty)[name] = value
        for name, child in module._modules.items():
            empty._modules[name] = child if child is None else self.copy(child)
        self._copy_tensors(module, empty)
        return empty

    def _copy_tensors(self, module: nn.Module, empty: Any) -> None:
        empty._non_persistent_buffers_set.update(module._non_persistent_buffers_set)
        packed = module._held if isinstance(module, LowBit) else {}
        for name, parameter in module._parameters.items():
            if not (isinstance(module, LowBit) and module.weight_of(name)):
                is_absent = parameter is None and name not in packed
                empty._parameters[name] = None if is_absent else self._stand_in(module, empty, name)
        for name, buffer in module._buffers.items():
            is_loaded = buffer is not None and name not in module._non_persistent_buffers_set
            empty._buffers[name] = self._stand_in(module, empty, name) if is_loaded else buffer

    def _stand_in(self, module: nn.Module, empty: nn.Module, name: str) -> torch.Tensor:
        slot = Slot(self._paths[id(module)] + name, module, name)
        resident = self.residents[id(empty), name] = Resident.of(slot)
        return self._tensors.setdefault(resident.identity, empty_like(resident, slot.is_buffer))
