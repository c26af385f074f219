"""The dtypes of nested models, which must not set the process's default dtype.

transformers builds each one through ``_from_config``, which sets that default if the config names a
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
    """Takes the dtypes out of `config` and the configs within it, until `restore` is called."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype):
        self._config, self._dtype = config, dtype
        for each in (config, *_sub_configs(config)):
            each.dtype = dtype
        self._hidden = {id(each): vars(each).pop("dtype", None) for each in _walk(config)}
        self._dtypes_differ = any(hidden != dtype for hidden in self._hidden.values())
        self._declared = {(id(c), id(sub)) for c in _walk(config) for sub in _sub_configs(c)}
        self._built: set[int] = set()

    def current(self) -> torch.dtype:
        """The dtype that transformers would be building in at this point."""
        dtype, parent = self._dtype, self._config
        if not self._dtypes_differ:
            return dtype
        for config in bridge.configs_being_built():
            if (id(parent), id(config)) not in self._declared:
                dtype = self._hidden.get(id(config)) or dtype
            self._built.add(id(config))
            parent = config
        return dtype

    def restore(self, model: nn.Module) -> None:
        self._restore(self._config, None)
        for module in model.modules():
            config = vars(module).get("config")
            if isinstance(config, PreTrainedConfig) and id(config) not in self._hidden:
                for each in _walk(config):
                    each.dtype = each.dtype or self._dtype

    def _restore(self, config: PreTrainedConfig, inherited: torch.dtype | None) -> None:
        # `_from_config` hands the dtype of its config to those in its `sub_configs`.
        config.dtype = inherited or self._hidden.get(id(config))
        for child in _children(config):
            inherits = id(config) in self._built and (id(config), id(child)) in self._declared
            self._restore(child, config.dtype if inherits else None)


def builds_from_config(cls: type[nn.Module]) -> bool:
    """Whether a constructor may hand its own config on, so that its dtype must be hidden too."""
    constructors = (inspect.unwrap(each.__init__) for each in cls.__mro__)  # type: ignore[misc]
    codes = (each.__code__ for each in constructors if inspect.isfunction(each))
    return any(name.endswith("from_config") for code in codes for name in code.co_names)


def _sub_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    return [sub for key in config.sub_configs if (sub := getattr(config, key, None)) is not None]


def _children(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    return [child for child in vars(config).values() if isinstance(child, PreTrainedConfig)]


def _walk(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for child in _children(config):
        yield from _walk(child)
