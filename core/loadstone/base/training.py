"""The training step that `loadstone.plan` estimates."""

from __future__ import annotations

from dataclasses import dataclass

from loadstone.base.checks import expect, expect_count
from loadstone.base.units import dtype_name

OPTIMIZERS = ("adamw_torch_fused", "adamw_torch", "adamw_8bit", "adafactor", "sgd")


@dataclass(frozen=True, kw_only=True)
class Training:
    """One rank's training step.

    Attributes:
        batch_size: the sequences in one forward pass on one rank.
        sequence_length: the tokens of each.
        optimizer: as ``optim`` in transformers' ``TrainingArguments``.
        gradient_checkpointing: whether layers run again in the backward pass.
        gradient_accumulation: whether a step has several batches, so that gradients stay in memory
            during the forward pass.
        autocast: ``"bfloat16"`` or ``"float16"`` for mixed precision.
    """

    batch_size: int = 1
    sequence_length: int = 1024
    optimizer: str = "adamw_torch_fused"
    gradient_checkpointing: bool = False
    gradient_accumulation: bool = False
    autocast: str | None = None

    def __post_init__(self) -> None:
        expect_count("batch_size", self.batch_size, 1)
        expect_count("sequence_length", self.sequence_length, 1)
        known = self.optimizer in OPTIMIZERS
        expect("optimizer", self.optimizer, known, f"one of {', '.join(OPTIMIZERS)}")
        for option in ("gradient_checkpointing", "gradient_accumulation"):
            value = getattr(self, option)
            expect(option, value, isinstance(value, bool), "True or False")
        if self.autocast is not None:
            name = dtype_name(self.autocast)
            name = {"bf16": "bfloat16", "fp16": "float16"}.get(name, name)
            valid = name in ("bfloat16", "float16")
            expect("autocast", self.autocast, valid, "bfloat16, float16 or None")
            object.__setattr__(self, "autocast", name)
