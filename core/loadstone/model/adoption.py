"""Parameters that are added after a strategy, such as a late adapter's, and who takes them over."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import nn

from loadstone.model import bridge
from loadstone.model.holding import is_dtensor, is_sharded

_Stage = Literal["tensor_parallel", "fsdp", "loaded"]
_ADOPTERS, _WATCHED = "_loadstone_adopters", "_loadstone_watched"


@dataclass
class _Adopters:
    functions: list[tuple[_Stage, Callable[[bool], None]]] = field(default_factory=list)
    #: Whether peft is still building or filling an adapter.
    paused: bool = False


def register_adopter(model: nn.Module, adopt: Callable[[bool], None], stage: _Stage) -> None:
    """Have `adopt_parameters` call `adopt`, in the order of the stages. For strategies.

    `adopt` finds the model's new parameters and takes them over, or raises. Its argument is
    `may_replace`.
    """
    adopters = vars(model).setdefault(_ADOPTERS, _Adopters())
    adopters.functions.append((stage, adopt))
    _watch_peft_models(model, adopters)


def adopt_parameters(model: nn.Module, *, may_replace: bool = True) -> None:
    """Bring parameters that were added after the strategy under it, as after ``get_peft_model``.

    Call it on every rank. The parameters take the first rank's values. One that must become a
    ``DTensor`` is replaced, so make the optimizer afterwards. With ``may_replace=False``, as the
    first forward pass calls it, that is an error instead. A model with no strategy stays as it is.
    """
    found = [vars(module)[_ADOPTERS] for module in model.modules() if _ADOPTERS in vars(module)]
    functions = [each for adopters in found for each in adopters.functions]
    with torch.inference_mode(False), torch.no_grad():
        for _, adopt in sorted(functions, key=lambda each: get_args(_Stage).index(each[0])):
            adopt(may_replace)
    trainable = (param for param in model.parameters() if param.requires_grad)
    if found and (any(map(is_sharded, model.modules())) or any(map(is_dtensor, trainable))):
        bridge.mark_sharded(model)  # A new wrapper would otherwise save this rank's shards.
    for adopters in found:
        _watch_peft_models(model, adopters)


def _watch_peft_models(model: nn.Module, adopters: _Adopters) -> None:
    """Adopt a further adapter at once, because TRL copies the first one's shards into it."""
    for module in model.modules():
        if hasattr(type(module), "get_base_model") and _WATCHED not in vars(module):
            vars(module)[_WATCHED] = True
            for name in ("add_adapter", "load_adapter"):
                vars(module)[name] = _then_adopt(module, getattr(module, name), adopters)


def _then_adopt(model: nn.Module, method: Callable[..., Any], adopters: _Adopters) -> Any:
    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        # `load_adapter` calls `add_adapter`, and then fills whole tensors.
        was_paused, adopters.paused = adopters.paused, True
        try:
            result = method(*args, **kwargs)
        finally:
            adopters.paused = was_paused
        if not was_paused:
            adopt_parameters(model)
        return result

    return wrapped
