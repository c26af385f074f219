"""Giving one model a method of its own, without a cycle that would delay its freeing.

Pickled models name `Method`, which must keep its name and stay in this module.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn


class Method:
    """Like a bound method, but it holds only the model's attributes, and not the model.

    Those hold it in turn, until the model dies. A call can still come after that, as in
    ``load(...).half()``, and it then gets a new model with the same attributes and methods.
    """

    def __init__(self, model: nn.Module, name: str, function: Callable[..., Any]):
        self._attributes = attributes = vars(model)
        self._class, self._name, self._function = type(model), name, function
        own, unbound = id(self), _Unbound(function)

        def let_go(_: object) -> None:  # It may run at exit, when this module's names are gone.
            if id(attributes.get(name)) == own:
                attributes[name] = unbound

        self._model = weakref.ref(model, let_go)

    def _revive(self) -> nn.Module:
        if (model := self._model()) is None:
            model = object.__new__(self._class)
            vars(model).update(self._attributes)
            for name, value in self._attributes.items():
                if isinstance(value, _Unbound):
                    give_method(model, name, value.function)
        return model

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._function(self._revive(), *args, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self._revive(), self._name, self._function)


@dataclass(frozen=True)
class _Unbound:
    function: Callable[..., Any]


def give_method(model: nn.Module, name: str, function: Callable[..., Any]) -> None:
    vars(model)[name] = Method(model, name, function)
