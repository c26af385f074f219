"""Which of a model's peft adapters are active, and which parameters train."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

_LAYERS = (BaseTunerLayer, AuxiliaryTrainingWrapper)


def selection_of(model: nn.Module) -> dict[str, Any] | None:
    """For each module apart, since layers need not agree. None for a model without adapters."""
    if not hasattr(model, "peft_config"):
        return None
    modules: dict[str, Any] = dict(model.named_modules())
    return {
        "models": {
            path: module.active_adapter
            for path, module in modules.items()
            if "active_adapter" in vars(module)
        },
        "layers": {
            path: (list(module.active_adapters), not module.disable_adapters)
            for path, module in modules.items()
            if isinstance(module, _LAYERS)
        },
        "trainable": [name for name, each in model.named_parameters() if each.requires_grad],
    }


def select(model: nn.Module, selection: Mapping[str, Any]) -> None:
    for path, module in model.named_modules():
        if path in selection["models"]:
            vars(module)["active_adapter"] = selection["models"][path]
        if path in selection["layers"] and isinstance(module, _LAYERS):
            active, enabled = selection["layers"][path]
            if list(module.active_adapters) != active:
                module.set_adapter(active)
            if module.disable_adapters == enabled:
                module.enable_adapters(enabled)
    train_only(model, set(selection["trainable"]))


def train_only(model: nn.Module, names: Collection[str]) -> None:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in names and parameter.is_floating_point())
