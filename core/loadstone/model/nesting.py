"""Keeping the models within a model from setting the process's default dtype.

transformers builds each through ``_from_config``, which sets that default if the config names a
dtype. So the configs name none while the model is built, and get theirs back afterwards.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator

import torch
from torch import nn
from transformers import PreTrainedConfig

from loadstone.model import bridge


class NestedDtypes:
    """The dtype of each config within `config`, which is changed to hide them."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype):
        self._config, self._dtype = config, dtype
        for part in (config, *_declared(config)):
            part.dtype = dtype
        self._own = {id(part): vars(part).pop("dtype", None) for part in _within(config)}
        self._differ = any(own != dtype for own in self._own.values())
        self._declared = {(id(c), id(part)) for c in _within(config) for part in _declared(c)}
        self._built: set[int] = set()

    def current(self) -> torch.dtype:
        """The dtype that transformers would be building in at this point."""
        dtype, parent = self._dtype, self._config
        for config in bridge.configs_being_built() if self._differ else ():
            if (id(parent), id(config)) not in self._declared:
                dtype = self._own.get(id(config)) or dtype
            self._built.add(id(config))
            parent = config
        return dtype

    def restore(self, model: nn.Module) -> None:
        self._restore(self._config, None)
        for module in model.modules():
            copy = vars(module).get("config")
            if isinstance(copy, PreTrainedConfig) and id(copy) not in self._own:
                for part in _within(copy):
                    part.dtype = part.dtype or self._dtype

    def _restore(self, config: PreTrainedConfig, inherited: torch.dtype | None) -> None:
        # `_from_config` hands the dtype of its config to the declared parts.
        config.dtype = inherited or self._own.get(id(config))
        for part in _parts(config):
            inherits = id(config) in self._built and (id(config), id(part)) in self._declared
            self._restore(part, config.dtype if inherits else None)


def builds_from_config(kind: type[nn.Module]) -> bool:
    """Whether a constructor may hand its own config on, so that its dtype must be hidden too."""
    constructors = (inspect.unwrap(each.__init__) for each in kind.__mro__)  # type: ignore[misc]
    names = (
        name for each in constructors if inspect.isfunction(each) for name in each.__code__.co_names
    )
    return any(name.endswith("from_config") for name in names)


def _declared(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    return [part for key in config.sub_configs if (part := getattr(config, key, None)) is not None]


def _parts(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    return [part for part in vars(config).values() if isinstance(part, PreTrainedConfig)]


def _within(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for part in _parts(config):
        yield from _within(part)
