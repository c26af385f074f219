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

#: Loads with these options changed, and returns the model.
Load = Callable[[Mapping[str, Any]], nn.Module]

_FILE_NAME = re.compile(r"[\w-]+\.[a-z]{2,11}")
_SMALL_FILE_BYTES = 64 << 20
# Keywords of transformers on where and how to read, which the caller's options settle here.
_SETTLED = frozenset(
    """cache_dir force_download resume_download proxies local_files_only token use_auth_token
    revision subfolder trust_remote_code use_safetensors weights_only low_cpu_mem_usage device_map
    ignore_mismatched_sizes output_loading_info _from_auto""".split()  # noqa: SIM905
)
# These classes move the generation settings that have a prefix to one of their parts.
_GENERATING_PARTS = {
    "csm": ("depth_decoder_", "depth_decoder"),
    "kyutai_speech_to_text": ("codec_", "codec_model"),
}


def overrides_from_pretrained(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) and bool(_overrides(type(model)))


def call_from_pretrained(
    model: nn.Module, checkpoint: Checkpoint, request: LoadRequest, load: Load
) -> nn.Module:
    """Call `load` once, from within the ``from_pretrained`` of the empty `model`'s class."""
    kind = type(model)
    codes = _overrides(kind)
    is_stock = kind.__module__.startswith("transformers.")
    constants = (each for code in codes for each in code.co_consts if isinstance(each, str))
    named = set(filter(_FILE_NAME.fullmatch, constants))
    absent = named - set(checkpoint.folder.names() if checkpoint.folder else ())
    if is_stock and absent:
        warn(f"{checkpoint.name} has no {join_names(sorted(absent))}, which {kind.__name__} needs.")
        return load({})
    if all({"super", "from_pretrained"} <= set(code.co_names) for code in codes):
        with _location(checkpoint, request, named, is_stock) as (path, where):
            if (loaded := _call(model, path, where, request, load)) is not None:
                return loaded
    if not is_stock:
        warn(
            f"{kind.__name__}.from_pretrained reads the weights itself, so it is not run. The "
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


def _overrides(kind: type) -> list[CodeType]:
    above = kind.__mro__[: kind.__mro__.index(PreTrainedModel)]
    methods = (each.from_pretrained for each in above if "from_pretrained" in vars(each))  # type: ignore[attr-defined]
    return [inspect.unwrap(method).__code__ for method in methods]


@contextmanager
def _location(
    checkpoint: Checkpoint, request: LoadRequest, named: set[str], is_stock: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """A path and keywords with which code written for transformers finds the source's files."""
    # Qwen2.5-Omni drops the revision and the cache, so a stock class gets copies of what it names.
    folder, only = checkpoint.folder, named if is_stock else ()
    if folder is not None and folder.revision is not None and not only:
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
        for name in (only or names) if folder else ():
            assert folder is not None
            file = folder.file(name)
            if name in named or (name not in checkpoint.files and file.size <= _SMALL_FILE_BYTES):
                folder.fetch([name])
                Path(copies, name).write_bytes(file.read(0, file.size))
        yield copies, {}


def _call(
    model: Any, path: str, where: dict[str, Any], request: LoadRequest, load: Load
) -> nn.Module | None:
    """What the class's method returns, or None if it never asked for the load."""
    kind = type(model)
    reached = loading = False

    def from_pretrained(pretrained_model_name_or_path: Any, **keywords: Any) -> Any:
        nonlocal reached, loading
        changes = _changes(model, request, keywords)
        asked = os.fspath(pretrained_model_name_or_path), keywords.get("subfolder") or None
        if asked != (path, where.get("subfolder")):
            changes |= {"source": asked[0], "subfolder": asked[1]}
            changes |= {"revision": keywords.get("revision") if where else None}
        reached = loading = True
        loaded = load(changes)
        loading = False
        return loaded

    end = type("Loadstone", (PreTrainedModel,), {"from_pretrained": staticmethod(from_pretrained)})
    twin: Any = type(kind.__name__, (kind, end), {"__module__": kind.__module__})
    keywords = {**where, "trust_remote_code": request.trust_remote_code}
    try:
        result = twin.from_pretrained(
            path, config=copy.deepcopy(model.config), **keywords, **(request.model_kwargs or {})
        )
    except Exception as error:
        if loading or isinstance(error, LoadstoneError):
            raise
        raise CheckpointError(
            f"{kind.__name__}.from_pretrained failed on {model.name_or_path}: "
            f"{type(error).__name__}: {error}"
        ) from error
    finally:
        # Classes are freed late, and this one would keep the weights until then.
        del end.from_pretrained  # type: ignore[attr-defined]
    if reached and not isinstance(result, nn.Module):
        raise CheckpointError(
            f"{kind.__name__}.from_pretrained returns a {type(result).__name__}, not a model. "
            "Build the model yourself, and fill it with load_into."
        )
    return result if reached else None


def _changes(model: Any, request: LoadRequest, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """What the class changed of the load that it was asked for. The caller's options win."""
    rest = {key: value for key, value in keywords.items() if key not in _SETTLED}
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
    return changes and {**changes, "model_class": type(model)}


def generation_config_to_save(model: Any) -> GenerationConfig:
    """The model's generation config, with the settings that ``from_pretrained`` moved out of it."""
    generation: GenerationConfig = copy.deepcopy(model.generation_config)
    prefix, name = _GENERATING_PARTS.get(model.config.model_type, ("", ""))
    if hasattr(model, name) and not any(key.startswith(prefix) for key in vars(generation)):
        moved = getattr(model, name).generation_config.to_diff_dict()
        for key in moved.keys() - {"transformers_version", "_from_model_config"}:
            setattr(generation, prefix + key, moved[key])
    return generation
