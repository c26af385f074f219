"""Loading the base that an adapter was trained on. What it records is data, and runs nothing."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedModel

from loadstone.base.errors import CheckpointError, OptionError, join_names, warn
from loadstone.base.request import LoadRequest, Lora
from loadstone.lora import samples
from loadstone.lora.adapter import Adapter
from loadstone.lora.beneath import kept_at
from loadstone.lora.record import Base, Merged
from loadstone.lora.resolve import anchored, is_same, open_one
from loadstone.model import bridge
from loadstone.plugins.manager import PluginManager


def request_for_base(
    request: LoadRequest, own: Lora, adapter: Adapter, builds: bool
) -> LoadRequest:
    """For a source that is an adapter: a request for its base, in the precision of training."""
    base = adapter.base
    if base.source is None:
        raise CheckpointError(
            f"{adapter.label.removeprefix('the adapter ')} is an adapter that names no base model. "
            "Give the base as the source, and this as lora=."
        )
    request = dataclasses.replace(
        request.for_source(base.source),
        revision=base.revision,
        subfolder=base.subfolder,
        checkpoint_sharding=request.checkpoint_sharding,
        lora=(own, *request.loras),
    )
    # A merge is made in the original weights, since rounded ones would swallow the delta.
    if request.merge_lora or not builds:
        return request
    if request.dtype == "auto" and base.dtype is not None:
        request = dataclasses.replace(request, dtype=base.dtype)
    if request.quantize is None and base.quantize is not None:
        request = dataclasses.replace(request, quantize=base.quantize, merge_lora=False)
    return request


def restore_training_options(
    request: LoadRequest,
    adapters: Sequence[Adapter],
    plugins: PluginManager,
    from_adapter: bool,
    builds: bool,
) -> tuple[LoadRequest, list[Adapter]]:
    """Where the source is an adapter's own base, give it what it had in training.

    The caller's options come first. `builds` is false if the caller has built the model.
    """
    on_it = [a for a in adapters if a.record and _is_source(a.base, request)]
    on_it = [adapters[0], *on_it] if from_adapter else on_it
    result = list(adapters)
    if on_it:
        request = _with_options(request, on_it[0], builds)
        last = max(on_it, key=lambda adapter: len(adapter.base.merged))
        beneath = _merged_into(last, request, plugins)
        places = [b.place.lora for b in beneath if b.place and not _twin(b, adapters)]
        request = dataclasses.replace(request, lora=(*places, *request.loras))
        stays_attached = request.merge_lora is False or any(a.trainable for a in adapters)
        result = _each_once(beneath, adapters, adapters if stays_attached else [last])
    for adapter in adapters:
        if all(adapter is not first for first in on_it[:1]) and (
            lacks := _lacking(adapter.base, request, result)
        ):
            warn(
                f"T{adapter.label[1:]} was trained on {adapter.base.source} with "
                f"{join_names(lacks)}. Check that the model which it is given has the same."
            )
    for index, adapter in enumerate(result):
        if on_it and adapter is on_it[0]:
            result[index] = dataclasses.replace(adapter, names_base=from_adapter)
    return request, result


def check_base(adapters: Sequence[Adapter], source: Mapping[str, torch.Tensor]) -> list[Adapter]:
    """The adapters to apply, if the source is still the model that they were trained on.

    It may also be that model with the adapters beneath them merged in already.
    """
    for adapter in (each for each in adapters if each.names_base is not None):
        if not (others := samples.differing_tensors(source, adapter.base.samples)):
            continue
        if adapter.base.merged_samples and not samples.differing_tensors(
            source, adapter.base.merged_samples
        ):
            return [each for each in adapters if each.round is None]
        message = (
            f"{adapter.base.source} is not the model that {adapter.label} was trained on: it has "
            f"other values in {join_names(others, 2)}, and may have the adapter merged in already."
        )
        if adapter.names_base:
            raise CheckpointError(
                f"{message} Give the base that you mean as the source, and the adapter as lora=."
            )
        warn(message)
    return list(adapters)


def _twin(adapter: Adapter, others: Sequence[Adapter]) -> Adapter | None:
    return next((each for each in others if is_same(adapter, each)), None)


def _each_once(
    beneath: Sequence[Adapter], adapters: Sequence[Adapter], on_top: Sequence[Adapter]
) -> list[Adapter]:
    """One that is both given and a part of the base is merged in its round, with the caller's
    weight, unless it must stay `on_top`."""
    beneath = [
        dataclasses.replace(each, weight=(_twin(each, adapters) or each).weight)
        for each in beneath
        if not _twin(each, on_top)
    ]
    return [*beneath, *(each for each in adapters if not _twin(each, beneath))]


def _is_source(base: Base, request: LoadRequest) -> bool:
    source, subfolder = anchored(request.source, request.subfolder)
    if base.source is not None and os.path.lexists(source):
        return os.path.realpath(source) == os.path.realpath(base.source)
    return (source, subfolder) == (base.source, base.subfolder)


def _lacking(base: Base, request: LoadRequest, adapters: Sequence[Adapter]) -> list[str]:
    present = {each.place.source for each in adapters if each.place}
    lacks = [
        f"{m.source} merged in" for each in base.merged for m in each if m.source not in present
    ]
    if "config" in base.changed and request.config is None:
        lacks.append("a config of its own" if base.whole_config else f"config={dict(base.config)}")
    return lacks


def _with_options(request: LoadRequest, adapter: Adapter, builds: bool) -> LoadRequest:
    base = adapter.base
    recorded: dict[str, Any] = {
        "revision": base.revision,
        "layout": base.layout,
        "checkpoint_sharding": base.checkpoint_sharding,
    }
    if builds:
        if base.custom_class and request.model_class is None:
            raise OptionError(
                f"T{adapter.label[1:]} was trained on a {base.custom_class}, which is not a class "
                "of transformers. Pass that class as model_class=."
            )
        if absent := sorted(set(base.custom_kwargs) - set(request.model_kwargs or ())):
            raise OptionError(
                f"T{adapter.label[1:]} was trained on a model built with {join_names(absent)}. "
                "Pass that in model_kwargs= again."
            )
        recorded["model_class"] = base.model_class if is_stock(base.model_class) else None
    options = {key: value for key, value in recorded.items() if getattr(request, key) is None}
    if builds and base.model_kwargs and (request.model_class is None or base.custom_class):
        options["model_kwargs"] = {**base.model_kwargs, **(request.model_kwargs or {})}
    if builds and base.config and isinstance(request.config, Mapping | None):
        options["config"] = _config(adapter, request.config or {})
    weights = request.weights and (base.weights or not builds)
    return dataclasses.replace(request, weights=weights, **options)


def is_stock(name: str | None) -> bool:
    """Whether transformers has a model class, or an Auto class, of this name."""
    kind = getattr(transformers, name, None) if name and name[0].isupper() else None
    return isinstance(kind, type) and (
        issubclass(kind, PreTrainedModel) or bridge.is_auto_class(kind)
    )


def _config(adapter: Adapter, overrides: Mapping[str, Any]) -> Any:
    fields = dict(adapter.base.config)
    if "num_labels" in overrides or "id2label" in overrides:
        fields = {
            k: v for k, v in fields.items() if k not in ("num_labels", "id2label", "label2id")
        }
    kind = str(fields.get("model_type"))
    try:
        if isinstance(labels := fields.get("id2label"), Mapping):
            fields["id2label"] = {int(index): label for index, label in labels.items()}
        if adapter.base.whole_config and kind in CONFIG_MAPPING and not overrides:
            return CONFIG_MAPPING[kind].from_dict(fields)
    except Exception as error:
        raise CheckpointError(
            f"The config that {adapter.label} records is not valid: {error}. Pass config=."
        ) from error
    return _overridden(fields, overrides)


def _overridden(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override within a sub-config leaves the other fields of that."""
    return dict(fields) | {
        key: _overridden(fields[key], value)
        if "config" in key and isinstance(value, Mapping) and isinstance(fields.get(key), Mapping)
        else value
        for key, value in overrides.items()
    }


def _merged_into(adapter: Adapter, request: LoadRequest, plugins: PluginManager) -> list[Adapter]:
    """The list is complete, so their own records are not followed, and no chain can be endless."""

    def opened(merged: Merged) -> Adapter:
        if merged.digest and os.path.lexists(kept_at(merged)):
            merged = dataclasses.replace(merged, source=str(kept_at(merged)))
        try:
            found = open_one(merged.lora, request, plugins)
            if merged.digest and not request.headers_only and found.digest() != merged.digest:
                raise CheckpointError("Another adapter has been saved there since.")
        except CheckpointError as error:
            raise CheckpointError(
                f"T{adapter.label[1:]} was trained with {merged.source} merged into its base. "
                f"{error} If it has moved, correct its source in the adapter's config."
            ) from error
        return found

    return [
        dataclasses.replace(opened(merged), name="default", round=index)
        for index, each in enumerate(adapter.base.merged)
        for merged in each
    ]
