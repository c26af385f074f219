"""Which modules are gathered as one unit, and which parameters stay whole."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from loadstone import OptionError
from loadstone_fsdp.options import FSDP

_VARIABLE = "FSDP_TRANSFORMER_CLS_TO_WRAP"


def matches(name: str, pattern: str) -> bool:
    """As Loadstone's other globs: the whole dotted name, or a run of its parts."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def blocks_of(module: nn.Module, in_transformers: bool = False) -> Iterator[nn.Module]:
    """The layers that transformers marks as such, or else the items of the outermost lists."""
    if isinstance(module, PreTrainedModel):
        marked = [each for each in module.modules() if isinstance(each, GradientCheckpointingLayer)]
        if marked:
            yield from filter(_has_parameters, marked)
            return
        in_transformers = True
    for child in filter(_has_parameters, module.children()):
        is_item = isinstance(module, nn.ModuleList | nn.Sequential) and _has_forward(child)
        # In transformers, a list of single layers is often read rather than called.
        if is_item and not (in_transformers and next(child.children(), None) is None):
            yield child
        else:
            yield from blocks_of(child, in_transformers)


def _candidates(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that can be units, with their names. A unit is gathered when it is called."""
    never_called: set[nn.Module] = {model}
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention) or hasattr(type(module), "get_base_layer"):
            never_called.update(each for each in module.modules() if each is not module)
        if hasattr(type(module), "inject_adapter"):  # peft's tuner calls `forward` itself.
            never_called.update((module, *module.children()))
    return {
        module: name
        for name, module in model.named_modules()
        if module not in never_called and _has_forward(module) and _has_parameters(module)
    }


def _is_kind(module: nn.Module, kind: str | type) -> bool:
    layer: Any = module
    both = (module, layer.get_base_layer() if hasattr(type(module), "get_base_layer") else module)
    return any(kind in (base, base.__name__) for each in both for base in type(each).__mro__)


def _of_kinds(
    candidates: Iterable[nn.Module], kinds: Iterable[str | type], origin: str
) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for kind in kinds:
        if not (matching := {module for module in candidates if _is_kind(module, kind)}):
            known = ", ".join(sorted({type(module).__name__ for module in candidates}))
            raise OptionError(
                f"{origin} names {getattr(kind, '__name__', kind)!r}, and the model has no such "
                f"module to wrap. Its classes: {known}."
            )
        found |= matching
    return found


def units_of(model: nn.Module, options: FSDP) -> set[nn.Module]:
    """The modules that the options ask to wrap, apart from the model itself."""
    candidates, wrap = _candidates(model), options.wrap
    if isinstance(wrap, tuple):
        chosen = _of_kinds(candidates, wrap, "wrap=")
    elif callable(wrap):
        chosen = {module for module, name in candidates.items() if wrap(name, module)}
        if not chosen:
            raise OptionError("The function given as wrap= accepts no module of the model.")
    elif options.min_params is not None:
        chosen = set(candidates)
    elif listed := os.environ.get(_VARIABLE, "").replace(",", " ").split():
        chosen = _of_kinds(candidates, listed, _VARIABLE)
    else:
        chosen = {block for block in blocks_of(model) if block in candidates}
    if options.min_params is None:
        return chosen
    return _large(model, chosen.__contains__, options.min_params)


def _large(model: nn.Module, may_be: Callable[[nn.Module], bool], least: int) -> set[nn.Module]:
    units = set()

    def left_in(module: nn.Module) -> int:
        count = sum(parameter.numel() for parameter in module.parameters(recurse=False))
        count += sum(map(left_in, module.children()))
        if count < least or not may_be(module):
            return count
        units.add(module)
        return 0

    left_in(model)
    return units


def unsharded_in(model: nn.Module, options: FSDP) -> set[nn.Parameter]:
    """The parameters that the options, or the model's own modules, ask to leave whole."""
    assert isinstance(options.unsharded, tuple)
    wishes = [(model, each, "unsharded=") for each in options.unsharded]
    for module in model.modules():
        if hasattr(type(module), "get_non_sharded_modules"):
            origin = f"{type(module).__name__}.get_non_sharded_modules()"
            answer = module.get_non_sharded_modules() or ()  # type: ignore[operator]
            several = [answer] if isinstance(answer, str | nn.Module) else answer
            wishes += [(module, each, origin) for each in several]
    whole: set[nn.Parameter] = set()
    for within, wish, origin in wishes:
        if isinstance(wish, str):
            named = within.named_parameters(remove_duplicate=False)
            if not (found := {parameter for name, parameter in named if matches(name, wish)}):
                raise OptionError(f"{origin} has {wish!r}, which matches no parameter.")
            whole |= found
        elif isinstance(wish, type):
            modules = _of_kinds(list(within.modules()), [wish], origin)
            whole.update(parameter for module in modules for parameter in module.parameters())
        elif any(module is wish for module in model.modules()):
            whole.update(wish.parameters())
        else:
            raise OptionError(
                f"{origin} has a {type(wish).__name__} that is no part of this model. Give a glob "
                "or a class instead, or build the model yourself and use loadstone.distribute."
            )
    return whole
