"""The first half of the pipeline: a device, a checkpoint, an empty model, and its tensors."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.backend import Backend
from loadstone.checkpoint import Checkpoint
from loadstone.errors import CheckpointError, LoadstoneError, OptionError, warn
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import read_json
from loadstone.files.opening import locate, open_source
from loadstone.model import bridge, classes
from loadstone.model.build import Blueprint, Built
from loadstone.model.config import choose_dtype, config_class, config_for_class, parse_config
from loadstone.model.slots import slot_groups
from loadstone.planning.reading import Adapted, Reading
from loadstone.plugins.claims import Claim
from loadstone.plugins.manager import PluginManager, manager_for
from loadstone.quantizer import Quantizer
from loadstone.request import LoadRequest
from loadstone.units import dtype_name


@dataclass(frozen=True)
class Draft:
    """A model on the meta device, and the checkpoint's tensors under that model's names."""

    request: LoadRequest
    plugins: PluginManager
    backend: Backend
    quantizer: Claim[Quantizer] | None
    reading: Reading
    blueprint: Blueprint
    built: Built
    adapted: Adapted

    @property
    def model(self) -> nn.Module:
        return self.built.model

    @property
    def checkpoint(self) -> Checkpoint:
        return self.reading.checkpoint


def draft(request: LoadRequest) -> Draft:
    plugins = manager_for(request.plugins)
    backend = plugins.select_device(request)
    quantizer = plugins.quantize(request)
    asked = classes.named_class(request.model_class)
    checkpoint = open_source(request, plugins)
    given = given_config(request, plugins)
    reading = Reading(checkpoint, request, plugins, given)
    config = make_config(request, reading, given, asked)
    dtype = choose_dtype(request.dtype, config, reading.tensors)
    if backend.dtypes is not None and dtype not in backend.dtypes:
        offered = ", ".join(map(dtype_name, backend.dtypes))
        raise OptionError(f"{backend.name} has no {dtype_name(dtype)}. Pass dtype= as {offered}.")
    blueprint, built, adapted = build_model(request, reading, config, asked, dtype)
    if isinstance(built.model, PreTrainedModel) and built.model.can_generate():
        _set_generation_config(built.model, reading, request)
    return Draft(request, plugins, backend, quantizer, reading, blueprint, built, adapted)


def given_config(request: LoadRequest, plugins: PluginManager) -> Mapping[str, Any] | None:
    """The contents of the ``config.json`` that ``config=`` stands for, if it is a whole config."""
    option = request.config
    if option is None or isinstance(option, Mapping):
        return None
    if isinstance(option, PreTrainedConfig):
        return option.to_dict()
    if not isinstance(option, str | os.PathLike):
        raise OptionError(f"config must be a config, its id or path, or a dict, not {option!r}.")
    place = locate(request.for_source(option), plugins)[0].answer
    if not isinstance(place, Folder):
        raw = place.config
    elif place.selected and place.selected[0].endswith(".json"):
        raw = read_json(place.file(place.selected[0]))
    else:
        raw = place.json("config.json")
    if raw is None:
        raise CheckpointError(f"config={os.fspath(option)!r} has no config.json.")
    return raw


def make_config(
    request: LoadRequest, reading: Reading, given: Mapping[str, Any] | None, asked: type[Any] | None
) -> PreTrainedConfig | None:
    if (
        asked is not None
        and issubclass(asked, nn.Module)
        and not issubclass(asked, PreTrainedModel)
    ):
        return None
    where = reading.checkpoint.name
    if isinstance(request.config, PreTrainedConfig):
        config = copy.deepcopy(request.config)
        config.name_or_path = where
    else:
        overrides = dict(request.config) if isinstance(request.config, Mapping) else {}
        raw = reading.raw_config
        if "model_type" in overrides:
            raw, overrides = {**(raw or {}), **overrides}, {}
        raw = raw if raw is not None else reading.derive_config(overrides)
        own = getattr(asked, "config_class", None)
        if own is not None and raw.get("model_type") in (None, own.model_type):
            kind = own
        else:
            kind = config_class(raw, where)
        config = parse_config(kind, raw, overrides, where)
    # The weights have been decoded, and another file's name would mislead a later save.
    for stale in ("quantization_config", "transformers_weights"):
        vars(config).pop(stale, None)
    return config


def build_model(
    request: LoadRequest,
    reading: Reading,
    config: PreTrainedConfig | None,
    asked: type[Any] | None,
    dtype: torch.dtype,
) -> tuple[Blueprint, Built, Adapted]:
    options = dict(request.model_kwargs or {})
    if request.attn_implementation is not None:
        options["attn_implementation"] = request.attn_implementation

    def attempt(kind: type[nn.Module]) -> tuple[Blueprint, Built, Adapted]:
        own = None if config is None else config_for_class(config, kind)
        blueprint = Blueprint(kind, own, dtype, options)
        built = blueprint.build(request.seed)
        return blueprint, built, reading.adapt(own, built.model)

    if asked is not None and not bridge.is_auto_class(asked):
        return attempt(asked)
    assert config is not None
    if kind := classes.from_auto(asked, config) if asked else classes.saved_class(config):
        return attempt(kind)

    # The config names no class, so take the one that the tensors fit best.
    tried, failure = [], None
    for task, kind in classes.task_classes(config).items():
        try:
            result = attempt(kind)
        except LoadstoneError as error:
            failure = failure or error
            continue
        misfit = _misfit(result[1].model, result[2], reading) if request.weights else 0
        tried.append((misfit, task, result))
        if misfit == 0 and task in classes.LANGUAGE_TASKS:
            break
    if not tried:
        raise failure or OptionError(
            f"No class is known for {config.model_type!r}: pass model_class=."
        )
    best, task, result = min(tried, key=lambda each: each[0])
    equals = list(dict.fromkeys(each[2][0].kind.__name__ for each in tried if each[0] == best))
    if len(equals) > 1 and task not in classes.LANGUAGE_TASKS:
        raise OptionError(
            f"The config of {reading.checkpoint.name} names no class, and its tensors fit "
            f"{' and '.join(equals)} equally. Pass model_class=."
        )
    if config.architectures:
        warn(
            f"transformers has no {config.architectures[0]}; building {equals[0]}, which fits best."
        )
    return result


def _misfit(model: nn.Module, adapted: Adapted, reading: Reading) -> int:
    """How many tensors are missing, misshapen or left over."""
    tensors, groups = adapted.tensors, slot_groups(model)
    optional, harmless = bridge.optional_in_checkpoints(model), bridge.harmless_if_unused(model)
    names = {slot.name for slots in groups for slot in slots}
    count = sum(name not in names and not harmless(name) for name in tensors)
    for slots in groups:
        shapes = [tensors[slot.name].shape for slot in slots if slot.name in tensors]
        count += shapes[0] != slots[0].get().shape if shapes else not optional(slots[0].name)
    # Names under the base-model prefix were saved from a class that has a head.
    if isinstance(model, PreTrainedModel) and model.base_model is model:
        prefix = f"{model.base_model_prefix}."
        count += 2 * any(n.startswith(prefix) and n not in names for n in reading.tensors)
    return count


def _set_generation_config(model: PreTrainedModel, reading: Reading, request: LoadRequest) -> None:
    saved = reading.checkpoint.json("generation_config.json")
    overrides = request.config if isinstance(request.config, Mapping) else {}
    own = reading.raw_config is not None and not isinstance(request.config, PreTrainedConfig)
    raw = {**(reading.raw_config or {}), **overrides} if own else None
    try:
        bridge.set_generation_config(model, saved, raw)
    except (TypeError, ValueError, AttributeError) as error:
        file = "config.json" if saved is None else "generation_config.json"
        raise CheckpointError(
            f"The generation settings in {file} of {reading.checkpoint.name} are not valid: {error}"
        ) from error
