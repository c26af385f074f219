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
from loadstone.base.request import LoadRequest, Quantization
from loadstone.base.units import dtype_name
from loadstone.checkpoint import Checkpoint
from loadstone.lora import samples
from loadstone.lora.adapter import Adapter
from loadstone.lora.record import Base, Merged, as_data, is_recordable
from loadstone.lora.resolve import anchored
from loadstone.model import bridge
from loadstone.model.slots import Slot, tied_slots

Tensors = Mapping[str, torch.Tensor]

# Scripts set these on a model that is built already, which reads them as it runs.
_LIVE_FIELDS = ("pad_token_id", "id2label", "label2id", "problem_type")
# With other values for these, the same weights give the same outputs.
_INERT_FIELDS = frozenset(
    {
        *_LIVE_FIELDS,
        *("num_labels", "use_cache", "dtype", "torch_dtype", "architectures", "bos_token_id"),
        *("eos_token_id", "transformers_version"),
    }
)


class _SourceSamples:
    """Read when an adapter is first saved, so that other loads pay nothing. Pickles have none."""

    def __init__(self, name: str | None, before: Tensors, after: Tensors):
        self._name, self._tensors = name, {"samples": before, "merged_samples": after}

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        try:
            return {key: samples.of_checkpoint(each, each) for key, each in self._tensors.items()}
        except CheckpointError:
            warn(
                f"{self._name} has changed or gone since it was loaded, so the adapter may not "
                "find the base that it was trained on."
            )
            return {}

    def __deepcopy__(self, memo: object) -> _SourceSamples:
        return self

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


@dataclass(frozen=True)
class LoadedBase:
    """A model's base, and what is needed to tell how the model has changed since it was loaded.

    Attributes:
        live: some fields of its config, as they were.
        part: the key of its config within the source's, if it is only a part of that model.
        rows: the length of each of its embeddings and its head, by the weight's name.
        loaded: a few values of each parameter.
    """

    base: Base = field(default_factory=Base)
    live: Mapping[str, Any] = field(default_factory=dict)
    part: str | None = None
    rows: Mapping[str, int] = field(default_factory=dict)
    loaded: samples.Samples = field(default_factory=dict)
    source: _SourceSamples | None = None

    @property
    def sampled_base(self) -> Base:
        return dataclasses.replace(self.base, **(self.source.fields if self.source else {}))

    def base_now(self, model: nn.Module) -> Base:
        edits = {k: v for k, v in _live(model).items() if k in self.live and v != self.live[k]}
        if not edits:
            return self.sampled_base
        config = dict(self.base.config)
        if self.part is not None and not self.base.whole_config:
            config[self.part] = {**config.get(self.part, {}), **edits}
        else:
            config |= edits
        if "id2label" in edits:
            config.pop("num_labels", None)
        return dataclasses.replace(self.sampled_base, config=config)


def _live(model: nn.Module) -> dict[str, Any]:
    config = model.config if isinstance(model, PreTrainedModel) else None
    return as_data({key: getattr(config, key) for key in _LIVE_FIELDS if hasattr(config, key)})


def describe_base(
    request: LoadRequest,
    checkpoint: Checkpoint,
    given_config: Mapping[str, Any] | None,
    model: nn.Module,
    given: bool,
    merged: Sequence[Sequence[Adapter]],
    carried: Sequence[str],
) -> LoadedBase:
    """`given` tells whether the caller built the model, and `carried` what its source lacks."""
    source, subfolder = anchored(request.source, request.subfolder)
    whole = model.config.to_dict() if given and isinstance(model, PreTrainedModel) else given_config
    config = as_data(whole or (request.config if isinstance(request.config, Mapping) else {}))
    saved = (
        (checkpoint.config or {})
        if whole is None or "config.json" not in checkpoint.embedded
        else {}
    )
    arguments = request.model_kwargs or {}
    options = as_data({key: value for key, value in arguments.items() if is_recordable(value)})
    custom = tuple(key for key in as_data(dict.fromkeys(arguments)) if key not in options)
    rounds = tuple(tuple(_place(each, request) for each in adapters) for adapters in merged)
    compared = {k: v for k, v in config.items() if whole is None or k in saved}
    changes = {
        "subfolder": subfolder,
        "config": _differs(compared, as_data(saved)),
        "model_kwargs": options or custom,
        "merged": rounds,
    }
    quantize = request.quantization
    base = Base(
        source,
        revision=(checkpoint.folder and checkpoint.folder.revision) or request.revision,
        subfolder=subfolder,
        layout=request.layout,
        checkpoint_sharding=request.checkpoint_sharding,
        weights=request.weights,
        **_class_of(model, request, given),
        model_kwargs=options,
        custom_kwargs=custom,
        root=str(Path.cwd()) if Path(source).is_relative_to(Path.cwd()) else None,
        config=config,
        whole_config=whole is not None,
        dtype=dtype_name(request.dtype) if isinstance(request.dtype, torch.dtype) else None,
        quantize=quantize
        and Quantization(
            quantize.scheme,
            group_size=quantize.group_size,
            skip=quantize.skip,
            towers=quantize.towers,
        ),
        merged=rounds,
        carried=tuple(carried),
        changed=tuple(name for name, change in changes.items() if change),
    )
    return LoadedBase(base, _live(model), _part(model, saved), _rows(model))


def with_samples(
    origin: LoadedBase,
    model: nn.Module,
    slots: Sequence[Slot],
    source: Mapping[str, torch.Tensor],
    merged: Mapping[str, torch.Tensor],
) -> LoadedBase:
    """Once the model is filled. `merged` has what merging adapters made of the `source` tensors."""
    names = samples.one_of_each_kind(source, [n for n in source if merged.get(n) is not source[n]])
    after = {name: merged[name] for name in names if origin.base.merged}
    rewritten = bridge.rewritten_in_forward(model)
    return dataclasses.replace(
        origin,
        loaded=samples.of_model(slot for slot in slots if not rewritten(slot.name)),
        source=_SourceSamples(origin.base.source, {name: source[name] for name in names}, after),
    )


def _differs(fields: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    return any(
        _differs({k: v for k, v in value.items() if k in saved[key]}, saved[key])
        or (key not in _INERT_FIELDS and "model_type" not in value and value != saved[key])
        if isinstance(value, Mapping) and isinstance(saved.get(key), Mapping)
        else value != saved.get(key)
        for key, value in fields.items()
        if key not in _INERT_FIELDS
    )


def _place(adapter: Adapter, request: LoadRequest) -> Merged:
    assert adapter.place is not None
    if adapter.place.revision is not None or request.headers_only:
        return adapter.place
    return dataclasses.replace(adapter.place, digest=adapter.digest())


def _class_of(model: nn.Module, request: LoadRequest, given: bool) -> dict[str, Any]:
    kind, asked = type(model), request.model_class
    if asked is None and not given:
        return {}
    if getattr(transformers, kind.__name__, None) is kind:
        return {"model_class": kind.__name__}
    if isinstance(asked, str) or (asked is not None and bridge.is_auto_class(asked)):
        return {"model_class": getattr(asked, "__name__", asked)}
    return {"custom_class": kind.__name__}


def _part(model: nn.Module, saved: Mapping[str, Any]) -> str | None:
    kind = model.config.model_type if isinstance(model, PreTrainedModel) else None
    parts = (k for k, v in saved.items() if isinstance(v, Mapping) and v.get("model_type") == kind)
    return None if kind in (None, saved.get("model_type")) else next(parts, None)


def _rows(model: nn.Module) -> dict[str, int]:
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    return {
        f"{name}.{attribute}": len(tensor)
        for name, module in model.named_modules()
        if id(module) == id(head) or isinstance(module, nn.Embedding)
        for attribute, tensor in module.named_parameters(recurse=False)
        if tensor.ndim
    }


def missing_parameters(model: nn.Module, tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """The parameters for which there are no values, so that they are initialised."""
    return [
        slots[0].name
        for slots in tied_slots(model)
        if not slots[0].is_buffer
        and not any(s.name in tensors and tensors[s.name].shape == s.get().shape for s in slots)
    ]
