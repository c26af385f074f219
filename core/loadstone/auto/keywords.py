"""The keywords of ``from_pretrained``, as the options of `load`."""

from __future__ import annotations

import copy
import dataclasses
import os
import posixpath
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from loadstone.auto import precision
from loadstone.base.device_map import parse_device_map
from loadstone.base.errors import OptionError, warn
from loadstone.base.launchers import launch_info
from loadstone.base.request import LOAD_OPTIONS

# In transformers, `vocab_size` overrides the config.
_OPTIONS = tuple(name for name in LOAD_OPTIONS if name not in ("vocab_size", "model_class"))
# ipex-llm's, which change only its speed or its own rounding.
_TUNING = (
    "model_hub",
    "lightweight_bmm",
    "imatrix",
    "mixed_precision",
    "cpu_embedding",
    "embedding_qtype",
    "optimize_model",
    "speculative",
    "pipeline_parallel_stages",
)
# These ask for what a load does anyway, or mean nothing to transformers any more.
_WITHOUT_EFFECT = (
    "low_cpu_mem_usage",
    "weights_only",
    "offload_buffers",
    "offload_state_dict",
    "tqdm_class",
    "mirror",
    "from_tf",
    "from_flax",
    "_fast_init",
    "_from_auto",
    "_from_pipeline",
    "_commit_hash",
)
_KERNELS = "Load without it, and then call the model's set_use_kernels."
#: The way out for each keyword that is refused, unless it is off or empty.
_REFUSED = {
    "model_class": "The Auto class chooses the model's class. To name one, use load.",
    "state_dict": "Build the model with from_config, and call its load_state_dict.",
    "proxies": "Set HTTPS_PROXY in the environment.",
    "device_mesh": "Pass strategy= with an options object that has mesh=.",
    "adapter_kwargs": "Give the base as the source, and the adapter as lora=loadstone.Lora(...).",
    "fusion_config": "Load without it: the modules are then the checkpoint's own.",
    "use_kernels": _KERNELS,
    "kernel_config": _KERNELS,
    "kernels_mode": _KERNELS,
    "allow_all_kernels": _KERNELS,
}
_TRANSLATED = (
    "gguf_file",
    "disable_mmap",
    "experts_implementation",
    "adapter_name",
    "code_revision",
    "tp_plan",
    "tp_size",
    "distributed_config",
)
_KNOWN = {*_OPTIONS, *_TUNING, *_WITHOUT_EFFECT, *_REFUSED, *_TRANSLATED, *precision.KEYWORDS}


def translate(source: Any, keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The source and the options for `load`. None is the default of any but a config's field."""
    given = {k: v for k, v in keywords.items() if k in _KNOWN and v is not None}
    _check(given)
    options = {name: value for name, value in given.items() if name in _OPTIONS}
    options |= precision.precision_options(given) | _placement(given)
    if strategy := _strategy(given):
        options["strategy"] = precision.one_of({"strategy": given.get("strategy"), **strategy})
    if given.get("disable_mmap"):
        options["mmap"] = False
    if "gguf_file" in given:
        folders = map(os.fspath, filter(None, (source, options.pop("subfolder", None))))
        source = posixpath.join(*folders, given["gguf_file"])
    overrides = {name: value for name, value in keywords.items() if name not in _KNOWN}
    options["config"], arguments = _override(options.get("config"), overrides)
    if "experts_implementation" in given:
        arguments["experts_implementation"] = given["experts_implementation"]
    if arguments:
        options["model_kwargs"] = {**arguments, **options.get("model_kwargs", {})}
    return source, options


def _check(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if name in _TUNING:
            warn(f"{name}= is ignored: Loadstone has no such setting.")
        elif (
            name in _REFUSED and value is not False and not (isinstance(value, dict) and not value)
        ):
            raise OptionError(f"{name}= is not supported. {_REFUSED[name]}")
    if given.get("adapter_name", "default") != "default":
        raise OptionError(
            "adapter_name= is not supported. Give the base as the source, and the adapter as "
            "lora=loadstone.Lora(path, name=...) with merge_lora=False."
        )
    if "code_revision" in given and given["code_revision"] != given.get("revision", "main"):
        raise OptionError(
            "code_revision= is not supported: code comes from the commit of the weights. Pin both "
            "with revision=."
        )


def _placement(given: Mapping[str, Any]) -> dict[str, Any]:
    device, device_map = parse_device_map(given.get("device_map"))
    asked = {"device": str(given.get("device", "auto")), "device_map": device}
    limits = None if device else given.get("max_memory")
    device = precision.one_of(asked) or "auto"
    return {"device": device, "device_map": device_map, "max_memory": limits}


def _strategy(given: Mapping[str, Any]) -> dict[str, str]:
    """The strategy that a keyword asks for, by that keyword."""
    keyword = next((k for k in ("distributed_config", "tp_plan", "tp_size") if k in given), None)
    if keyword is None:
        return {}
    fields = {name: given[name] for name in ("tp_plan", "tp_size") if name in given}
    if (config := given.get("distributed_config")) is not None:
        fields = dict(config) if isinstance(config, Mapping) else _changed_fields(config)
    sizes = {name: fields.pop(f"{name}_size", None) for name in ("tp", "fsdp")}
    has_plan = fields.pop("tp_plan", None) if fields.get("tp_plan") in (None, "auto") else None
    names = [name for name, size in sizes.items() if (size or 1) > 1] or ["tp"] * bool(has_plan)
    if fields or len(names) > 1:
        raise OptionError(
            f"{keyword}= is supported for one kind of parallelism with the plan 'auto'. For more, "
            "pass strategy= with loadstone_tp.TensorParallel(...) or loadstone_fsdp.FSDP(...)."
        )
    ranks = launch_info().world_size
    if names and (size := sizes[names[0]] or 1) > 1 and size != ranks:
        raise OptionError(f"{keyword}= asks for {size} ranks, and the launcher started {ranks}.")
    return {keyword: names[0]} if names else {}


def _changed_fields(config: Any) -> dict[str, Any]:
    default = dataclasses.asdict(type(config)())
    return {k: v for k, v in dataclasses.asdict(config).items() if v != default[k]}


def _override(config: Any, overrides: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The option ``config=``, and the keywords that are left for the model's constructor."""
    if not overrides:
        return config, {}
    if config is None or isinstance(config, Mapping):
        return {**(config or {}), **overrides}, {}
    if not isinstance(config, PreTrainedConfig):
        raise OptionError(
            f"With config= as a path, {', '.join(overrides)} must be set in that file."
        )
    config = copy.deepcopy(config)
    for name in [name for name in overrides if hasattr(config, name)]:
        setattr(config, name, overrides.pop(name))
    return config, overrides
