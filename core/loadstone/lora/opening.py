"""Opening the adapters that a request names. peft is imported only if there is one."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.checkpoint import Checkpoint
from loadstone.errors import CheckpointError, OptionError, warn, without_secrets
from loadstone.files.folder import Folder
from loadstone.files.opening import locate, open_located
from loadstone.plugins.manager import PluginManager
from loadstone.request import LoadRequest, Lora

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_FULL_WEIGHTS = ("model.safetensors", "model-", "pytorch_model", "consolidated")
_TASK_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


@dataclass(frozen=True)
class Adapter:
    """A peft config, and its saved tensors unless it is a new adapter."""

    name: str
    config: Any
    checkpoint: Checkpoint | None = None
    weight: float = 1.0
    trainable: bool = True

    @property
    def label(self) -> str:
        return f"the adapter {self.checkpoint.name}" if self.checkpoint else "the new adapter"

    @property
    def method(self) -> str:
        return str(getattr(self.config.peft_type, "value", self.config.peft_type))


def with_base(request: LoadRequest, place: Checkpoint | Folder) -> LoadRequest | None:
    """If the source is itself an adapter, a request for its base with that adapter on top."""
    if not isinstance(place, Folder) or _CONFIG not in place.names():
        return None
    if place.selected is not None and not set(place.selected) & set(_WEIGHTS):
        return None
    if place.selected is None and any(name.startswith(_FULL_WEIGHTS) for name in place.names()):
        if not request.loras:
            warn(f"{place.name} holds a model and an adapter. To apply that, pass it as lora=.")
        return None
    raw = place.json(_CONFIG) or {}
    base, revision = raw.get("base_model_name_or_path"), raw.get("revision")
    if not isinstance(base, str) or not base:
        raise CheckpointError(
            f"{place.name} is an adapter that names no base model. Give the base as the source, "
            "and this as lora=."
        )
    own = Lora(request.source, revision=request.revision, subfolder=request.subfolder)
    revision = revision if isinstance(revision, str) else None
    return dataclasses.replace(
        request.for_source(base), revision=revision, lora=(own, *request.loras)
    )


def open_adapters(request: LoadRequest, plugins: PluginManager) -> list[Adapter]:
    adapters = []
    for index, lora in enumerate(request.loras):
        name = f"adapter_{index}" if index else "default"
        if isinstance(lora, Lora):
            adapters.append(_open(lora, lora.name or name, request, plugins))
        else:
            adapters.append(Adapter(name, copy.deepcopy(lora)))
    if len({adapter.name for adapter in adapters}) < len(adapters):
        raise OptionError("Two adapters in lora= have the same name.")
    return adapters


def _open(lora: Lora, name: str, request: LoadRequest, plugins: PluginManager) -> Adapter:
    request = dataclasses.replace(request.for_lora(lora), weights=True)
    place, formats = locate(request, plugins)
    folder = place.answer
    raw = folder.json(_CONFIG)
    if raw is None or not isinstance(folder, Folder):
        raise CheckpointError(f"{without_secrets(lora.source)} has no {_CONFIG}: it is no adapter.")
    file = next((each for each in _WEIGHTS if each in folder.names()), None)
    if file is None and folder.selected is None:
        raise CheckpointError(f"{folder.name} has neither {' nor '.join(_WEIGHTS)}.")
    checkpoint = open_located(place, formats, request, file)
    if not checkpoint:
        raise CheckpointError(f"The adapter {folder.name} holds no tensors.")
    return Adapter(name, _parse(raw, folder.name), checkpoint, lora.weight, lora.trainable)


def _parse(raw: Mapping[str, Any], where: str) -> Any:
    import peft

    kinds = {str(kind.value): cls for kind, cls in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    method = raw.get("peft_type")
    if not isinstance(method, str) or method not in kinds:
        raise CheckpointError(
            f"{where} has the peft_type {method!r}, which peft {peft.__version__} does not know."
        )
    known = {field.name for field in dataclasses.fields(kinds[method]) if field.init}
    # merge_weights, from the first peft releases, said when to merge and not what to compute.
    if set_here := sorted(k for k, v in raw.items() if v and k not in {*known, "merge_weights"}):
        warn(
            f"{where} sets {', '.join(set_here)}, which peft {peft.__version__} does not know. "
            "That is ignored, so the adapter may not act as it was trained to. Upgrade peft."
        )
    if wrong := next((k for k in raw if k in known and _misread(k, raw[k], kinds[method])), None):
        raise CheckpointError(f"The {_CONFIG} of {where} is not valid: {wrong} is {raw[wrong]!r}.")
    try:
        return kinds[method](**{k: v for k, v in raw.items() if k in known - {"runtime_config"}})
    except Exception as error:
        raise CheckpointError(f"The {_CONFIG} of {where} is not valid: {error}") from error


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


def task_class(adapters: list[Adapter]) -> str | None:
    """The Auto class that the adapters were trained on, where a base's own class would not do."""
    tasks = (getattr(each.config.task_type, "value", each.config.task_type) for each in adapters)
    return next((_TASK_CLASSES[task] for task in tasks if task in _TASK_CLASSES), None)
