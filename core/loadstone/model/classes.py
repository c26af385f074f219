"""The model classes that an option, a config or an Auto class leads to."""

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


def resolve_class(requested: type[Any] | str | None) -> type[Any] | None:
    """The ``model_class`` option as a class, which may be an Auto class."""
    if requested is None:
        return None
    cls = getattr(transformers, requested, None) if isinstance(requested, str) else requested
    if not isinstance(cls, type) or not (issubclass(cls, nn.Module) or bridge.is_auto_class(cls)):
        hint = did_you_mean(requested, dir(transformers)) if isinstance(requested, str) else ""
        raise OptionError(f"model_class={requested!r} is neither a model nor an Auto class.{hint}")
    return cls


def from_auto(auto: type[Any], config: PreTrainedConfig) -> type[PreTrainedModel]:
    cls = bridge.class_from_auto(auto, config)
    if cls is None:
        tasks = ", ".join(task_classes(config)) or "none"
        raise OptionError(
            f"{auto.__name__} has no class for a {config.model_type!r} model. "
            f"The Auto classes that do: {tasks}."
        )
    return cls


def task_classes(config: PreTrainedConfig) -> dict[str, type[PreTrainedModel]]:
    """The classes for a config, by the name of their Auto class."""
    tasks = (*LANGUAGE_TASKS, *_OTHER_TASKS)
    found = {task: bridge.class_from_auto(getattr(transformers, task), config) for task in tasks}
    return {task: cls for task, cls in found.items() if cls is not None}


def saved_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class that the config says it was saved from, if transformers has it."""
    names = config.architectures or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"The architectures of {config.name_or_path} must be class names.")
    for name in names:
        cls = getattr(transformers, name, None)
        if isinstance(cls, type) and issubclass(cls, PreTrainedModel):
            return cls
    if names and not type(config).__module__.startswith("transformers."):
        return next((c for c in task_classes(config).values() if c.__name__ in names), None)
    return None


def head_modules(model: nn.Module) -> set[nn.Module]:
    """The output projection, and what a task class puts on top of the models within it."""
    if not isinstance(model, PreTrainedModel):
        return set()
    heads = {head for head in [model.get_output_embeddings()] if isinstance(head, nn.Module)}
    subtrees = [list(child.modules()) for child in model.children()]
    outer = [tree for tree in subtrees if not any(isinstance(m, PreTrainedModel) for m in tree)]
    is_task = model.base_model is not model or re.search("For|With", type(model).__name__)
    if is_task and len(outer) < len(subtrees):
        heads.update([model], *outer)
    return heads
