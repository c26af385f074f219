"""One adapter of a load."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from loadstone.checkpoint import Checkpoint
from loadstone.lazy.tensor import as_lazy
from loadstone.lora.record import AdapterRecord, AdapterRef, BaseRecord

Tensors = Mapping[str, torch.Tensor]

_TASK_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_SAMPLED_TENSORS = 16


@dataclass(frozen=True)
class Adapter:
    """A peft config, and its saved tensors unless it is a new adapter.

    Attributes:
        name: its name in a ``PeftModel``, or "" until it is given one.
        extra_tensors: the trained weights from the files beside its own.
        base: the model that it was trained on.
        was_training: whether it was saved in training. It trains if attached, but may be merged.
        merge_round: if it is a part of another adapter's base, the round in which it is merged.
        base_chosen_by: who chose the source, if that is the base which this adapter names.
    """

    name: str
    config: Any
    checkpoint: Checkpoint | None = None
    weight: float = 1.0
    trainable: bool = True
    active: bool = True
    tensors: Tensors = field(default_factory=dict)
    extra_tensors: Tensors = field(default_factory=dict)
    ref: AdapterRef | None = None
    base: BaseRecord = field(default_factory=BaseRecord)
    record: AdapterRecord | None = None
    was_training: bool = False
    merge_round: int | None = None
    base_chosen_by: Literal["adapter", "caller"] | None = None

    @property
    def label(self) -> str:
        return f"the adapter {self.checkpoint.name}" if self.checkpoint else "the new adapter"

    @property
    def title(self) -> str:
        """The label, for the start of a sentence."""
        return f"T{self.label[1:]}"

    @property
    def trains(self) -> bool:
        return self.trainable or self.was_training

    @property
    def method(self) -> str:
        return str(getattr(self.config.peft_type, "value", self.config.peft_type))

    def digest(self) -> str:
        """A hash of the first rows of some tensors, which any training changes."""
        assert self.checkpoint is not None
        digest = hashlib.sha256(f"{getattr(self.config, 'lora_alpha', None)}".encode())
        names = sorted(self.checkpoint)
        # An odd stride samples both lora_A and lora_B, of which one may be frozen.
        for name in names[:: len(names) // _SAMPLED_TENSORS | 1]:
            tensor = self.checkpoint[name]
            row = as_lazy(tensor[:1] if tensor.ndim else tensor).read()
            digest.update(row.float().numpy().tobytes())
        return digest.hexdigest()[:32]


def task_class(adapters: Sequence[Adapter]) -> str | None:
    """The Auto class for the adapters' task, unless the base's own class will do."""
    tasks = (getattr(each.config.task_type, "value", each.config.task_type) for each in adapters)
    return next((_TASK_CLASSES[task] for task in tasks if task in _TASK_CLASSES), None)
