"""What a saved adapter says of its base and of the adapters beside it, beyond peft's own fields.

The record lies in ``adapter_config.json``, so that no tool can replace the one and leave the other.
Its place there is ``auto_mapping``, a dict in which peft passes over the keys that it does not use.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from loadstone.base.errors import CheckpointError, OptionError, without_secrets
from loadstone.base.request import Lora, Quantization, parse_dtype

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
#: Set where peft alone would build another base. peft warns of a field that it does not know.
NOTICE = "only_loadstone_rebuilds_the_base"

_KEY = "loadstone"
_VERSION = 1
# These name code to import or to download, or describe the files that the config came with.
_NEVER = re.compile(
    r"_implementation|auto_map|trust_remote_code|name_or_path|quantization_config"
    r"|transformers_weights|distributed_config"
)


@dataclass(frozen=True)
class Merged:
    """An adapter in a base. `digest` tells it from another that was saved in its place."""

    source: str
    revision: str | None = None
    subfolder: str | None = None
    weight: float = 1.0
    digest: str | None = None

    @property
    def lora(self) -> Lora:
        return Lora(
            self.source, weight=self.weight, revision=self.revision, subfolder=self.subfolder
        )


@dataclass(frozen=True)
class Base:
    """How to load a model again. Most fields are the options of `load`.

    Attributes:
        config: overrides, or with `whole_config` all the fields.
        custom_class: the name of a class that is not in transformers, which only a caller can give.
        custom_kwargs: the names of further arguments of the class, which only a caller can give.
        root: the working directory, if the source lay within it.
        samples: a few values of the source, by which another model in its place is noticed.
        merged_samples: the same, once the adapters were merged in.
        merged: the adapters that were merged in, as rounds that each saw the result of the last.
        carried: the tensors that no source has, so that the adapter must bring them.
        changed: which of all this makes it another model than peft would load from the source.
    """

    source: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    layout: str | None = None
    checkpoint_sharding: str | None = None
    weights: bool = True
    model_class: str | None = None
    custom_class: str | None = None
    model_kwargs: Mapping[str, Any] = field(default_factory=dict)
    custom_kwargs: tuple[str, ...] = ()
    root: str | None = None
    samples: Mapping[str, Sequence[float]] = field(default_factory=dict)
    merged_samples: Mapping[str, Sequence[float]] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    whole_config: bool = False
    dtype: str | None = None
    quantize: Quantization | None = None
    merged: tuple[tuple[Merged, ...], ...] = ()
    carried: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()


@dataclass(frozen=True)
class Selection:
    """A model's adapters in their order, and which of them are active and which train."""

    names: tuple[str, ...]
    active: tuple[str, ...]
    trainable: tuple[str, ...]


@dataclass(frozen=True)
class Record:
    name: str
    base: Base
    selection: Selection


def as_data(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Config fields without secrets, and without those that could make anything run."""

    def plain(value: Any) -> Any:
        if hasattr(value, "to_dict"):
            value = value.to_dict()
        if isinstance(value, Mapping):
            return as_data(value)
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if value is None or isinstance(value, int | float):
            return value
        return without_secrets(
            value if isinstance(value, str) else str(value).removeprefix("torch.")
        )

    # A label may be a URL, of which every part matters.
    return {
        str(key): {str(k): v for k, v in value.items()}
        if key == "id2label" and isinstance(value, Mapping)
        else plain(value)
        for key, value in fields.items()
        if not _NEVER.search(str(key))
    }


def is_recordable(argument: object) -> bool:
    """Whether an argument of a class is a number or a word, and so cannot name a file or code."""
    is_word = isinstance(argument, str) and re.fullmatch(r"[\w-]{0,64}", argument)
    return bool(is_word) or isinstance(argument, int | float | None)


def with_record(raw: Mapping[str, Any], record: Record) -> dict[str, Any]:
    """The contents of an ``adapter_config.json``, with this record in place of any other."""
    base, blank = dataclasses.asdict(record.base), dataclasses.asdict(Base())
    # peft's own fields hold these two, so that a user who moves the base edits one place.
    result = {
        **raw,
        "base_model_name_or_path": base.pop("source"),
        "revision": base.pop("revision"),
    }
    written = {
        "version": _VERSION,
        "name": record.name,
        "base": {key: value for key, value in base.items() if value != blank[key]},
        "adapters": dataclasses.asdict(record.selection),
    }
    result["auto_mapping"] = {**(raw.get("auto_mapping") or {}), _KEY: written}
    result.pop(NOTICE, None)
    return result | ({NOTICE: True} if record.base.changed else {})


def named_base(raw: Mapping[str, Any]) -> Base:
    """The base as far as peft's own fields tell it."""
    source, revision = raw.get("base_model_name_or_path"), raw.get("revision")
    mapping = raw.get("auto_mapping")
    kind = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    source, revision, kind = (
        x if isinstance(x, str) and x else None for x in (source, revision, kind)
    )
    return Base(source, revision, model_class=kind)


def record_in(raw: Mapping[str, Any], where: str) -> Record | None:
    mapping = raw.get("auto_mapping")
    if not isinstance(mapping, dict) or _KEY not in mapping:
        return None
    try:
        written = _of(dict, mapping[_KEY])
        if _of(int, written["version"]) > _VERSION:
            raise CheckpointError(f"{where} was saved by a newer Loadstone. Upgrade to load it.")
        named, adapters = named_base(raw), _of(dict, written["adapters"])
        fields = {key: _FIELDS[key](value) for key, value in _of(dict, written["base"]).items()}
        selection = Selection(**{key: _names(value) for key, value in adapters.items()})
        name = _of(str, written["name"])
        if not {name, *selection.active, *selection.trainable} <= set(selection.names):
            raise ValueError("it names an adapter that it does not list")
        return Record(name, _relocated(Base(named.source, named.revision, **fields)), selection)
    except (KeyError, TypeError, ValueError, OptionError) as error:
        raise CheckpointError(
            f"The record of the base in the {CONFIG} of {where} is damaged: {error!r}. Copy the "
            f"adapter again, or remove {_KEY!r} from its auto_mapping and give the base yourself."
        ) from error


def _relocated(base: Base) -> Base:
    """If a project's folder has moved, paths that were relative to it are so again."""

    def moved(source: str) -> str:
        if base.root is None or os.path.lexists(source) or not os.path.isabs(source):  # noqa: PTH117
            return source
        with suppress(ValueError):  # On another drive.
            if os.path.lexists(here := os.path.abspath(os.path.relpath(source, base.root))):  # noqa: PTH100
                return here
        return source

    merged = tuple(
        tuple(dataclasses.replace(each, source=moved(each.source)) for each in together)
        for together in base.merged
    )
    return dataclasses.replace(base, source=base.source and moved(base.source), merged=merged)


def _of(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r} has the wrong type")
    return value


def _text(value: Any) -> str:
    return str(_of(str, value))


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, _of(list, value)))


def _names(value: Any) -> tuple[str, ...]:
    """Adapters' names are those of subfolders, and of modules, which have no dot."""
    names = _texts(value)
    if len(set(names)) < len(names) or any(not n or re.search(r"[.\\:\0]|^/", n) for n in names):
        raise ValueError(f"{value!r} are not names of adapters")
    return names


def _arguments(value: Any) -> dict[str, Any]:
    if not all(map(is_recordable, (arguments := as_data(_of(dict, value))).values())):
        raise ValueError(f"{value!r} are not all numbers and words")
    return arguments


def _samples(value: Any) -> dict[str, list[float]]:
    return {name: [float(x) for x in _of(list, each)] for name, each in _of(dict, value).items()}


def _merged(fields: Any) -> Merged:
    merged = Merged(**_of(dict, fields))
    for value in (merged.revision, merged.subfolder):
        _of(str | None, value)
    if merged.digest is not None and not _text(merged.digest).isalnum():
        raise ValueError(f"{merged.digest!r} is no digest")
    _text(merged.lora.source)
    return merged


_FIELDS: Mapping[str, Callable[[Any], Any]] = {
    "subfolder": _text,
    "layout": _text,
    "checkpoint_sharding": _text,
    "weights": lambda value: _of(bool, value),
    "model_class": _text,
    "custom_class": _text,
    "model_kwargs": _arguments,
    "custom_kwargs": _texts,
    "root": _text,
    "samples": _samples,
    "merged_samples": _samples,
    "config": lambda value: as_data(_of(dict, value)),
    "whole_config": lambda value: _of(bool, value),
    "dtype": lambda value: parse_dtype(_text(value)) and value,
    "quantize": lambda value: Quantization(**_of(dict, value)),
    "merged": lambda value: tuple(tuple(map(_merged, _of(list, x))) for x in _of(list, value)),
    "carried": _texts,
    "changed": _texts,
}
