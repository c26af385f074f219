"""Activation checkpointing that leaves the names in the module tree as they are."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from loadstone import OptionError
from loadstone_fsdp.choosing import blocks_of


def _able(module: nn.Module) -> Iterator[Any]:
    """The outermost models that checkpoint themselves, and know to keep their caches out of it."""
    if isinstance(module, PreTrainedModel) and module.supports_gradient_checkpointing:
        yield module
    else:
        for child in module.children():
            yield from _able(child)


def _other_blocks(model: nn.Module) -> list[nn.Module]:
    owned = {
        part
        for each in model.modules()
        if isinstance(each, PreTrainedModel)
        for part in each.modules()
    }
    return [block for block in dict.fromkeys(blocks_of(model)) if block not in owned]


def require_blocks(model: nn.Module) -> None:
    if not any(True for _ in _able(model)) and not _other_blocks(model):
        raise OptionError(
            f"activation_checkpointing finds nothing to do in {type(model).__name__}. It needs a "
            "transformers model that supports it, or blocks in a ModuleList or a Sequential."
        )


def checkpoint_blocks(model: nn.Module) -> None:
    for each in _able(model):
        enable = getattr(each, "activation_checkpointing_enable", None)
        (enable or each.gradient_checkpointing_enable)({"use_reentrant": False})
    for block in _other_blocks(model):
        vars(block)["forward"] = _checkpointed(block)


def _checkpointed(block: nn.Module) -> Any:
    forward = block.forward

    @functools.wraps(forward)
    def run(*args: Any, **options: Any) -> Any:
        if not (block.training and torch.is_grad_enabled()):
            return forward(*args, **options)
        return checkpoint(functools.partial(forward, **options), *args, use_reentrant=False)

    return run
