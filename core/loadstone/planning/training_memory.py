"""What a training step needs on one rank, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

from loadstone.base.training import Training
from loadstone.base.units import format_bytes


@dataclass(frozen=True, kw_only=True)
class TrainingMemory:
    """Each part is given at its largest. They are not largest together, so the peak is no sum.

    Attributes:
        step: the step that was estimated.
        trainable_parameters: the number of values that this rank's optimizer updates.
        weight_bytes: the model with its adapters.
        optimizer_bytes: the optimizer's state.
        activation_bytes: all that the forward and backward passes make, with logits and loss.
        gathered_bytes: a strategy's gathered weights, unreduced gradients and buffers.
        offloaded_bytes: the weights, gradients and state that stay in the CPU's memory, and count
            in no other field.
        tensor_bytes: the most that tensors take at one time.
        overhead_bytes: on the CPU, an allowance for library code and a fragmented heap.
        peak_bytes: the sum of those two.
    """

    step: Training
    trainable_parameters: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    gathered_bytes: int
    offloaded_bytes: int
    tensor_bytes: int
    overhead_bytes: int
    peak_bytes: int

    def describe(self) -> list[tuple[str, str]]:
        step = self.step
        settings = [
            f"batches of {step.batch_size} x {step.sequence_length} tokens",
            step.optimizer,
            "gradient checkpointing" * step.gradient_checkpointing,
            "gradient accumulation" * step.gradient_accumulation,
            f"autocast to {step.autocast}" if step.autocast else "",
        ]
        peak = " of tensors at one time. Leave room for the device's context and allocator."
        if self.overhead_bytes:
            tensors, overhead = format_bytes(self.tensor_bytes), format_bytes(self.overhead_bytes)
            peak = f": {tensors} of tensors at one time + {overhead} of overhead"
        parts = [
            ("Weights", self.weight_bytes, ""),
            ("Gradients", self.gradient_bytes, f" for {self.trainable_parameters:,} parameters"),
            ("Optimizer", self.optimizer_bytes, ""),
            ("Activations", self.activation_bytes, " at most, with the logits and the loss"),
            ("Gathered", self.gathered_bytes, " at most"),
            ("Offloaded", self.offloaded_bytes, " in the CPU's memory"),
            ("Peak", self.peak_bytes, peak),
        ]
        lines = [(label, format_bytes(count) + text) for label, count, text in parts if count]
        return [("Training", ", ".join(filter(None, settings))), *lines]
