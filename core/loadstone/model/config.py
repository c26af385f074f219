"""The model's config and dtype, from the checkpoint and the options."""

from __future__ import annotations

import copy
import difflib
import inspect
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig, __version__
from transformers.utils.import_utils import is_timm_available

from loadstone.base.errors import CheckpointError, OptionError, did_you_mean, warn
from loadstone.base.request import parse_dtype
from loadstone.model import bridge

# transformers reads a value such as "org/repo" in these as a kernel to download and run.
_KERNEL_FIELDS = ("attn_implementation", "experts_implementation")
_ROPE_BASE = ("rope_theta", "partial_rotary_factor")
_ROPE_SCALING = ("rope_scaling", "rope_parameters")


def config_class(raw: Mapping[str, Any], where: str) -> type[PreTrainedConfig]:
    model_type = raw.get("model_type", "timm_wrapper" if "pretrained_cfg" in raw else None)
    if model_type == "timm_wrapper" and not is_timm_available():
        raise OptionError(f"{where} is a timm model, which needs that library: pip install timm")
    if not isinstance(model_type, str):
        raise CheckpointError(
            f"The config of {where} has no model_type. Add it, or pass model_class=."
        )
    if model_type == "mistral" and "layer_types" in raw:
        model_type = "ministral"  # As in AutoConfig, since only that class alternates attention.
    if model_type not in CONFIG_MAPPING and "auto_map" in raw:
        raise CheckpointError(
            f"{where} is a {model_type!r} model, which needs the code that comes with it. Read "
            "that code, and if you trust it, pass trust_remote_code=True."
        )
    if model_type not in CONFIG_MAPPING:
        raise CheckpointError(
            f"{where} is a {model_type!r} model, which transformers {__version__} does not know."
            + (did_you_mean(model_type, CONFIG_MAPPING.keys()) or " A newer transformers may.")
        )
    cls: type[PreTrainedConfig] = CONFIG_MAPPING[model_type]
    return cls


def parse_config(
    cls: type[PreTrainedConfig], raw: Mapping[str, Any], overrides: Mapping[str, Any], where: str
) -> PreTrainedConfig:
    fields = _drop_hub_kernels(bridge.decode_config(raw))
    if cls.model_type and fields.get("model_type") != cls.model_type:
        fields.pop("model_type", None)
    fields.pop("_name_or_path", None)  # That is where the model was before it was saved here.
    fields["name_or_path"] = where
    overrides = _apply_rope_overrides(fields, overrides)

    def parse(extra: Mapping[str, Any]) -> tuple[PreTrainedConfig, dict[str, Any]]:
        try:
            parsed: Any = cls.from_dict(
                copy.deepcopy({**fields, **extra}), return_unused_kwargs=True, **overrides
            )
        except Exception as error:
            cause = f" with the overrides {dict(overrides)}" if overrides else ""
            raise CheckpointError(f"The config of {where} is not valid{cause}: {error}") from error
        return parsed[0], parsed[1]

    config, unused = parse({})
    for key in unused:
        if key not in fields:
            raise OptionError(
                f"config overrides {key!r}, which {cls.__name__} does not have."
                + did_you_mean(key, config.to_dict())
            )
    for key in config.sub_configs.keys() & overrides.keys():
        if isinstance(overrides[key], Mapping) and (sub := getattr(config, key)) is not None:
            refuse_misspelt(overrides[key], type(sub), fields.get(key) or {})
    # The rest are old spellings, such as rope_theta, that the class converts as it is made.
    return parse(unused)[0] if unused else config


def _apply_rope_overrides(fields: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Edit the RoPE settings in `fields`, and return the other overrides.

    transformers keeps the base frequency and the scaling in one field, and an override of either
    would drop the other.
    """
    rest = {
        key: _apply_rope_overrides(fields[key], value)
        if isinstance(value, Mapping) and isinstance(fields.get(key), dict) and "config" in key
        else value
        for key, value in overrides.items()
    }
    saved = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    tables = [saved, rest.get("rope_scaling") or {}, rest.get("rope_parameters") or {}]
    if not all(isinstance(table, Mapping) for table in tables) or any(
        isinstance(value, Mapping) for table in tables for value in table.values()
    ):
        return rest  # Each layer type has its own settings, which the class has to merge.
    if not (saved or "rope_theta" in fields) or not rest.keys() & {*_ROPE_BASE, *_ROPE_SCALING}:
        return rest
    name = "rope_parameters" if "rope_parameters" in fields else "rope_scaling"
    settings = dict(saved)
    for key in (key for key in _ROPE_SCALING if key in rest):
        given = dict(rest.pop(key) or {"rope_type": "default"})
        is_new_type = given.keys() & {"rope_type", "type"}
        settings = {k: v for k, v in settings.items() if k in _ROPE_BASE or not is_new_type} | given
    for key in (key for key in _ROPE_BASE if key in rest):
        (settings if key in settings else fields)[key] = rest.pop(key)
    fields.pop("rope_scaling", None)
    fields[name] = settings or None
    return rest


def refuse_misspelt(
    given: Mapping[str, Any], cls: type[PreTrainedConfig], saved: Mapping[str, Any]
) -> None:
    """A config takes any field, so refuse one that is a near miss for a field of the class."""
    arguments = inspect.signature(cls).parameters
    known = {"_name_or_path", *saved, *dir(cls), *cls.attribute_map, *arguments}
    for key in given.keys() - known:
        if close := difflib.get_close_matches(str(key), known, n=1, cutoff=0.93):
            raise OptionError(
                f"config has {key!r}, which {cls.__name__} lacks. Is it {close[0]!r}?"
            )


def _drop_hub_kernels(fields: dict[str, Any]) -> dict[str, Any]:
    for key, value in list(fields.items()):
        if any(field in str(key) for field in _KERNEL_FIELDS) and "/" in str(value):
            warn(f"Ignoring {key}={value!r} in the config: it names code to download and run.")
            del fields[key]
        elif isinstance(value, dict):
            _drop_hub_kernels(value)
    return fields


def config_for_class(config: PreTrainedConfig, cls: type[Any]) -> PreTrainedConfig:
    """The sub-config that a class takes, such as the text half of a CLIP config."""
    expected = getattr(cls, "config_class", None)
    if not isinstance(expected, type) or isinstance(config, expected):
        return config
    for key in config.sub_configs:
        sub = getattr(config, key, None)
        if isinstance(sub, PreTrainedConfig) and isinstance(sub, expected):
            sub = copy.deepcopy(sub)
            sub.name_or_path, sub.dtype = config.name_or_path, sub.dtype or config.dtype
            return sub
    if config.model_type != expected.model_type:  # type: ignore[attr-defined]
        warn(f"{cls.__name__} is being built from the config of a {config.model_type!r} model.")
    return parse_config(expected, config.to_dict(), {}, config.name_or_path or cls.__name__)


def choose_dtype(
    option: str | torch.dtype, config: PreTrainedConfig | None, tensors: Mapping[str, torch.Tensor]
) -> torch.dtype:
    """The dtype that `option` names, else the config's, else that of most of the weights."""
    saved = None if config is None or option != "auto" else config.dtype
    for dtype in (option, parse_dtype(saved) if isinstance(saved, str) else saved):
        if isinstance(dtype, torch.dtype) and _is_compute_dtype(dtype):
            return dtype
    elements: Counter[torch.dtype] = Counter()
    for tensor in tensors.values():
        if _is_compute_dtype(tensor.dtype):
            elements[tensor.dtype] += tensor.numel()
    return elements.most_common(1)[0][0] if elements else torch.float32


def _is_compute_dtype(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def drop_mlx_field(fields: object) -> None:
    """MLX declares its quantization under a name that a model may have another use for."""
    match fields:
        case dict({"quantization": {"bits": _} | {"group_size": _}}):
            del fields["quantization"]
