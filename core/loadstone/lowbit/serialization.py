"""An encoding as JSON: the name of its class, and its dataclass fields.

The JSON comes from a checkpoint, so it can name only classes that are harmless to make: encodings,
`Scales`, and the dataclasses and enums of the encoding's own module.
"""

from __future__ import annotations

import base64
import dataclasses
import enum
import functools
import importlib
import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch

from loadstone.base.errors import CheckpointError, LoadstoneError
from loadstone.base.units import dtype_name
from loadstone.lowbit.encoding import Encoding
from loadstone.lowbit.scales import Scales


def encoding_to_json(encoding: Encoding) -> dict[str, Any]:
    """Raises `LoadstoneError` if `encoding_from_json` would not give the same encoding back."""
    try:
        hash(encoding)
        data: dict[str, Any] = json.loads(json.dumps(_to_json(encoding), allow_nan=False))
        if _build(type(encoding), data["fields"], type(encoding).__module__) != encoding:
            raise ValueError("its fields do not make an equal encoding")
    except (CheckpointError, TypeError, ValueError) as error:
        raise LoadstoneError(
            f"{encoding.name} cannot be saved: {str(error).rstrip('.')}. An encoding must be a "
            "frozen dataclass of numbers, strings, bytes, dtypes and tuples, and of the "
            "dataclasses and enums of its own module."
        ) from error
    return data


def encoding_from_json(data: object) -> Encoding:
    """The encoding that a saved folder describes.

    Its class must be defined already, or be in the package of an installed plugin.

    Raises:
        CheckpointError: the description is damaged, or its plugin is missing.
    """
    try:
        encoding = _from_json(data, None)
        if not isinstance(encoding, Encoding):
            raise TypeError("it names no class")
    except CheckpointError:
        raise
    except Exception as error:  # A plugin's class may raise anything at fields that are wrong.
        raise CheckpointError(f"The description of an encoding is damaged: {error}.") from error
    return encoding


def _class_name(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _to_json(value: object) -> Any:
    if isinstance(value, enum.Enum):
        return {"class": _class_name(type(value)), "member": value.name}
    if value is None or isinstance(value, int | float | str):
        return value
    if type(value) is tuple:
        return [_to_json(each) for each in value]
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        raise TypeError(f"a {type(value).__name__} has no form in JSON")
    fields = {f.name: _to_json(getattr(value, f.name)) for f in dataclasses.fields(value) if f.init}
    return {"class": _class_name(type(value)), "fields": fields}


def _from_json(data: object, module: str | None) -> Any:
    """`module` is that of the encoding which has this among its fields."""
    match data:
        case None | int() | float() | str():
            return data
        case list():
            return tuple(_from_json(each, module) for each in data)
        case {"dtype": str(name)} if isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        case {"base64": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"class": str(name), "member": str(member)}:
            if issubclass(kind := _find_class(name, module), enum.Enum):
                return kind[member]
        case {"class": str(name), "fields": dict(fields)}:
            if dataclasses.is_dataclass(kind := _find_class(name, module)):
                return _build(kind, fields, kind.__module__ if module is None else module)
    raise ValueError(f"{data!r:.80} is not a value that Loadstone writes")


def _build(kind: type, fields: dict[str, Any], module: str) -> Any:
    module = kind.__module__ if issubclass(kind, Encoding) else module
    return kind(**{key: _from_json(value, module) for key, value in fields.items()})


def _find_class(name: str, encodings_module: str | None) -> type:
    module, _, path = name.partition(":")
    if encodings_module is not None and name == _class_name(Scales):
        return Scales
    if module == encodings_module:
        with suppress(KeyError, TypeError):
            kind = functools.reduce(lambda at, n: vars(at)[n], path.split("."), sys.modules[module])
            if isinstance(kind, type) and _class_name(kind) == name:
                return kind
    if _find_encoding(name) is None and _belongs_to_a_plugin(module):
        with suppress(ImportError):
            importlib.import_module(module)
    if (found := _find_encoding(name)) is not None:
        return found
    package = module.partition(".")[0]
    remedy = (
        "Define that class before loading"
        if package == "__main__"
        else f"Install or upgrade the plugin that provides the package {package!r}"
    )
    raise CheckpointError(f"The encoding {name} is unknown. {remedy}.")


def _subclasses(kind: type[object]) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


def _find_encoding(name: str) -> type | None:
    """The newest class of this name, since a notebook may have defined it several times."""
    return {_class_name(kind): kind for kind in _subclasses(Encoding)}.get(name)


def _belongs_to_a_plugin(module: str) -> bool:
    """A plugin that is in use has been imported already, and one that is disabled has not."""
    package, *parts = module.split(".")
    if not all(part.isidentifier() and not part.startswith("__") for part in (package, *parts)):
        return False
    entries = metadata.entry_points(group="loadstone")
    return package in sys.modules and any(e.module.partition(".")[0] == package for e in entries)
