"""An adapter's keys, renamed to the names that the model has today.

The adapter may have been trained under an older transformers, with or without a head, on the text
model inside a multimodal one, or inside wrappers.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import CheckpointError
from loadstone.lora.adapter import Adapter, Tensors
from loadstone.lora.keys import base_name, key_prefix, strip_wrappers
from loadstone.lora.match.config_names import rename_config
from loadstone.model import bridge

_OUTER_WRAPPERS = re.compile(r"(module\.|_\w+_mod(ule)?\.)*")
# In a key, this follows the name of the module that peft has wrapped.
_PEFT_CHILD = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter|lora_\w+)\b")


def rename_adapter(adapter: Adapter, model: nn.Module) -> Adapter:
    if adapter.checkpoint is None:
        return adapter
    prefix = key_prefix(adapter.config)
    paths = {key: _strip_prefix(key, prefix) for key in (*adapter.tensors, *adapter.extra_tensors)}
    parameters = getattr(adapter.config, "target_parameters", None) or ()
    attributes = {"weight", *(name.rpartition(".")[2] for name in parameters)}
    wanted = {name for path in paths.values() for name in _possible_names(path, attributes)}
    model_names = _find_model_names(wanted, model)

    renames: dict[str, str] = {}
    keys = {}
    for key, path in paths.items():
        new = _rename_path(path, attributes, model_names, renames)
        is_outside_model = new is None and prefix not in key  # Such as a prompt's embeddings.
        keys[key] = path if is_outside_model else prefix + (new or strip_wrappers(path))
    tensors = _rekey(adapter.tensors, keys, adapter)
    # The adapter's own file wins over an extra file that has the same tensor.
    own = {base_name(key.removeprefix(prefix)) for key in tensors if ".lora_" not in key}
    extras = {
        key: tensor
        for key, tensor in _rekey(adapter.extra_tensors, keys, adapter).items()
        if base_name(key.removeprefix(prefix)) not in own
    }
    config = rename_config(adapter.config, renames, model)
    return dataclasses.replace(adapter, config=config, tensors=extras | tensors, extra_tensors={})


def _rekey(tensors: Tensors, keys: Mapping[str, str], adapter: Adapter) -> dict[str, torch.Tensor]:
    result = {}
    for key, tensor in tensors.items():
        if keys[key] in result:
            raise CheckpointError(f"{adapter.label} has more than one tensor for {keys[key]}.")
        result[keys[key]] = tensor
    return result


def _strip_prefix(key: str, prefix: str) -> str:
    """A key without peft's prefix, and without the wrappers around the ``PeftModel``."""
    inner = _OUTER_WRAPPERS.sub("", key, count=1)
    return inner.removeprefix(prefix) if inner.startswith(prefix) else key


def _possible_modules(path: str) -> list[str]:
    """The modules that an adapter's tensor may belong to, whatever its method calls it."""
    if part := _PEFT_CHILD.search(path):
        return [path[: part.start()]]
    return [path.rsplit(".", depth)[0] for depth in (1, 2)]


def _possible_names(path: str, attributes: Collection[str]) -> list[str]:
    modules = _possible_modules(path)
    return [base_name(path), *(f"{module}.{each}" for module in modules for each in attributes)]


def _rename_path(
    path: str, attributes: Collection[str], model_names: Mapping[str, str], renames: dict[str, str]
) -> str | None:
    """A path under today's names, or None if the model lacks it. Adds its module to `renames`."""
    tensor_name = base_name(path)
    if (name := model_names.get(tensor_name)) is not None:
        old, new = tensor_name.rpartition(".")[0], name.rpartition(".")[0]
        renames[old] = new
        if path == tensor_name:
            return name
        if path.startswith(f"{old}."):
            return new + path.removeprefix(old)
        return strip_wrappers(path) if strip_wrappers(tensor_name) == name else name
    for module in _possible_modules(path):
        for attribute in attributes:
            if (name := model_names.get(f"{module}.{attribute}")) is not None:
                renames[module] = name.rpartition(".")[0]
                return renames[module] + path.removeprefix(module)
    return None


def _find_model_names(names: Collection[str], model: nn.Module) -> dict[str, str]:
    """The model's own name for each of these tensors that it has."""
    known = set(model.state_dict(keep_vars=True))
    known_as = {_strip_ddp(name): name for name in known}
    current = {n: n if n in known else known_as.get(_strip_ddp(n), _strip_ddp(n)) for n in names}
    found = _convert_names(current, known, model)
    if not isinstance(model, PreTrainedModel) or (text := _find_text_model(model)) is None:
        return found
    # One prefix must fit the whole adapter, since a tower may reuse the text model's names.
    for prefix in (f"{text}.", f"{text}.model."):
        inside = {k: prefix + re.sub(r"^(model|transformer)\.", "", v) for k, v in current.items()}
        as_text = found | _convert_names(inside, known, model)
        if len(as_text) > len(found):
            return as_text
    return found


def _strip_ddp(name: str) -> str:
    """Also strip DDP's ``module``, which a model may have as a real name too."""
    return re.sub(r"(?<![^.])module\.", "", strip_wrappers(name))


def _convert_names(
    names: Mapping[str, str], known: Collection[str], model: nn.Module
) -> dict[str, str]:
    routes = (
        bridge.route_names(set(names.values()), model) if isinstance(model, PreTrainedModel) else {}
    )
    targets = {name: route.target for name, route in routes.items() if not route.converter}
    found = {name: targets.get(current, current) for name, current in names.items()}
    return {name: target for name, target in found.items() if target in known}


def _find_text_model(model: PreTrainedModel) -> str | None:
    """The name of the outermost module that is built from the text part of a composite config."""
    text = model.config.get_text_config()
    parts = (
        name
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and type(module.config) is type(text)
    )
    return None if text is model.config else next(parts, None)
