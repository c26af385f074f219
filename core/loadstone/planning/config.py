"""Which config a load uses: the checkpoint's, a layout's, or the one that the caller gives."""

from __future__ import annotations

import copy
import dataclasses
import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.base.errors import CheckpointError, LoadstoneError, OptionError, without_secrets
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import parse_json, read_json
from loadstone.layouts.converter import LayoutConverter
from loadstone.model import bridge, classes
from loadstone.model.config import config_class, drop_mlx_field, parse_config, refuse_misspelt
from loadstone.model.remote_code import RemoteCode
from loadstone.model.size_limit import SizeLimit
from loadstone.plugins.manager import PluginManager
from loadstone.sources.resolve import embedded_in, locate
from loadstone.sources.sidefiles import preprocessor_files
from loadstone.sources.tokenizers import special_token_ids


def given_config(request: LoadRequest, plugins: PluginManager) -> Mapping[str, Any] | None:
    """The contents of the ``config.json`` that ``config=`` stands for, if it is a whole config."""
    option = request.config
    if option is None or isinstance(option, Mapping):
        return None
    if isinstance(option, PreTrainedConfig):
        return option.to_dict()
    if not isinstance(option, str | os.PathLike):
        raise OptionError(f"config must be a config, its id or path, or a dict, not {option!r}.")
    claim, formats = locate(request.for_source(option), plugins)
    place = claim.answer
    if not isinstance(place, Folder):
        raw = place.config
    elif place.selected and place.selected[0].endswith(".json"):
        raw = read_json(place.file(place.selected[0]))
    elif make := embedded_in(place, formats).get("config.json"):
        raw = parse_json(make(), f"The config in {place.name}")
    else:
        raw = place.json("config.json")
    if raw is None:
        raise CheckpointError(f"config={without_secrets(option)!r} has no config.json.")
    return raw


def remote_code(
    request: LoadRequest, converter: LayoutConverter, plugins: PluginManager
) -> RemoteCode:
    """The classes that the config ships; none unless they are trusted."""

    def folder_of(repository: str | None) -> Folder:
        given = request.config if isinstance(request.config, str | os.PathLike) else None
        source = repository or given
        place = (
            locate(request.for_source(source), plugins)[0].answer
            if source
            else converter.checkpoint
        )
        folder = place if isinstance(place, Folder) else place.folder
        if folder is None:
            raise CheckpointError(f"{place.name} has no folder to take its code from.")
        return folder

    trusted = request.trust_remote_code and converter.raw_config
    return RemoteCode(trusted.get("auto_map") if trusted else None, folder_of)


def make_config(
    request: LoadRequest,
    converter: LayoutConverter,
    remote: RemoteCode,
    asked: type[Any] | None = None,
) -> PreTrainedConfig:
    where = converter.checkpoint.name
    if isinstance(request.config, PreTrainedConfig):
        config = copy.deepcopy(request.config)
        config.name_or_path = where
    else:
        overrides = _overrides(request)
        raw = converter.raw_config
        whole, saved = overrides if "model_type" in overrides else {}, raw or {}
        if whole:
            raw, overrides = {**saved, **whole}, {}
        raw = raw if raw is not None else converter.derive_config(overrides)
        if budget := SizeLimit.of(converter.checkpoint, request):
            budget.check_fields({**raw, **overrides})
        own = getattr(asked, "config_class", None)
        if own is not None and raw.get("model_type") in (None, own.model_type):
            kind = own
        elif "AutoConfig" in remote:
            kind = remote.load("AutoConfig")
        else:
            kind = config_class(raw, where)
        refuse_misspelt(whole, kind, saved)
        config = parse_config(kind, raw, overrides, where)
    # The weights have been decoded, and another file's name would mislead a later save.
    for part in (config, config.get_text_config(decoder=True)):
        for stale in ("quantization_config", "transformers_weights"):
            vars(part).pop(stale, None)
        drop_mlx_field(vars(part))
    return config


def with_constructor_keywords(
    request: LoadRequest, converter: LayoutConverter, remote: RemoteCode, asked: type[Any] | None
) -> LoadRequest:
    """As in transformers, an override that only the class's constructor names goes to that."""
    overrides, raw = _overrides(request), converter.raw_config or {}
    if asked is None or not raw or overrides.keys() <= raw.keys():
        return request
    try:
        config = make_config(dataclasses.replace(request, config=None), converter, remote, asked)
        if bridge.is_auto_class(asked):
            task = asked.__name__
            asked = remote.load(task) if task in remote else classes.from_auto(asked, config)
    except LoadstoneError:
        return request  # The overrides may be what makes this config valid.
    named = inspect.signature(asked.__init__).parameters
    moved = {k: v for k, v in overrides.items() if k in named and not hasattr(config, k)}
    if not moved:
        return request
    kept = {key: value for key, value in overrides.items() if key not in moved}
    keywords = {**moved, **(request.model_kwargs or {})}
    return dataclasses.replace(request, config=kept or None, model_kwargs=keywords)


def has_config(request: LoadRequest, converter: LayoutConverter) -> bool:
    """Whether there is anything to make a config from, for callers that can do without."""
    folder = converter.checkpoint.folder
    derivable = folder is not None and converter.layout.answer.derive_config is not None
    return derivable or request.config is not None or "model_type" in (converter.raw_config or {})


def _overrides(request: LoadRequest) -> dict[str, Any]:
    return dict(request.config) if isinstance(request.config, Mapping) else {}


def set_up_generation(
    model: PreTrainedModel,
    converter: LayoutConverter,
    request: LoadRequest,
    adapters: Sequence[Checkpoint],
) -> None:
    """An adapter's settings replace the base's, and its tokenizer says which tokens are special."""
    if model.can_generate():
        for source in (*reversed(adapters), converter.checkpoint):
            if (saved := source.json("generation_config.json")) is not None:
                break
        own = converter.raw_config is not None and not isinstance(request.config, PreTrainedConfig)
        raw = {**(converter.raw_config or {}), **_overrides(request)} if own else None
        try:
            bridge.set_generation_config(model, saved, raw)
        except (TypeError, ValueError, AttributeError) as error:
            file = "config.json" if saved is None else "generation_config.json"
            raise CheckpointError(
                f"The generation settings in {file} of {source.name} are not valid: {error}"
            ) from error
    for folder in (adapter.folder for adapter in adapters if adapter.folder is not None):
        for key, token in special_token_ids(preprocessor_files(folder)).items():
            _set_special_token(model, key, token)


def _set_special_token(model: PreTrainedModel, key: str, token: int) -> None:
    """As ``Trainer`` did before it trained the adapter. Generation may stop at several tokens."""
    text = model.config.get_text_config()
    if token >= getattr(text, "vocab_size", 0):
        return
    for config in (text, model.config):
        known = getattr(config, key, None)
        if (config is text or known is not None) and token not in _as_list(known):
            setattr(config, key, token)
    if model.can_generate() and token not in (
        known := _as_list(getattr(model.generation_config, key))
    ):
        several = key == "eos_token_id" and known
        setattr(model.generation_config, key, [token, *known] if several else token)


def _as_list(tokens: Any) -> list[int]:
    return list(tokens) if isinstance(tokens, list | tuple) else [] if tokens is None else [tokens]
