"""From an ``adapter_config.json`` to peft's config object."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from loadstone.base.errors import CheckpointError, warn
from loadstone.lora.record import CONFIG, NOTICE

_BEFORE_VERSIONS = "0.0.0"


def parse_config(raw: Mapping[str, Any], where: str) -> Any:
    import peft

    kinds = {str(kind.value): cls for kind, cls in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    method = raw.get("peft_type")
    if not isinstance(method, str) or method not in kinds:
        raise CheckpointError(
            f"{where} has the peft_type {method!r}, which peft {peft.__version__} does not know."
        )
    known = {field.name for field in dataclasses.fields(kinds[method]) if field.init}
    # merge_weights, from the first peft releases, said when to merge and not what to compute.
    harmless = {*known, "merge_weights", NOTICE}
    if set_here := sorted(k for k, v in raw.items() if v and k not in harmless):
        warn(
            f"{where} sets {', '.join(set_here)}, which peft {peft.__version__} does not know. "
            "That is ignored, so the adapter may not act as it was trained to. Upgrade peft."
        )
    if wrong := next((k for k in raw if k in known and _misread(k, raw[k], kinds[method])), None):
        raise CheckpointError(f"The {CONFIG} of {where} is not valid: {wrong} is {raw[wrong]!r}.")
    # peft corrects what older releases saved, and would take a config with no version for its own.
    fields = {**raw, "peft_version": raw.get("peft_version") or _BEFORE_VERSIONS}
    fields = {k: v for k, v in fields.items() if k in known - {"runtime_config", "auto_mapping"}}
    try:
        return kinds[method](**kinds[method].check_kwargs(**fields))
    except Exception as error:
        raise CheckpointError(f"The {CONFIG} of {where} is not valid: {error}") from error


def _misread(key: str, value: Any, kind: Any) -> bool:
    """Whether peft would take a value for something else, as it takes "false" for true."""

    def is_number(each: object) -> bool:
        return isinstance(each, int | float) and math.isfinite(each)

    def are_indices(each: object) -> bool:
        return isinstance(each, list) and all(isinstance(index, int) for index in each)

    if key in ("r", "lora_alpha") and value is not None:
        return not is_number(value)
    if key in ("rank_pattern", "alpha_pattern") and kind.__name__ == "LoraConfig":
        return not isinstance(value, dict) or not all(map(is_number, value.values()))
    if key == "trainable_token_indices" and value is not None:
        return not all(map(are_indices, value.values() if isinstance(value, dict) else [value]))
    is_flag = kind.__dataclass_fields__[key].type in (bool, "bool")
    return is_flag and value not in (True, False, None)
