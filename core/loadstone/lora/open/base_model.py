"""The base model that an adapter was trained on. Its record is data, and can run no code."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import transformers
from transformers import CONFIG_MAPPING, PreTrainedModel

from loadstone.base.errors import CheckpointError, OptionError, join_names, warn
from loadstone.base.request import LoadRequest, Lora
from loadstone.lora.adapter import Adapter, Tensors
from loadstone.lora.initialisers import needs_dense_base
from loadstone.lora.open.adapters import find_same
from loadstone.lora.open.files import absolute_source, open_adapter
from loadstone.lora.record import OWN_DATA, AdapterRef, BaseRecord
from loadstone.lora.tensor_samples import find_differing
from loadstone.model import bridge
from loadstone.plugins.manager import PluginManager


def choose_rounded_base(
    request: LoadRequest, adapters: Sequence[Adapter], from_adapter: bool, builds_model: bool
) -> tuple[LoadRequest, list[Adapter]]:
    """``dequantize=True`` merges an adapter into the rounded weights that it was trained on.

    A quantized checkpoint holds those. If they were rounded at load, they are rounded again.
    """
    own = adapters[:1] if from_adapter else [a for a in adapters if _is_source(a.base, request)]
    first = next((each for each in own if each.base.quantize is not None), None)
    merges = request.merge_lora is not False and not any(each.trainable for each in adapters)
    if first is None or request.dequantize is not True or not merges:
        return request, list(adapters)
    dtype = first.base.dtype if builds_model and request.dtype == "auto" else None
    request = dataclasses.replace(request, merge_lora=True, dtype=dtype or request.dtype)
    return request, [_on_rounded_base(each) if each is first else each for each in adapters]


def _on_rounded_base(adapter: Adapter) -> Adapter:
    assert adapter.ref is not None
    return dataclasses.replace(adapter, ref=dataclasses.replace(adapter.ref, dequantized=True))


def request_for_base(
    request: LoadRequest, lora: Lora, adapter: Adapter, builds_model: bool
) -> LoadRequest:
    """Turn a request for an adapter into one for its base, in the precision of training."""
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
        lora=(lora, *request.loras),
    )
    # An initialiser that rewrites the base can only have been run on a dense one.
    if not request.dequantize:
        dense = needs_dense_base(adapter.config) or base.dequantize
        request = dataclasses.replace(request, dequantize=dense)
    # A merged model is not quantized as its base was, since rounding would swallow the delta.
    if request.merge_lora or not builds_model:
        return request
    if request.dtype == "auto" and base.dtype is not None:
        request = dataclasses.replace(request, dtype=base.dtype)
    if request.quantize is None and base.quantize is not None:
        if base.quantize.calibration == OWN_DATA:
            raise OptionError(
                f"{adapter.title} was trained on a base that was calibrated on data that it does "
                "not carry. Pass the same quantize= again, or merge_lora=True for the dense merge."
            )
        request = dataclasses.replace(request, quantize=base.quantize, merge_lora=False)
    elif base.quantize is not None and base.quantize.calibration == OWN_DATA:
        request = dataclasses.replace(request, merge_lora=False)
    return request


def restore_training_options(
    request: LoadRequest,
    adapters: Sequence[Adapter],
    plugins: PluginManager,
    from_adapter: bool,
    builds_model: bool,
) -> tuple[LoadRequest, list[Adapter]]:
    """If the source is an adapter's own base, load it with the options that it had in training.

    The caller's options win. `from_adapter` tells that the caller gave the adapter as the source.
    """
    on_source = [each for each in adapters if each.record and _is_source(each.base, request)]
    if from_adapter:
        on_source.insert(0, adapters[0])
    first, result = on_source[0] if on_source else None, list(adapters)
    if first is not None:
        request = _restore_options(request, first, builds_model)
        latest = max(on_source, key=lambda adapter: len(adapter.base.merged))
        merged = _open_merged_adapters(latest, request, plugins)
        if merged and not request.dequantize:  # They could be merged only into dense weights.
            request = dataclasses.replace(request, dequantize=latest.base.dequantize)
        added = [each.ref.lora for each in merged if each.ref and not find_same(each, adapters)]
        request = dataclasses.replace(request, lora=(*added, *request.loras))
        stays_attached = request.merge_lora is False or any(each.trainable for each in adapters)
        result = _deduplicate(merged, adapters, adapters if stays_attached else [latest])
    for adapter in adapters:
        if adapter is not first and (lacks := _find_lacking(adapter.base, request, result)):
            warn(
                f"{adapter.title} was trained on {adapter.base.source} with "
                f"{join_names(lacks)}. Check that the model which it is given has the same."
            )
    by: Literal["adapter", "caller"] = "adapter" if from_adapter else "caller"
    return request, [dataclasses.replace(a, base_chosen_by=by) if a is first else a for a in result]


def check_base(adapters: Sequence[Adapter], source: Tensors) -> list[Adapter]:
    """Check that the source is still the model that was trained on. Returns the adapters to apply.

    Those that are a part of the base are left out if the source has them merged in already.
    """
    for adapter in (each for each in adapters if each.base_chosen_by):
        if not (changed := find_differing(source, adapter.base.samples)):
            continue
        if adapter.base.merged_samples and not find_differing(source, adapter.base.merged_samples):
            return [each for each in adapters if each.merge_round is None]
        message = (
            f"{adapter.base.source} is not the model that {adapter.label} was trained on: it has "
            f"other values in {join_names(changed, 2)}, and may have the adapter merged in already."
        )
        if adapter.base_chosen_by == "adapter":
            raise CheckpointError(
                f"{message} Give the base that you mean as the source, and the adapter as lora=."
            )
        warn(message)
    return list(adapters)


def _deduplicate(
    merged: Sequence[Adapter], adapters: Sequence[Adapter], on_top: Sequence[Adapter]
) -> list[Adapter]:
    """An adapter that is both given and a part of the base is merged in its round, with the
    caller's weight, unless it must stay `on_top`."""
    merged = [
        dataclasses.replace(each, weight=(find_same(each, adapters) or each).weight)
        for each in merged
        if not find_same(each, on_top)
    ]
    return [*merged, *(each for each in adapters if not find_same(each, merged))]


def _is_source(base: BaseRecord, request: LoadRequest) -> bool:
    source, subfolder = absolute_source(request.source, request.subfolder)
    if base.source is not None and os.path.lexists(source):
        return os.path.realpath(source) == os.path.realpath(base.source)
    return (source, subfolder) == (base.source, base.subfolder)


def _find_lacking(base: BaseRecord, request: LoadRequest, adapters: Sequence[Adapter]) -> list[str]:
    present = {each.ref.source for each in adapters if each.ref}
    lacks = [
        f"{m.source} merged in" for each in base.merged for m in each if m.source not in present
    ]
    if "config" in base.changed and request.config is None:
        lacks.append("a config of its own" if base.whole_config else f"config={dict(base.config)}")
    return lacks


def _restore_options(request: LoadRequest, adapter: Adapter, builds_model: bool) -> LoadRequest:
    base = adapter.base
    recorded: dict[str, Any] = {
        "revision": base.revision,
        "variant": base.variant,
        "layout": base.layout,
        "key_mapping": base.key_mapping,
        "checkpoint_sharding": base.checkpoint_sharding,
    }
    if builds_model:
        if base.custom_class and request.model_class is None:
            raise OptionError(
                f"{adapter.title} was trained on a {base.custom_class}, which is not a class "
                "of transformers. Pass that class as model_class=."
            )
        if absent := sorted(set(base.custom_kwargs) - set(request.model_kwargs or ())):
            raise OptionError(
                f"{adapter.title} was trained on a model built with {join_names(absent)}. "
                "Pass that in model_kwargs= again."
            )
        recorded["model_class"] = base.model_class if _is_stock_class(base.model_class) else None
    options = {key: value for key, value in recorded.items() if getattr(request, key) is None}
    if builds_model and base.model_kwargs and (request.model_class is None or base.custom_class):
        options["model_kwargs"] = {**base.model_kwargs, **(request.model_kwargs or {})}
    if builds_model and base.config and isinstance(request.config, Mapping | None):
        options["config"] = _recorded_config(adapter, request.config or {})
    weights = request.weights and (base.weights or not builds_model)
    return dataclasses.replace(request, weights=weights, **options)


def _is_stock_class(name: str | None) -> bool:
    """Whether transformers has a model class, or an Auto class, of this name."""
    kind = getattr(transformers, name, None) if name and name[0].isupper() else None
    return isinstance(kind, type) and (
        issubclass(kind, PreTrainedModel) or bridge.is_auto_class(kind)
    )


def _recorded_config(adapter: Adapter, overrides: Mapping[str, Any]) -> Any:
    fields = dict(adapter.base.config)
    if "num_labels" in overrides or "id2label" in overrides:
        for key in ("num_labels", "id2label", "label2id"):
            fields.pop(key, None)
    model_type = str(fields.get("model_type"))
    try:
        if isinstance(labels := fields.get("id2label"), Mapping):
            fields["id2label"] = {int(index): label for index, label in labels.items()}
        if adapter.base.whole_config and model_type in CONFIG_MAPPING and not overrides:
            return CONFIG_MAPPING[model_type].from_dict(fields)
    except Exception as error:
        raise CheckpointError(
            f"The config that {adapter.label} records is not valid: {error}. Pass config=."
        ) from error
    return _override(fields, overrides)


def _override(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Overriding one field of a sub-config keeps its other fields."""
    return dict(fields) | {
        key: _override(fields[key], value)
        if "config" in key and isinstance(value, Mapping) and isinstance(fields.get(key), Mapping)
        else value
        for key, value in overrides.items()
    }


def _open_merged_adapters(
    adapter: Adapter, request: LoadRequest, plugins: PluginManager
) -> list[Adapter]:
    """The adapter lists all of them. Their own records are not followed, so no chain is endless."""

    def open_merged(ref: AdapterRef) -> Adapter:
        if ref.digest and os.path.lexists(ref.backup_folder):
            ref = dataclasses.replace(ref, source=str(ref.backup_folder))
        try:
            found = open_adapter(ref.lora, request, plugins)
            if ref.digest and not request.headers_only and found.digest() != ref.digest:
                raise CheckpointError("Another adapter has been saved there since.")
        except CheckpointError as error:
            raise CheckpointError(
                f"{adapter.title} was trained with {ref.source} merged into its base. "
                f"{error} If it has moved, correct its source in the adapter's config."
            ) from error
        return _on_rounded_base(found) if ref.dequantized and found.base.quantize else found

    return [
        dataclasses.replace(open_merged(ref), name="default", merge_round=index)
        for index, each in enumerate(adapter.base.merged)
        for ref in each
    ]
