"""Which of a model's peft adapters are active, and which parameters train."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import nn

_PEFT_LAYERS = (BaseTunerLayer, AuxiliaryTrainingWrapper)


def get_adapter_state(model: nn.Module) -> dict[str, Any] | None:
    """Each module has its own entry, since layers can differ. Without adapters, it is None."""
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
            if isinstance(module, _PEFT_LAYERS)
        },
        "trainable": [name for name, param in model.named_parameters() if param.requires_grad],
    }


def set_adapter_state(model: nn.Module, state: Mapping[str, Any]) -> None:
    for path, module in model.named_modules():
        if path in state["models"]:
            vars(module)["active_adapter"] = state["models"][path]
        if path in state["layers"] and isinstance(module, _PEFT_LAYERS):
            active, enabled = state["layers"][path]
            if list(module.active_adapters) != active:
                module.set_adapter(active)
            if module.disable_adapters == enabled:
                module.enable_adapters(enabled)
    set_trainable(model, set(state["trainable"]))


def set_trainable(model: nn.Module, names: Collection[str]) -> None:
    for name, param in model.named_parameters():
        param.requires_grad_(name in names and param.is_floating_point())
