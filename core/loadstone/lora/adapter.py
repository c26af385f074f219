"""One adapter of a load."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from loadstone.checkpoint import Checkpoint
from loadstone.lazy.tensor import as_lazy
from loadstone.lora.record import Base, Merged, Record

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
        name: its name in a ``PeftModel``. Empty until it is given one, if it has none of its own.
        tensors: those of the adapter's own file.
        extras: trained weights from the files beside that one.
        place: where it can be found again.
        base: what it says of the model that it was trained on.
        was_training: whether it trains if it is attached, though merging it would lose nothing.
        round: for an adapter that is a part of another's base, when it is merged into that.
        names_base: whether the source is the base that it names, because it was the source itself
            (True) or by the caller's choice (False). None if the source is another.
    """

    name: str
    config: Any
    checkpoint: Checkpoint | None = None
    weight: float = 1.0
    trainable: bool = True
    active: bool = True
    tensors: Mapping[str, torch.Tensor] = field(default_factory=dict)
    extras: Mapping[str, torch.Tensor] = field(default_factory=dict)
    place: Merged | None = None
    base: Base = field(default_factory=Base)
    record: Record | None = None
    was_training: bool = False
    round: int | None = None
    names_base: bool | None = None

    @property
    def label(self) -> str:
        return f"the adapter {self.checkpoint.name}" if self.checkpoint else "the new adapter"

    @property
    def method(self) -> str:
        return str(getattr(self.config.peft_type, "value", self.config.peft_type))

    def digest(self) -> str:
        """Of the first rows of some tensors, since any training changes them all."""
        assert self.checkpoint is not None
        digest = hashlib.sha256(f"{getattr(self.config, 'lora_alpha', None)}".encode())
        names = sorted(self.checkpoint)
        # An odd step meets both matrices of a pair, of which one may be frozen.
        for name in names[:: len(names) // _SAMPLED_TENSORS | 1]:
            tensor = self.checkpoint[name]
            digest.update(
                as_lazy(tensor[:1] if tensor.ndim else tensor).read().float().numpy().tobytes()
            )
        return digest.hexdigest()[:32]


def task_class(adapters: Sequence[Adapter]) -> str | None:
    """The Auto class that the adapters were trained on, where a base's own class would not do."""
    tasks = (getattr(each.config.task_type, "value", each.config.task_type) for each in adapters)
    return next((_TASK_CLASSES[task] for task in tasks if task in _TASK_CLASSES), None)
