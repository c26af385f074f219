"""Giving an adapter the names that a model has today.

It may have been trained under an older transformers, with or without a head, on the text model
inside a multimodal one, or inside wrappers.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import CheckpointError
from loadstone.lora.adapter import Adapter
from loadstone.lora.fields import Renames, with_names
from loadstone.lora.tensors import plain_name, prefix_of
from loadstone.lora.wrappers import without_wrappers
from loadstone.model import bridge

_OUTER = re.compile(r"(module\.|_\w+_mod(ule)?\.)*")
# Where a module's name ends in a key, and what peft has put in that module begins.
_PEFT_PART = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter|lora_\w+)\b")


def renamed(adapter: Adapter, model: nn.Module) -> Adapter:
    if adapter.checkpoint is None:
        return adapter
    prefix = prefix_of(adapter)
    paths = {key: _path(key, prefix) for key in (*adapter.tensors, *adapter.extras)}
    probes = {"weight", *(p.rpartition(".")[2] for p in _parameters(adapter))}
    wanted = {name for path in paths.values() for name in _readings(path, probes)}
    places = _places(wanted, model)

    renames = Renames()
    keys = {}
    for key, path in paths.items():
        new = _moved(path, probes, places, renames)
        is_foreign = new is None and prefix not in key  # Such as a prompt's embeddings.
        keys[key] = path if is_foreign else prefix + (new or without_wrappers(path))
    tensors = _keyed(adapter.tensors, keys, adapter)
    # The adapter's own file is the later word on a tensor that both have.
    own = {plain_name(key.removeprefix(prefix)) for key in tensors if ".lora_" not in key}
    extras = {
        key: tensor
        for key, tensor in _keyed(adapter.extras, keys, adapter).items()
        if plain_name(key.removeprefix(prefix)) not in own
    }
    config = with_names(adapter.config, renames, model)
    return dataclasses.replace(adapter, config=config, tensors=extras | tensors, extras={})


def _parameters(adapter: Adapter) -> Iterable[str]:
    return getattr(adapter.config, "target_parameters", None) or ()


def _keyed(
    tensors: Mapping[str, torch.Tensor], keys: Mapping[str, str], adapter: Adapter
) -> dict[str, torch.Tensor]:
    result = {}
    for key, tensor in tensors.items():
        if keys[key] in result:
            raise CheckpointError(f"{adapter.label} has more than one tensor for {keys[key]}.")
        result[keys[key]] = tensor
    return result


def _path(key: str, prefix: str) -> str:
    """A key without what lies around the model that the adapter was trained on."""
    inner = _OUTER.sub("", key, count=1)
    return inner.removeprefix(prefix) if inner.startswith(prefix) else key


def _owners(path: str) -> list[str]:
    """The modules that an adapter's own tensor may belong to, whatever its method calls it."""
    if part := _PEFT_PART.search(path):
        return [path[: part.start()]]
    return [path.rsplit(".", depth)[0] for depth in (1, 2)]


def _readings(path: str, probes: Collection[str]) -> list[str]:
    return [plain_name(path), *(f"{owner}.{probe}" for owner in _owners(path) for probe in probes)]


def _moved(
    path: str, probes: Collection[str], places: Mapping[str, str], renames: Renames
) -> str | None:
    plain = plain_name(path)
    if (name := places.get(plain)) is not None:
        old, new = plain.rpartition(".")[0], name.rpartition(".")[0]
        renames.modules[old] = new
        if path == plain:
            return name
        if path.startswith(f"{old}."):
            return new + path.removeprefix(old)
        return without_wrappers(path) if without_wrappers(plain) == name else name
    for owner in _owners(path):
        for probe in probes:
            if (name := places.get(f"{owner}.{probe}")) is not None:
                renames.modules[owner] = name.rpartition(".")[0]
                return renames.modules[owner] + path.removeprefix(owner)
    renames.unplaced.add(_owners(path)[0])
    return None


def _places(names: Collection[str], model: nn.Module) -> dict[str, str]:
    """The model's own name for each of these that it has a tensor for."""
    known = set(model.state_dict(keep_vars=True))
    bare = {_bare(name): name for name in known}
    spelt = {name: name if name in known else bare.get(_bare(name), _bare(name)) for name in names}
    found = _routed(spelt, known, model)
    if not isinstance(model, PreTrainedModel) or (text := _text_model(model)) is None:
        return found
    # One reading holds for the whole adapter: a tower may have modules of the text model's names.
    for own in (f"{text}.", f"{text}.model."):
        inside = {name: own + re.sub(r"^(model|transformer)\.", "", n) for name, n in spelt.items()}
        as_text = found | _routed(inside, known, model)
        if len(as_text) > len(found):
            return as_text
    return found


def _bare(name: str) -> str:
    """``module`` is DDP's wrapper, but also a name that a model may really have."""
    return re.sub(r"(?<![^.])module\.", "", without_wrappers(name))


def _routed(names: Mapping[str, str], known: Collection[str], model: nn.Module) -> dict[str, str]:
    routes = bridge.route(set(names.values()), model) if isinstance(model, PreTrainedModel) else {}
    targets = {name: route.target for name, route in routes.items() if not route.converter}
    found = {name: targets.get(spelt, spelt) for name, spelt in names.items()}
    return {name: target for name, target in found.items() if target in known}


def _text_model(model: PreTrainedModel) -> str | None:
    """The name of the outermost module that is built from the text part of a composite config."""
    text = model.config.get_text_config()
    parts = (
        name
        for name, module in model.named_modules()
        if isinstance(module, PreTrainedModel) and type(module.config) is type(text)
    )
    return None if text is model.config else next(parts, None)
