"""Classes with a ``from_pretrained`` of their own, which reads more files or sets more up.

That method is called on a subclass in which ``super().from_pretrained`` leads to Loadstone's load
instead of transformers'. So what it does before and after takes effect, and it reads no weights.
"""

from __future__ import annotations

import copy
import functools
import inspect
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from loadstone.base.errors import CheckpointError, LoadstoneError, join_names, warn
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint
from loadstone.model.remote_code import custom_generate

#: A function that runs the load with some options changed, and returns the model.
Load = Callable[[Mapping[str, Any]], nn.Module]

_FILE_NAME = re.compile(r"[\w-]+\.[a-z]{2,11}")
_SMALL_FILE_BYTES = 64 << 20
# These keywords of transformers say where and how to read. The caller's options decide that here.
_READ_KEYWORDS = frozenset(
    """cache_dir force_download resume_download proxies local_files_only token use_auth_token
    revision subfolder trust_remote_code use_safetensors weights_only low_cpu_mem_usage device_map
    ignore_mismatched_sizes output_loading_info _from_auto""".split()  # noqa: SIM905
)
# These classes move the generation settings that have a prefix to one of their submodels.
_GENERATING_SUBMODELS = {
    "csm": ("depth_decoder_", "depth_decoder"),
    "kyutai_speech_to_text": ("codec_", "codec_model"),
}


def overrides_from_pretrained(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) and bool(_overriding_code(type(model)))


def call_from_pretrained(
    model: nn.Module, checkpoint: Checkpoint, request: LoadRequest, load: Load
) -> nn.Module:
    """Call `load` once, from within the ``from_pretrained`` of the empty `model`'s class."""
    cls = type(model)
    codes = _overriding_code(cls)
    in_transformers = cls.__module__.startswith("transformers.")
    constants = (each for code in codes for each in code.co_consts if isinstance(each, str))
    file_names = set(filter(_FILE_NAME.fullmatch, constants))
    missing = file_names - set(checkpoint.folder.names() if checkpoint.folder else ())
    if in_transformers and missing:
        warn(f"{checkpoint.name} has no {join_names(sorted(missing))}, which {cls.__name__} needs.")
        return load({})
    if all({"super", "from_pretrained"} <= set(code.co_names) for code in codes):
        with _source_location(checkpoint, request, file_names, in_transformers) as location:
            if (loaded := _call_override(model, *location, request, load)) is not None:
                return loaded
    if not in_transformers:
        warn(
            f"{cls.__name__}.from_pretrained reads the weights itself, so it is not run. The "
            "model has the checkpoint's tensors, and lacks whatever else that method sets up."
        )
    return load({})


def load_extras(model: nn.Module, checkpoint: Checkpoint, request: LoadRequest) -> None:
    """Read the further files that transformers' own ``from_pretrained`` reads for some models."""
    if not isinstance(model, PreTrainedModel):
        return
    folder = checkpoint.folder
    generate = custom_generate(folder) if folder and request.trust_remote_code else None
    if generate is not None and model.can_generate():
        vars(model)["generate"] = functools.partial(generate, model=model)
    if language := vars(model).get("target_lang"):  # MMS has a file for each language.
        model.load_adapter(language, force_load=True)


def _overriding_code(cls: type) -> list[CodeType]:
    subclasses = cls.__mro__[: cls.__mro__.index(PreTrainedModel)]
    methods = (each.from_pretrained for each in subclasses if "from_pretrained" in vars(each))  # type: ignore[attr-defined]
    return [inspect.unwrap(method).__code__ for method in methods]


@contextmanager
def _source_location(
    checkpoint: Checkpoint, request: LoadRequest, file_names: set[str], in_transformers: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """A path and keywords with which code written for transformers finds the source's files."""
    # Qwen2.5-Omni ignores the revision and the cache, so transformers' classes get local copies.
    folder, to_copy = checkpoint.folder, file_names if in_transformers else ()
    if folder is not None and folder.revision is not None and not to_copy:
        options = {key: getattr(request, key) for key in ("token", "cache_dir", "subfolder")}
        options |= {"revision": folder.revision, "local_files_only": request.local_files_only}
        yield str(request.source), {key: each for key, each in options.items() if each is not None}
        return
    names = [name for name in folder.names() if Path(name).name == name] if folder else []
    is_local = folder is not None and folder.revision is None and "://" not in str(request.source)
    if folder and is_local and names and (path := folder.file(names[0]).path):
        yield str(path.parent), {}
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as copies:
        if folder:
            for name in to_copy or names:
                file = folder.file(name)
                is_small = name not in checkpoint.files and file.size <= _SMALL_FILE_BYTES
                if name in file_names or is_small:
                    folder.fetch([name])
                    Path(copies, name).write_bytes(file.read(0, file.size))
        yield copies, {}


def _call_override(
    model: Any, path: str, hub_kwargs: dict[str, Any], request: LoadRequest, load: Load
) -> nn.Module | None:
    """What the class's method returns, or None if it never asked for the load."""
    cls = type(model)
    called = loading = False

    def from_pretrained(pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        nonlocal called, loading
        changes = _changed_options(model, request, kwargs)
        requested = os.fspath(pretrained_model_name_or_path), kwargs.get("subfolder") or None
        if requested != (path, hub_kwargs.get("subfolder")):
            changes |= {"source": requested[0], "subfolder": requested[1]}
            changes |= {"revision": kwargs.get("revision") if hub_kwargs else None}
        called = loading = True
        loaded = load(changes)
        loading = False
        return loaded

    base = type("Loadstone", (PreTrainedModel,), {"from_pretrained": staticmethod(from_pretrained)})
    subclass: Any = type(cls.__name__, (cls, base), {"__module__": cls.__module__})
    kwargs = {**hub_kwargs, "trust_remote_code": request.trust_remote_code}
    try:
        result = subclass.from_pretrained(
            path, config=copy.deepcopy(model.config), **kwargs, **(request.model_kwargs or {})
        )
    except Exception as error:
        if loading or isinstance(error, LoadstoneError):
            raise
        raise CheckpointError(
            f"{cls.__name__}.from_pretrained failed on {model.name_or_path}: "
            f"{type(error).__name__}: {error}"
        ) from error
    finally:
        # Classes are freed late, and this one would keep the weights until then.
        del base.from_pretrained  # type: ignore[attr-defined]
    if called and not isinstance(result, nn.Module):
        raise CheckpointError(
            f"{cls.__name__}.from_pretrained returns a {type(result).__name__}, not a model. "
            "Build the model yourself, and fill it with load_into."
        )
    return result if called else None


def _changed_options(model: Any, request: LoadRequest, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the class's method changed. The caller's own options win."""
    rest = {key: value for key, value in kwargs.items() if key not in _READ_KEYWORDS}
    changes: dict[str, Any] = {}
    config = rest.pop("config", None)
    if config is not None and config != model.config:
        changes["config"] = config
    dtypes = [dtype for key in ("dtype", "torch_dtype") if (dtype := rest.pop(key, None))]
    if dtypes and request.dtype == "auto":
        changes["dtype"] = dtypes[0]
    if (attention := rest.pop("attn_implementation", None)) and not request.attn_implementation:
        changes["attn_implementation"] = attention
    if config is None:  # transformers then takes the config's fields from among the keywords.
        fields = {key: rest.pop(key) for key in list(rest) if hasattr(model.config, key)}
        if fields:
            changes["config"] = copy.deepcopy(model.config)
            changes["config"].update(fields)
    given = request.model_kwargs or {}
    if rest.keys() != given.keys() or any(rest[key] is not given[key] for key in rest):
        changes["model_kwargs"] = rest
    return {**changes, "model_class": type(model)} if changes else {}


def generation_config_to_save(model: Any) -> GenerationConfig:
    """The model's generation config, with the settings that ``from_pretrained`` moved out of it."""
    generation: GenerationConfig = copy.deepcopy(model.generation_config)
    prefix, name = _GENERATING_SUBMODELS.get(model.config.model_type, ("", ""))
    if hasattr(model, name) and not any(key.startswith(prefix) for key in vars(generation)):
        moved = getattr(model, name).generation_config.to_diff_dict()
        for key in moved.keys() - {"transformers_version", "_from_model_config"}:
            setattr(generation, prefix + key, moved[key])
    return generation
