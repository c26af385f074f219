"""A module's arguments by name, whether they are passed by position or by keyword."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

_MAX_POSITIONAL = 32


def argument_names(module: nn.Module) -> tuple[str, ...]:
    """The name of each positional argument. One that ``*args`` takes is named by its position."""
    return _positional_names(type(module).forward)


@functools.cache
def _positional_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    named = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return *named, *map(str, range(len(named), _MAX_POSITIONAL))


def map_arguments(
    module: nn.Module, functions: Mapping[str, Callable[[torch.Tensor], torch.Tensor]]
) -> None:
    """Add a hook that passes each of the named tensor arguments through its function."""
    names = argument_names(module)

    def mapped(name: str, value: Any) -> Any:
        return functions[name](value) if name in functions and torch.is_tensor(value) else value

    def hook(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        args = tuple(mapped(names[index], value) for index, value in enumerate(args))
        return args, {name: mapped(name, value) for name, value in kwargs.items()}

    module.register_forward_pre_hook(hook, with_kwargs=True)
