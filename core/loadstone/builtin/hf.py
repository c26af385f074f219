"""The Hugging Face layout, whose names are the model's own, and the wrapper names around them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import islice, takewhile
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
_MAX_OWNERS = 8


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

    renamed = _renamed(tensors, rename)
    return renamed if context.model is None else _without_owner(renamed, own, context.model)


def _without_owner(tensors: Tensors, own: Tensors, model: torch.nn.Module) -> Tensors:
    """A module that holds the model, such as Lightning's, puts its attribute before every name.

    That is removed only if no tensor has a place with it, and most have one without it.
    """

    def placed(candidate: Tensors) -> float:
        converted = loadstone.apply_transformers_conversions(candidate, model)
        return sum(name in own for name in converted) / max(len(converted), 1)

    if any(name in own for name in tensors):
        return tensors
    paths = (name.split(".")[:-1] for name in tensors)
    levels = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    depths = range(1, len(list(islice(levels, _MAX_OWNERS))) + 1)
    if not depths or placed(tensors):
        return tensors
    tries = [{name.split(".", n)[n]: tensor for name, tensor in tensors.items()} for n in depths]
    share, best = max(((placed(each), each) for each in tries), key=lambda pair: pair[0])
    return best if share > 0.5 else tensors


def _convert(tensors: Tensors, context: StepContext) -> Tensors:
    if context.model is None:
        return tensors
    return loadstone.apply_transformers_conversions(tensors, context.model)
