"""The record of its base model and of its sibling adapters that a saved adapter carries.

The record is a part of ``adapter_config.json``, so that no tool can replace one without the other.
It is kept in ``auto_mapping``, whose unknown keys peft ignores. The fields of these dataclasses are
the keys in that file.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loadstone.base.errors import CheckpointError, OptionError, without_secrets
from loadstone.base.quantization import Quantization
from loadstone.base.request import Lora, parse_dtype
from loadstone.sources.pending import ADAPTER_CONFIG

ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
#: The files in which LLaVA, LongLoRA and similar trainers save the other weights that they train.
EXTRA_WEIGHTS = re.compile(
    r"(non_lora_trainables|non_lora_state_dict|trainable_params|mm_projector)\.(safetensors|bin|pt)"
)
#: This key is set if peft alone would build another base, because peft warns of unknown keys.
NOTICE_KEY = "only_loadstone_rebuilds_the_base"

_KEY = "loadstone"
_VERSION = 1
# These config fields name code to import or to download, or describe the source's own files.
_UNSAFE_FIELDS = re.compile(
    r"_implementation|auto_map|trust_remote_code|name_or_path|quantization_config"
    r"|transformers_weights|distributed_config"
)


@dataclass(frozen=True)
class AdapterRef:
    """Where a saved adapter is.

    Attributes:
        digest: tells it from another that was saved in its place.
        dequantized: whether its base is rounded as it records, and dequantized, before the merge.
    """

    source: str
    revision: str | None = None
    subfolder: str | None = None
    weight: float = 1.0
    digest: str | None = None
    dequantized: bool = False

    @property
    def lora(self) -> Lora:
        return Lora(
            self.source, weight=self.weight, revision=self.revision, subfolder=self.subfolder
        )

    @property
    def folder(self) -> Path:
        path = Path(os.path.realpath(self.source))
        return path.parent if path.name in ADAPTER_WEIGHTS else path

    @property
    def backup_folder(self) -> Path:
        """Where the adapter is kept once another one has been saved over it."""
        return self.folder / ".merged" / str(self.digest)


#: Stands in a record for calibration data other than ``"self"``, which is not recorded.
OWN_DATA = "own data"


@dataclass(frozen=True)
class BaseRecord:
    """How to load a base model again. Most fields are the options of `load`.

    Attributes:
        config: overrides of the source's config, or with `whole_config` all of its fields.
        custom_class: the name of a class that is not in transformers, which the caller must pass.
        custom_kwargs: the names of the `model_kwargs` that cannot be recorded, and must be passed.
        root: the working directory, if the source was within it.
        samples: a few values of the source, which reveal another model in its place.
        merged_samples: the same values after the `merged` adapters were merged in.
        merged: the adapters that were merged in, in rounds that each build on the one before.
        carried: the tensors that the source lacks, so that the adapter must carry them.
        packed_targets: the single matrices that were low-bit under ``target_parameters``.
        changed: the settings that make it a different model from the one that peft would load.
    """

    source: str | None = None
    revision: str | None = None
    subfolder: str | None = None
    variant: str | None = None
    layout: str | None = None
    key_mapping: Mapping[str, str] | None = None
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
    dequantize: bool | tuple[str, ...] = False
    merged: tuple[tuple[AdapterRef, ...], ...] = ()
    carried: tuple[str, ...] = ()
    packed_targets: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()


@dataclass(frozen=True)
class AdapterStatus:
    """A model's adapters in their order, and which of them are active and which train."""

    names: tuple[str, ...]
    active: tuple[str, ...]
    trainable: tuple[str, ...]


@dataclass(frozen=True)
class AdapterRecord:
    name: str
    base: BaseRecord
    status: AdapterStatus


def adapter_folder(folder: Path, name: str) -> Path:
    """Where peft puts the adapter of this name when it saves a model to `folder`."""
    return folder if name == "default" else folder / name


def sanitize(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Config fields without secrets, and without those that could make anything run."""

    def plain(value: Any) -> Any:
        if hasattr(value, "to_dict"):
            value = value.to_dict()
        if isinstance(value, Mapping):
            return sanitize(value)
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if value is None or isinstance(value, int | float):
            return value
        text = value if isinstance(value, str) else str(value).removeprefix("torch.")
        return without_secrets(text)

    # A label may be a URL, of which every part matters.
    return {
        str(key): {str(k): v for k, v in value.items()}
        if key == "id2label" and isinstance(value, Mapping)
        else plain(value)
        for key, value in fields.items()
        if not _UNSAFE_FIELDS.search(str(key))
    }


def is_recordable(argument: object) -> bool:
    """Whether an argument of a class is a number or a word, and so cannot name a file or code."""
    is_word = isinstance(argument, str) and re.fullmatch(r"[\w-]{0,64}", argument)
    return bool(is_word) or isinstance(argument, int | float | None)


def with_record(
    raw: Mapping[str, Any], name: str, base: BaseRecord, status: AdapterStatus
) -> dict[str, Any]:
    """The contents of an ``adapter_config.json``, with this record in place of any other."""
    fields, defaults = dataclasses.asdict(base), dataclasses.asdict(BaseRecord())
    result = {key: value for key, value in raw.items() if key != NOTICE_KEY}
    # Only peft's own fields hold these two, so that a user who moves the base edits one place.
    result.update(base_model_name_or_path=fields.pop("source"), revision=fields.pop("revision"))
    written = {
        "version": _VERSION,
        "name": name,
        "base": {key: value for key, value in fields.items() if value != defaults[key]},
        "adapters": dataclasses.asdict(status),
    }
    result["auto_mapping"] = {**(raw.get("auto_mapping") or {}), _KEY: written}
    if base.changed:
        result[NOTICE_KEY] = True
    return result


def read_peft_base(raw: Mapping[str, Any]) -> BaseRecord:
    """The base as far as peft's own fields describe it."""
    mapping = raw.get("auto_mapping")
    model_class = mapping.get("base_model_class") if isinstance(mapping, dict) else None
    values = raw.get("base_model_name_or_path"), raw.get("revision"), model_class
    source, revision, model_class = (x if isinstance(x, str) and x else None for x in values)
    return BaseRecord(source, revision, model_class=model_class)


def read_record(raw: Mapping[str, Any], where: str) -> AdapterRecord | None:
    mapping = raw.get("auto_mapping")
    if not isinstance(mapping, dict) or _KEY not in mapping:
        return None
    try:
        written = _expect(dict, mapping[_KEY])
        if _expect(int, written["version"]) > _VERSION:
            raise CheckpointError(f"{where} was saved by a newer Loadstone. Upgrade to load it.")
        named, adapters = read_peft_base(raw), _expect(dict, written["adapters"])
        fields = {
            key: _PARSERS[key](value) for key, value in _expect(dict, written["base"]).items()
        }
        status = AdapterStatus(**{key: _adapter_names(value) for key, value in adapters.items()})
        name = _expect(str, written["name"])
        if not {name, *status.active, *status.trainable} <= set(status.names):
            raise ValueError("it names an adapter that it does not list")
        return AdapterRecord(
            name, _relocate(BaseRecord(named.source, named.revision, **fields)), status
        )
    except (KeyError, TypeError, ValueError, OptionError) as error:
        raise CheckpointError(
            f"The record of the base in the {ADAPTER_CONFIG} of {where} is damaged: {error!r}. "
            f"Copy the adapter again, or remove {_KEY!r} from its auto_mapping and give the base "
            "yourself."
        ) from error


def _relocate(base: BaseRecord) -> BaseRecord:
    """If the project's folder has moved, find the sources that moved with it."""

    def relocate(source: str) -> str:
        if base.root is None or os.path.lexists(source) or not os.path.isabs(source):  # noqa: PTH117
            return source
        with suppress(ValueError):  # The source is on another drive.
            if os.path.lexists(here := os.path.abspath(os.path.relpath(source, base.root))):  # noqa: PTH100
                return here
        return source

    merged = tuple(
        tuple(dataclasses.replace(each, source=relocate(each.source)) for each in together)
        for together in base.merged
    )
    return dataclasses.replace(base, source=base.source and relocate(base.source), merged=merged)


def _expect(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r} has the wrong type")
    return value


def _text(value: Any) -> str:
    return str(_expect(str, value))


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, _expect(list, value)))


def _adapter_names(value: Any) -> tuple[str, ...]:
    """An adapter's name is also that of a subfolder, and of a module, which has no dot."""
    names = _texts(value)
    if len(set(names)) < len(names) or any(not n or re.search(r"[.\\:\0]|^/", n) for n in names):
        raise ValueError(f"{value!r} are not names of adapters")
    return names


def _arguments(value: Any) -> dict[str, Any]:
    if not all(map(is_recordable, (arguments := sanitize(_expect(dict, value))).values())):
        raise ValueError(f"{value!r} are not all numbers and words")
    return arguments


def _quantization(value: Any) -> Quantization:
    """A record must not name a file to read."""
    if _expect(dict, value).get("calibration") not in (None, "self", OWN_DATA):
        raise ValueError(f"{value['calibration']!r} is no calibration")
    return Quantization(**value)


def _samples(value: Any) -> dict[str, list[float]]:
    return {
        name: [float(x) for x in _expect(list, each)] for name, each in _expect(dict, value).items()
    }


def _ref(fields: Any) -> AdapterRef:
    merged = AdapterRef(**_expect(dict, fields))
    for value in (merged.revision, merged.subfolder):
        _expect(str | None, value)
    if merged.digest is not None and not _text(merged.digest).isalnum():
        raise ValueError(f"{merged.digest!r} is no digest")
    _expect(bool, merged.dequantized)
    _text(merged.lora.source)
    return merged


_PARSERS: Mapping[str, Callable[[Any], Any]] = {
    "subfolder": _text,
    "variant": _text,
    "layout": _text,
    "key_mapping": lambda value: {key: _text(each) for key, each in _expect(dict, value).items()},
    "checkpoint_sharding": _text,
    "weights": lambda value: _expect(bool, value),
    "model_class": _text,
    "custom_class": _text,
    "model_kwargs": _arguments,
    "custom_kwargs": _texts,
    "root": _text,
    "samples": _samples,
    "merged_samples": _samples,
    "config": lambda value: sanitize(_expect(dict, value)),
    "whole_config": lambda value: _expect(bool, value),
    "dtype": lambda value: parse_dtype(_text(value)) and value,
    "quantize": _quantization,
    "dequantize": lambda value: value is True or _texts(value),
    "merged": lambda value: tuple(tuple(map(_ref, _expect(list, x))) for x in _expect(list, value)),
    "carried": _texts,
    "packed_targets": _texts,
    "changed": _texts,
}
