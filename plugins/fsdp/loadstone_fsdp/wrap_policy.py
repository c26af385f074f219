"""Which modules become FSDP units, each all-gathered as one, and which parameters are unsharded."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from loadstone import OptionError
from loadstone_fsdp.options import FSDP

_WRAP_VARIABLE = "FSDP_TRANSFORMER_CLS_TO_WRAP"


def matches_glob(name: str, glob: str) -> bool:
    """As in Loadstone's other options, a glob matches a dotted name or a run of its parts."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{glob}.*")


def has_params(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def find_transformers_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that are part of a transformers model."""
    models = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    return {module for inner in models for module in inner.modules()}


def find_blocks(module: nn.Module, in_transformers: bool = False) -> Iterator[nn.Module]:
    """The layers that transformers marks as blocks, or else the items of the outermost lists."""
    if isinstance(module, PreTrainedModel):
        marked = [each for each in module.modules() if isinstance(each, GradientCheckpointingLayer)]
        if marked:
            yield from filter(has_params, marked)
            return
        in_transformers = True
    for child in filter(has_params, module.children()):
        is_item = isinstance(module, nn.ModuleList | nn.Sequential) and has_forward(child)
        # transformers often reads the weights of a list of leaf modules without calling them.
        if is_item and not (in_transformers and next(child.children(), None) is None):
            yield child
        else:
            yield from find_blocks(child, in_transformers)


def select_units(model: nn.Module, options: FSDP) -> set[nn.Module]:
    """The modules that the options ask to wrap, apart from the model itself."""
    candidates, wrap = _find_candidates(model), options.wrap
    if isinstance(wrap, tuple):
        units = _select_by_class(candidates, wrap, "wrap=")
    elif callable(wrap):
        units = {module for module, name in candidates.items() if wrap(name, module)}
        if not units:
            raise OptionError("The function given as wrap= accepts no module of the model.")
    elif options.min_params is not None:
        units = set(candidates)
    elif class_names := os.environ.get(_WRAP_VARIABLE, "").replace(",", " ").split():
        units = _select_by_class(candidates, class_names, _WRAP_VARIABLE)
    else:
        units = {block for block in find_blocks(model) if block in candidates}
    if options.min_params is None:
        return units
    return _select_by_size(model, units, options.min_params)


def _find_candidates(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that can be units, with their names. Only a call all-gathers a unit."""
    never_called: set[nn.Module] = {model}
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention) or hasattr(type(module), "get_base_layer"):
            never_called.update(each for each in module.modules() if each is not module)
        if hasattr(type(module), "inject_adapter"):  # peft's tuner calls `forward` directly.
            never_called.update((module, *module.children()))
    return {
        module: name
        for name, module in model.named_modules()
        if module not in never_called and has_forward(module) and has_params(module)
    }


def _has_class(module: Any, cls: str | type) -> bool:
    """Whether a module, or the layer that peft has wrapped in it, has this class or class name."""
    bases = type(module).__mro__
    if hasattr(type(module), "get_base_layer"):
        bases += type(module.get_base_layer()).__mro__
    return any(cls in (base, base.__name__) for base in bases)


def _select_by_class(
    candidates: Collection[nn.Module], classes: Iterable[str | type], option: str
) -> set[nn.Module]:
    selected: set[nn.Module] = set()
    for cls in classes:
        if not (matching := {module for module in candidates if _has_class(module, cls)}):
            known = ", ".join(sorted({type(module).__name__ for module in candidates}))
            raise OptionError(
                f"{option} names {getattr(cls, '__name__', cls)!r}, and the model has no such "
                f"module to wrap. Its classes: {known}."
            )
        selected |= matching
    return selected


def _select_by_size(model: nn.Module, candidates: set[nn.Module], minimum: int) -> set[nn.Module]:
    units = set()

    def count_unwrapped(module: nn.Module) -> int:
        count = sum(param.numel() for param in module.parameters(recurse=False))
        count += sum(map(count_unwrapped, module.children()))
        if count < minimum or module not in candidates:
            return count
        units.add(module)
        return 0

    count_unwrapped(model)
    return units


def select_unsharded(model: nn.Module, options: FSDP) -> set[nn.Parameter]:
    """The parameters that the options, or the model's own modules, ask not to shard."""
    assert isinstance(options.unsharded, tuple)
    selectors = [(model, selector, "unsharded=") for selector in options.unsharded]
    for module in model.modules():
        if hasattr(type(module), "get_non_sharded_modules"):
            option = f"{type(module).__name__}.get_non_sharded_modules()"
            answer = module.get_non_sharded_modules() or ()  # type: ignore[operator]
            answers = [answer] if isinstance(answer, str | nn.Module) else answer
            selectors += [(module, selector, option) for selector in answers]
    unsharded: set[nn.Parameter] = set()
    for scope, selector, option in selectors:
        if isinstance(selector, str):
            named = scope.named_parameters(remove_duplicate=False)
            if not (found := {param for name, param in named if matches_glob(name, selector)}):
                raise OptionError(f"{option} has {selector!r}, which matches no parameter.")
            unsharded |= found
        elif isinstance(selector, type):
            for module in _select_by_class(list(scope.modules()), [selector], option):
                unsharded.update(module.parameters())
        elif any(module is selector for module in model.modules()):
            unsharded.update(selector.parameters())
        else:
            raise OptionError(
                f"{option} has a {type(selector).__name__} that is no part of this model. Give a "
                "glob or a class instead, or build the model yourself and use loadstone.distribute."
            )
    return unsharded
