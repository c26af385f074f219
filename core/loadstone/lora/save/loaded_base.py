"""Where a loaded model came from, in the terms that an adapter's record needs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import CheckpointError, warn
from loadstone.base.quantization import Quantization
from loadstone.base.request import LoadRequest
from loadstone.base.units import dtype_name
from loadstone.checkpoint import Checkpoint
from loadstone.lora.adapter import Adapter, Tensors
from loadstone.lora.open.files import absolute_source
from loadstone.lora.record import OWN_DATA, AdapterRef, BaseRecord, is_recordable, sanitize
from loadstone.lora.save.transient import Transient
from loadstone.lora.tensor_samples import Samples, pick_tensors, sample_checkpoint
from loadstone.model import bridge
from loadstone.model.slots import tied_slots

# Training scripts set these config fields after the load, and the model reads them as it runs.
_RUNTIME_FIELDS = ("pad_token_id", "id2label", "label2id", "problem_type")
# These config fields do not change what the same weights compute.
_INERT_FIELDS = frozenset(
    {
        *_RUNTIME_FIELDS,
        *("num_labels", "use_cache", "dtype", "torch_dtype", "architectures", "bos_token_id"),
        *("eos_token_id", "transformers_version"),
    }
)


class _SourceSamples(Transient):
    """The values are read when an adapter is first saved, so that other loads pay nothing."""

    def __init__(self, name: str, before: Tensors, after: Tensors, has_merged: bool):
        keys = pick_tensors(before, [key for key in before if after.get(key) is not before[key]])
        self._name = name
        self._tensors = {
            "samples": {key: before[key] for key in keys},
            "merged_samples": {key: after[key] for key in keys} if has_merged else {},
        }

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        try:
            return {key: sample_checkpoint(each, each) for key, each in self._tensors.items()}
        except CheckpointError:
            warn(
                f"{self._name} has changed or gone since it was loaded, so the adapter may not "
                "find the base that it was trained on."
            )
            return {}


@dataclass(frozen=True)
class LoadedBase:
    """A model's base, and what is needed to tell how the model has changed since it was loaded.

    Attributes:
        runtime_fields: the values that the config had for `_RUNTIME_FIELDS`.
        sub_config: the key of its config within the source's, if it is a part of that model.
        rows: the length of each of its embeddings and its head, by the weight's name.
        model_samples: a few values of each parameter, once the model is filled.
    """

    record: BaseRecord = field(default_factory=BaseRecord)
    runtime_fields: Mapping[str, Any] = field(default_factory=dict)
    sub_config: str | None = None
    rows: Mapping[str, int] = field(default_factory=dict)
    source_samples: _SourceSamples | None = None
    model_samples: Samples = field(default_factory=dict)

    def sampled_record(self) -> BaseRecord:
        samples = self.source_samples.fields if self.source_samples else {}
        return dataclasses.replace(self.record, **samples)

    def current_record(self, model: nn.Module) -> BaseRecord:
        """The record to save, with the changes that the caller has made to the model's config."""
        now = _runtime_fields(model)
        edits = {k: v for k, v in now.items() if v != self.runtime_fields.get(k, v)}
        config = dict(self.record.config)
        if edits and self.sub_config is not None and not self.record.whole_config:
            config[self.sub_config] = {**config.get(self.sub_config, {}), **edits}
        else:
            config |= edits
        if "id2label" in edits:
            config.pop("num_labels", None)
        return dataclasses.replace(self.sampled_record(), config=config)


def _runtime_fields(model: nn.Module) -> dict[str, Any]:
    config = model.config if isinstance(model, PreTrainedModel) else None
    return sanitize({key: getattr(config, key) for key in _RUNTIME_FIELDS if hasattr(config, key)})


def describe_base(
    request: LoadRequest,
    checkpoint: Checkpoint,
    whole_config: Mapping[str, Any] | None,
    model: nn.Module,
    prebuilt: bool,
    merged: Sequence[Sequence[Adapter]],
    carried: Sequence[str],
    before: Tensors,
    after: Tensors,
) -> LoadedBase:
    """`before` and `after` are the source's tensors without and with the adapters' changes."""
    source, subfolder = absolute_source(request.source, request.subfolder)
    if prebuilt and isinstance(model, PreTrainedModel):
        whole_config = model.config.to_dict()
    overrides = request.config if isinstance(request.config, Mapping) else {}
    config = sanitize(whole_config or overrides)
    has_own_config = whole_config is None or "config.json" not in checkpoint.embedded
    saved = (checkpoint.config or {}) if has_own_config else {}
    arguments = request.model_kwargs or {}
    options = sanitize({key: value for key, value in arguments.items() if is_recordable(value)})
    custom = tuple(key for key in sanitize(dict.fromkeys(arguments)) if key not in options)
    rounds = tuple(tuple(_pin(each, request) for each in adapters) for adapters in merged)
    compared = {k: v for k, v in config.items() if whole_config is None or k in saved}
    changes = {
        "subfolder": subfolder,
        "variant": request.variant,
        "key_mapping": request.key_mapping,
        "config": _config_differs(compared, sanitize(saved)),
        "model_kwargs": options or custom,
        "merged": rounds,
    }
    if quantize := request.quantization:
        fields = {
            each.name: getattr(quantize, each.name) for each in dataclasses.fields(Quantization)
        }
        if quantize.calibration is not None and not quantize.samples_itself:
            fields["calibration"] = OWN_DATA
        quantize = Quantization(**fields)
    base = BaseRecord(
        source,
        revision=(checkpoint.folder and checkpoint.folder.revision) or request.revision,
        subfolder=subfolder,
        variant=request.variant,
        layout=request.layout,
        key_mapping=dict(request.key_mapping or {}) or None,
        checkpoint_sharding=request.checkpoint_sharding,
        weights=request.weights,
        **_class_fields(model, request, prebuilt),
        model_kwargs=options,
        custom_kwargs=custom,
        root=str(Path.cwd()) if Path(source).is_relative_to(Path.cwd()) else None,
        config=config,
        whole_config=whole_config is not None,
        dtype=dtype_name(request.dtype) if isinstance(request.dtype, torch.dtype) else None,
        quantize=quantize,
        dequantize=request.dequantize is True or tuple(request.dequantize or ()) or False,
        merged=rounds,
        carried=(*missing_parameters(model, after), *carried),
        changed=tuple(name for name, change in changes.items() if change),
    )
    samples = _SourceSamples(source, before, after, has_merged=bool(rounds))
    sub_config = _find_sub_config(model, saved)
    return LoadedBase(base, _runtime_fields(model), sub_config, _count_rows(model), samples)


def _config_differs(fields: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    for key in fields.keys() - _INERT_FIELDS:
        value, old = fields[key], saved.get(key)
        if isinstance(value, Mapping) and isinstance(old, Mapping) and "model_type" in value:
            if _config_differs({k: v for k, v in value.items() if k in old}, old):
                return True
        elif value != old:
            return True
    return False


def _pin(adapter: Adapter, request: LoadRequest) -> AdapterRef:
    """Add a digest, unless a revision already identifies the adapter."""
    assert adapter.ref is not None
    if adapter.ref.revision is not None or request.headers_only:
        return adapter.ref
    return dataclasses.replace(adapter.ref, digest=adapter.digest())


def _class_fields(model: nn.Module, request: LoadRequest, prebuilt: bool) -> dict[str, Any]:
    kind, asked = type(model), request.model_class
    if asked is None and not prebuilt:
        return {}
    if getattr(transformers, kind.__name__, None) is kind:
        return {"model_class": kind.__name__}
    if isinstance(asked, str) or (asked is not None and bridge.is_auto_class(asked)):
        return {"model_class": getattr(asked, "__name__", asked)}
    return {"custom_class": kind.__name__}


def _find_sub_config(model: nn.Module, saved: Mapping[str, Any]) -> str | None:
    own = model.config.model_type if isinstance(model, PreTrainedModel) else None
    keys = (k for k, v in saved.items() if isinstance(v, Mapping) and v.get("model_type") == own)
    return None if own in (None, saved.get("model_type")) else next(keys, None)


def _count_rows(model: nn.Module) -> dict[str, int]:
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    return {
        f"{name}.{attribute}": len(tensor)
        for name, module in model.named_modules()
        if id(module) == id(head) or isinstance(module, nn.Embedding)
        for attribute, tensor in module.named_parameters(recurse=False)
        if tensor.ndim
    }


def missing_parameters(model: nn.Module, tensors: Tensors) -> list[str]:
    """The parameters for which there are no values, so that they are initialised."""
    return [
        slots[0].name
        for slots in tied_slots(model)
        if not slots[0].is_buffer
        and not any(s.name in tensors and tensors[s.name].shape == s.get().shape for s in slots)
    ]
