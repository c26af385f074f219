"""Building the class that was asked for, or the one that the config names, or the best fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.base.errors import LoadstoneError, OptionError, warn
from loadstone.base.request import LoadRequest
from loadstone.layouts.converter import ConvertedTensors, LayoutConverter
from loadstone.model import bridge, classes, other_libraries
from loadstone.model.build import BuiltModel, ModelSpec
from loadstone.model.config import config_for_class
from loadstone.model.remote_code import RemoteCode
from loadstone.model.size_limit import OversizedConfig, SizeLimit
from loadstone.model.slots import tied_slots


@dataclass(frozen=True)
class Fitted:
    spec: ModelSpec
    built: BuiltModel
    adapted: ConvertedTensors


def fit_model(
    request: LoadRequest,
    converter: LayoutConverter,
    remote: RemoteCode,
    config: PreTrainedConfig | None,
    asked: type[Any] | None,
    dtype: torch.dtype,
) -> Fitted:
    options = dict(request.model_kwargs or {})
    if request.attn_implementation is not None:
        options["attn_implementation"] = request.attn_implementation
    limit = SizeLimit.of(converter.checkpoint, request)

    def attempt(model_class: type[nn.Module]) -> Fitted:
        own, settings = config, {}
        if config is not None and issubclass(model_class, PreTrainedModel):
            own = config_for_class(config, model_class)
        else:
            # A layout's steps may have made a config, which then took the overrides.
            given = request.config if config is None else None
            overrides = given if isinstance(given, Mapping) else {}
            settings = other_libraries.settings_for(model_class, converter.raw_config, overrides)
        spec = ModelSpec(model_class, own, dtype, options, settings)
        built = spec.build(request.seed, limit=limit)
        return Fitted(spec, built, converter.convert(own, built.model))

    if asked is not None and not bridge.is_auto_class(asked):
        return attempt(asked)
    assert config is not None
    if asked is not None:
        task = asked.__name__
        return attempt(remote.load(task) if task in remote else classes.from_auto(asked, config))
    if tasks := remote.tasks(config.architectures or ()):
        candidates = {task: remote.load(task) for task in tasks}
    elif saved := classes.saved_class(config):
        return attempt(saved)
    else:
        candidates = classes.task_classes(config)
    fitted = _best_fit(candidates, attempt, converter, request.weights)
    built = fitted.spec.model_class.__name__
    if config.architectures and built not in config.architectures:
        shipped = " Its own code needs trust_remote_code=True." * hasattr(config, "auto_map")
        warn(f"transformers has no {config.architectures[0]}, so {built} is built.{shipped}")
    return fitted


def _best_fit(
    candidates: Mapping[str, type[nn.Module]],
    attempt: Callable[[type[nn.Module]], Fitted],
    converter: LayoutConverter,
    weights: bool,
) -> Fitted:
    tried: list[tuple[int, str, Fitted]] = []
    failure: LoadstoneError | None = None
    for task, model_class in candidates.items():
        try:
            fitted = attempt(model_class)
        except OversizedConfig:
            raise
        except LoadstoneError as error:
            failure = failure or error
            continue
        tried.append((_count_mismatches(fitted, converter) if weights else 0, task, fitted))
        if tried[-1][0] == 0 and task in classes.LANGUAGE_TASKS:
            break
    no_class = f"The config of {converter.checkpoint.name} names no class that transformers has"
    if not tried:
        raise failure or OptionError(f"{no_class}. Pass model_class=.")
    best, task, fitted = min(tried, key=lambda each: each[0])
    if failure is not None and weights and best >= len(fitted.adapted.tensors):
        raise failure  # What did build fits nothing, so that error says more.
    tied = sorted({each.spec.model_class.__name__ for count, _, each in tried if count == best})
    if len(tied) > 1 and task not in classes.LANGUAGE_TASKS:
        raise OptionError(f"{no_class}, and {' and '.join(tied)} fit equally. Pass model_class=.")
    return fitted


def _count_mismatches(fitted: Fitted, converter: LayoutConverter) -> int:
    """How many tensors are missing, misshapen or left over."""
    model, tensors = fitted.built.model, fitted.adapted.tensors
    groups = tied_slots(model)
    optional, is_ignored = bridge.optional_in_checkpoints(model), bridge.harmless_if_unused(model)
    names = {slot.name for slots in groups for slot in slots}
    count = sum(name not in names and not is_ignored(name) for name in tensors)
    for slots in groups:
        shapes = [tensors[slot.name].shape for slot in slots if slot.name in tensors]
        count += shapes[0] != slots[0].get().shape if shapes else not optional(slots[0].name)
    # Names under the base-model prefix were saved from a class that has a head.
    if isinstance(model, PreTrainedModel) and model.base_model is model:
        prefix = f"{model.base_model_prefix}."
        count += 2 * any(n.startswith(prefix) and n not in names for n in converter.tensors)
    return count
