"""Activation checkpointing that leaves the names in the module tree as they are."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from loadstone import OptionError
from loadstone_fsdp.wrap_policy import find_blocks, find_transformers_modules


def check_has_blocks(model: nn.Module) -> None:
    if not _find_supporting_models(model) and not _find_custom_blocks(model):
        raise OptionError(
            f"activation_checkpointing finds nothing to do in {type(model).__name__}. It needs a "
            "transformers model that supports it, or blocks in a ModuleList or a Sequential."
        )


def apply_checkpointing(model: nn.Module) -> None:
    for inner in _find_supporting_models(model):
        # Older releases of transformers have only the second name, which newer ones deprecate.
        enable = getattr(inner, "activation_checkpointing_enable", None)
        (enable or inner.gradient_checkpointing_enable)({"use_reentrant": False})
    for block in _find_custom_blocks(model):
        _checkpoint_forward(block)


def _find_supporting_models(module: nn.Module) -> list[Any]:
    """The outermost models that checkpoint their own blocks, and keep their caches out of that."""
    if isinstance(module, PreTrainedModel) and module.supports_gradient_checkpointing:
        return [module]
    return [model for child in module.children() for model in _find_supporting_models(child)]


def _find_custom_blocks(model: nn.Module) -> set[nn.Module]:
    return set(find_blocks(model)) - find_transformers_modules(model)


def _checkpoint_forward(block: nn.Module) -> None:
    forward = block.forward

    @functools.wraps(forward)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if not (block.training and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False)

    vars(block)["forward"] = checkpointed
