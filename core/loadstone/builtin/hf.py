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

# torch.compile, FSDP, activation checkpointing and Lightning Fabric add these to names.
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
_MAX_PREFIX_DEPTH = 8


@hookimpl
def adapt_state_dict() -> list[Layout | Step]:
    steps = [Step("match-wrappers", _match_wrappers), Step("transformers", _convert)]
    return [
        Step("strip-wrappers", _strip_wrappers, stage="decode"),
        Layout("hf", detect=lambda tensors: True, steps=steps, then=None, priority=-100),
    ]


def _rename_all(tensors: Tensors, rename: Callable[[str], str]) -> Tensors:
    old_names: dict[str, str] = {}
    for name in tensors:
        new = rename(name)
        if old_names.setdefault(new, name) != name:
            raise CheckpointError(
                f"The checkpoint has both {old_names[new]} and {name}, which are the same tensor "
                "once wrapper names are removed. Keep only one."
            )
    return {new: tensors[name] for new, name in old_names.items()}


def _remove_wrappers(name: str, wrappers: frozenset[str]) -> str:
    *modules, last = name.split(".")
    return ".".join([*(part for part in modules if part not in wrappers), last])


def _strip_wrappers(tensors: Tensors, context: StepContext) -> Tensors:
    tensors = _rename_all(tensors, lambda name: _remove_wrappers(name, _WRAPPERS))
    while tensors and all(name.startswith("module.") for name in tensors):
        tensors = _rename_all(tensors, lambda name: name.removeprefix("module."))
    return tensors


def _match_wrappers(tensors: Tensors, context: StepContext) -> Tensors:
    """``module`` is DDP's wrapper, but also a name that a model may really have."""
    wrappers = _WRAPPERS | {"module"}
    expected = {} if context.model is None else context.model.state_dict(keep_vars=True)
    by_bare_name = {_remove_wrappers(name, wrappers): name for name in expected}

    def rename(name: str) -> str:
        stripped = _remove_wrappers(name, wrappers)
        return name if name in expected else by_bare_name.get(stripped, stripped)

    renamed = _rename_all(tensors, rename)
    return renamed if context.model is None else _strip_prefix(renamed, expected, context.model)


def _strip_prefix(tensors: Tensors, expected: Tensors, model: torch.nn.Module) -> Tensors:
    """A module that holds the model, such as Lightning's, puts its attribute before every name.

    The prefix is removed only if no name matches the model with it, and most match without it.
    """

    def match_rate(candidate: Tensors) -> float:
        converted = loadstone.apply_transformers_conversions(candidate, model)
        return sum(name in expected for name in converted) / max(len(converted), 1)

    if any(name in expected for name in tensors):
        return tensors
    levels = zip(*(name.split(".")[:-1] for name in tensors), strict=False)
    shared = list(takewhile(lambda names: len(set(names)) == 1, islice(levels, _MAX_PREFIX_DEPTH)))
    if not shared or match_rate(tensors):
        return tensors
    candidates = [
        {name.split(".", depth)[depth]: tensor for name, tensor in tensors.items()}
        for depth in range(1, len(shared) + 1)
    ]
    rates = [match_rate(candidate) for candidate in candidates]
    return candidates[rates.index(max(rates))] if max(rates) > 0.5 else tensors


def _convert(tensors: Tensors, context: StepContext) -> Tensors:
    if context.model is None:
        return tensors
    return loadstone.apply_transformers_conversions(tensors, context.model)
