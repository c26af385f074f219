"""Classes of other libraries, whose constructors take the fields of a ``config.json``."""

from __future__ import annotations

import copy
import inspect
import json
from collections.abc import Mapping
from typing import Any, cast

import torch
from huggingface_hub import ModelHubMixin
from torch import nn

from loadstone.base.errors import OptionError, did_you_mean

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def settings_for(
    cls: type[nn.Module], saved: Mapping[str, Any] | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The saved config with the caller's overrides, each of which must name a known field."""
    known = {*(saved or ()), *_init_parameters(cls)}
    for key in overrides.keys() - known:
        raise OptionError(
            f"config overrides {key!r}, which {cls.__name__} does not have."
            + did_you_mean(key, known)
        )
    fields = {**(saved or {}), **overrides}
    fields.pop("quantization_config", None)  # The weights have been decoded.
    # diffusers would drop an override of a field that it lists as a default.
    if defaults := fields.get("_use_default_values"):
        fields["_use_default_values"] = [key for key in defaults if key not in overrides]
    return fields


def construct(cls: Any, settings: Mapping[str, Any], options: Mapping[str, Any]) -> nn.Module:
    """Build as the class's own ``from_pretrained`` would. `options` win over `settings`."""
    fields = copy.deepcopy(dict(settings))
    if fields and _is_diffusers_class(cls):
        model, unused = cls.from_config(fields, return_unused_kwargs=True, **options)
        if unknown := sorted(options.keys() & unused.keys()):
            raise TypeError(f"it takes no argument {unknown[0]!r}")
        return cast(nn.Module, model)
    return cast(nn.Module, cls(**{**_init_arguments(cls, fields), **options}))


def rename_legacy_keys(model: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """diffusers renames the attention weights of its older checkpoints."""
    renamed = dict(tensors)
    if hasattr(type(model), "_fix_state_dict_keys_on_load"):
        model._fix_state_dict_keys_on_load(renamed)
    return renamed


def saved_settings(model: Any) -> dict[str, Any]:
    """The ``config.json`` that the model's own library would write for it, if it has one."""
    if _is_diffusers_class(type(model)):
        return dict(json.loads(model.to_json_string()))
    config = model._hub_mixin_config if isinstance(model, ModelHubMixin) else None
    return config if isinstance(config, dict) else {}


def weights_stem(model: nn.Module) -> str:
    """The stem of the weight files that the model's own library looks for."""
    return "diffusion_pytorch_model" if _is_diffusers_class(type(model)) else "model"


def _is_diffusers_class(cls: type) -> bool:
    return any(each.__module__ == "diffusers.configuration_utils" for each in cls.__mro__)


def _init_parameters(cls: type) -> dict[str, inspect.Parameter]:
    _, *parameters = inspect.signature(cls.__init__).parameters.values()  # type: ignore[misc]
    return {each.name: each for each in parameters}


def _init_arguments(cls: type, fields: dict[str, Any]) -> dict[str, Any]:
    parameters = _init_parameters(cls)
    named = {name for name, each in parameters.items() if each.kind not in _VARIADIC}
    arguments = {key: value for key, value in fields.items() if key in named}
    config_arg = parameters.get("config") if fields and "config" not in fields else None
    if not issubclass(cls, ModelHubMixin):
        needed = config_arg is not None and config_arg.default is config_arg.empty
        return {**arguments, "config": fields} if needed else arguments
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        arguments = dict(fields)
    if config_arg is not None:
        arguments["config"] = fields
    return {
        key: cls._decode_arg(parameters[key].annotation, value)
        if key in named and parameters[key].annotation is not inspect.Parameter.empty
        else value
        for key, value in arguments.items()
    }
