"""The Hugging Face layout, whose names are the model's own, and the wrapper names around them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import loadstone
from loadstone import CheckpointError, Layout, Step, StepContext, hookimpl

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]

# What torch.compile, FSDP, activation checkpointing and Lightning Fabric add to names.
_WRAPPERS = frozenset(
    {
        "_orig_mod",
        "_fsdp_wrapped_module",
        "_fpw_module",
        "_checkpoint_wrapped_module",
        "_forward_module",
        "_original_module",
    }
)


@hookimpl
def adapt_state_dict() -> list[Layout | Step]:
    steps = [Step("match-wrappers", _match_wrappers), Step("transformers", _convert)]
    return [
        Step("strip-wrappers", _strip_wrappers, stage="decode"),
        Layout("hf", detect=lambda tensors: True, steps=steps, then=None, priority=-100),
    ]


def _renamed(tensors: Tensors, rename: Callable[[str], str]) -> Tensors:
    origins: dict[str, str] = {}
    for name in tensors:
        new = rename(name)
        if origins.setdefault(new, name) != name:
            raise CheckpointError(
                f"The checkpoint has both {origins[new]} and {name}, which are the same tensor "
                "once wrapper names are removed. Keep only one."
            )
    return {new: tensors[name] for new, name in origins.items()}


def _without(name: str, wrappers: frozenset[str]) -> str:
    *modules, last = name.split(".")
    return ".".join([*(part for part in modules if part not in wrappers), last])


def _strip_wrappers(tensors: Tensors, context: StepContext) -> Tensors:
    tensors = _renamed(tensors, lambda name: _without(name, _WRAPPERS))
    while tensors and all(name.startswith("module.") for name in tensors):
        tensors = _renamed(tensors, lambda name: name.removeprefix("module."))
    return tensors


def _match_wrappers(tensors: Tensors, context: StepContext) -> Tensors:
    """``module`` is DDP's wrapper, but also a name that a model may really have."""
    wrappers = _WRAPPERS | {"module"}
    own = {} if context.model is None else context.model.state_dict(keep_vars=True)
    bare = {_without(name, wrappers): name for name in own}

    def rename(name: str) -> str:
        stripped = _without(name, wrappers)
        return name if name in own else bare.get(stripped, stripped)

    return _renamed(tensors, rename)


def _convert(tensors: Tensors, context: StepContext) -> Tensors:
    if context.model is None:
        return tensors
    return loadstone.apply_transformers_conversions(tensors, context.model)
