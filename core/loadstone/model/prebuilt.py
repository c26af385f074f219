"""Warnings about what a load cannot put right in a module that the caller built."""

from __future__ import annotations

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import LoadstoneError, join_names
from loadstone.model.build import ModelSpec
from loadstone.model.slots import tied_slots

_LIBRARIES = ("torch.", "transformers.", "loadstone.")


def prebuilt_warnings(model: nn.Module) -> list[str]:
    messages = []
    if hooked := [path or "the module" for path, m in model.named_modules() if _has_load_hooks(m)]:
        messages.append(
            f"load_into does not run the state-dict hooks of {join_names(hooked)}. If they change "
            "values, use module.load_state_dict(loadstone.open_checkpoint(source)) instead."
        )
    if changed := _changed_buffers(model):
        messages.append(
            f"{join_names(changed)} differ from what the class computes, as they do after "
            "to_empty(), and no checkpoint holds them. Unless you set them on purpose, use "
            "loadstone.load."
        )
    return messages


def _has_load_hooks(module: nn.Module) -> bool:
    hooks = [
        type(module)._load_from_state_dict,
        *(getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()),
        *module._load_state_dict_post_hooks.values(),
    ]
    return any(not str(getattr(hook, "__module__", "")).startswith(_LIBRARIES) for hook in hooks)


def _changed_buffers(model: nn.Module) -> list[str]:
    actual = {slots[0].name: slots[0].get() for slots in tied_slots(model, saved=False)}
    if not actual or not isinstance(model, PreTrainedModel):
        return []
    try:
        reference = ModelSpec(type(model), model.config, torch.float32).build(0).model
    except LoadstoneError:
        return []  # It takes arguments beyond its config, so there is nothing to compare with.
    return [
        name
        for name, expected in reference.named_buffers()
        if name in actual
        and not actual[name].is_meta
        and actual[name].shape == expected.shape
        # The module may have been cast to a narrow dtype at some time.
        and not torch.allclose(
            actual[name].cpu().double(), expected.double(), rtol=2**-6, atol=1e-7
        )
    ]
