"""Which class to build."""

from __future__ import annotations

import re
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.base.errors import CheckpointError, OptionError, did_you_mean
from loadstone.model import bridge

# When several of these fit a checkpoint equally, the earlier is the one that people mean.
LANGUAGE_TASKS = (
    "AutoModelForSeq2SeqLM",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForMaskedLM",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForPreTraining",
)
_OTHER_TASKS = (
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
    "AutoModelForQuestionAnswering",
    "AutoModelForMultipleChoice",
    "AutoModelForNextSentencePrediction",
    "AutoModelForImageClassification",
    "AutoModelForAudioClassification",
    "AutoModelForCTC",
    "AutoModel",
)


def named_class(asked: type[Any] | str | None) -> type[Any] | None:
    """The ``model_class`` option as a class, which may be an Auto class."""
    if asked is None:
        return None
    kind = getattr(transformers, asked, None) if isinstance(asked, str) else asked
    if not isinstance(kind, type) or not (
        issubclass(kind, nn.Module) or bridge.is_auto_class(kind)
    ):
        hint = did_you_mean(asked, dir(transformers)) if isinstance(asked, str) else ""
        raise OptionError(f"model_class={asked!r} is neither a model nor an Auto class.{hint}")
    return kind


def from_auto(auto: type[Any], config: PreTrainedConfig) -> type[PreTrainedModel]:
    kind = bridge.class_from_auto(auto, config)
    if kind is None:
        tasks = ", ".join(task_classes(config)) or "none"
        raise OptionError(
            f"{auto.__name__} has no class for a {config.model_type!r} model. "
            f"The Auto classes that do: {tasks}."
        )
    return kind


def task_classes(config: PreTrainedConfig) -> dict[str, type[PreTrainedModel]]:
    """The classes for a config, by the name of their Auto class."""
    tasks = (*LANGUAGE_TASKS, *_OTHER_TASKS)
    found = {task: bridge.class_from_auto(getattr(transformers, task), config) for task in tasks}
    return {task: kind for task, kind in found.items() if kind is not None}


def saved_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class that the config says it was saved from, if transformers has it."""
    names = config.architectures or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"The architectures of {config.name_or_path} must be class names.")
    for name in names:
        kind = getattr(transformers, name, None)
        if isinstance(kind, type) and issubclass(kind, PreTrainedModel):
            return kind
    if names and not type(config).__module__.startswith("transformers."):
        return next((k for k in task_classes(config).values() if k.__name__ in names), None)
    return None


def head_modules(model: nn.Module) -> set[nn.Module]:
    """The output projection, and what a task class puts on top of the models within it."""
    if not isinstance(model, PreTrainedModel):
        return set()
    heads = {head for head in [model.get_output_embeddings()] if isinstance(head, nn.Module)}
    parts = [list(child.modules()) for child in model.children()]
    outer = [p for p in parts if not any(isinstance(module, PreTrainedModel) for module in p)]
    is_task = model.base_model is not model or re.search("For|With", type(model).__name__)
    if is_task and len(outer) < len(parts):
        heads.update([model], *outer)
    return heads
