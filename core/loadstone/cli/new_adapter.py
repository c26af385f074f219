"""A new adapter as ``--lora`` describes it: ``r=16,target_modules=q_proj,v_proj``."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from loadstone.base.errors import OptionError, did_you_mean

_KEY = re.compile(r"(?:^|,)\s*(\w+)=")
_LISTS = ("target_modules", "target_parameters", "exclude_modules", "modules_to_save")


def describes_adapter(text: str) -> bool:
    """A folder that is named like a description, as a sweep's may be, is a saved adapter."""
    return text.lstrip().startswith("{") or bool(_KEY.match(text) and not Path(text).is_dir())


def parse_adapter(text: str) -> Any:
    """A ``LoraConfig`` from its fields, as pairs or in JSON. By default it targets all-linear."""
    import peft

    try:
        fields = json.loads(text) if text.lstrip().startswith("{") else _parse_pairs(text)
    except ValueError as error:
        raise OptionError(f"--lora is not valid JSON: {error}.") from error
    known = [field.name for field in dataclasses.fields(peft.LoraConfig) if field.init]
    for key in (key for key in fields if key not in known):
        hint = did_you_mean(key, known) or " The rank is r, and the targets are target_modules."
        raise OptionError(f"--lora has {key!r}, which is no field of peft's LoraConfig.{hint}")
    if "target_parameters" not in fields:
        fields.setdefault("target_modules", "all-linear")
    try:
        return peft.LoraConfig(**fields)
    except (TypeError, ValueError) as error:
        raise OptionError(f"peft refuses --lora {text}: {error}") from error


def _parse_pairs(text: str) -> dict[str, Any]:
    parts = _KEY.split(text)[1:]
    return {key: _parse_value(key, each) for key, each in zip(parts[::2], parts[1::2], strict=True)}


def _parse_value(key: str, text: str) -> Any:
    if key in _LISTS and text != "all-linear":
        return [name.strip() for name in text.split(",")]
    try:
        return json.loads(text.lower())
    except ValueError:
        return text
