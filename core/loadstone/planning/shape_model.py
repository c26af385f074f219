"""The model that a plan would load, made of shape tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from loadstone.base.request import matches_glob
from loadstone.lowbit.encoding import Encoding, Fields, Packing
from loadstone.lowbit.module import make_low_bit
from loadstone.lowbit.packed import stored_bytes
from loadstone.model import bridge
from loadstone.model.shape_tensors import ShapeMode, ShapeTensor
from loadstone.model.slots import Slot, rebind
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job


def make_shape_model(inputs: LoadInputs, jobs: list[Job], split: bool) -> nn.Module:
    """Change the model of the inputs, and attach its adapters. Without `split`, tensors are whole.

    Low-bit modules are the real ones, so that they save for the backward pass what a load's do.
    """
    originals = [job.match.slots[0].get() for job in jobs]
    replacements = {}
    for job, original in zip(jobs, originals, strict=True):
        shape, slots = job.spec.shape if split else job.param.shape, job.match.slots
        if job.held is not None:
            _make_low_bit(job, shape)
            continue
        tensor: torch.Tensor = ShapeTensor.weight(shape, job.param.dtype)
        if not job.param.is_buffer:
            frozen = any(matches_glob(slot.name, inputs.request.freeze) for slot in slots)
            tensor = nn.Parameter(tensor, original.requires_grad and not frozen)
        replacements[id(original)] = tensor
        for slot in slots:
            slot.set(tensor)
    rebind(inputs.model, replacements)
    packed = {slot.module for job in jobs if job.held for slot in job.match.slots}
    bridge.mark_quantized(inputs.model, packed)
    if inputs.lora.change is None:
        return inputs.model
    with ShapeMode():
        return inputs.lora.change.apply(inputs.model) or inputs.model


def _make_low_bit(job: Job, shape: tuple[int, ...]) -> None:
    assert job.held is not None
    *stack, rows = (size for dim, size in enumerate(shape) if dim != job.param.column_dim)
    # A gathered weight is as large as the packing that the module computes with.
    row_bytes = stored_bytes(job.held.packing, ()) // max(job.held.packing.rows, 1)
    packing = _ShapeEncoding(row_bytes, shape[job.param.column_dim]).canonical(rows, 0)
    held = dataclasses.replace(job.held, packing=packing, stack=tuple(stack))
    stored = nn.Parameter(ShapeTensor.weight((*stack, rows, row_bytes), torch.uint8), False)
    for slot in {slot.key: slot for slot in job.match.slots}.values():
        make_low_bit(slot.module, slot.attribute, held)
        Slot(slot.name, slot.module, f"{slot.attribute}_rows").set(stored)


@dataclass(frozen=True)
class _ShapeEncoding(Encoding):
    """Stands for any encoding, whose own code might call a native kernel on memory that is not."""

    row_bytes: int
    columns: int

    @property
    def name(self) -> str:
        return "shapes"

    @property
    def column_unit(self) -> int:
        return self.columns

    def encode(self, rows: torch.Tensor) -> Fields:
        return {"rows": rows.new_empty(len(rows), self.row_bytes, dtype=torch.uint8)}

    def decode(self, fields: Fields) -> torch.Tensor:
        """Real decoding works on small blocks, so the result takes no memory."""
        return fields["rows"][:1, :1].float().expand(len(fields["rows"]), self.columns)

    def cut(self, fields: Fields, start: int, stop: int) -> Fields:
        return fields

    def canonical(self, rows: int, columns: int) -> Packing:
        return _ShapePacking(self, rows, self.columns)


@dataclass(frozen=True)
class _ShapePacking(Packing):
    """A kernel that makes nothing but its result."""

    encoding: _ShapeEncoding

    @property
    def row_unit(self) -> int:
        return max(self.rows, 1)

    def specs(self) -> Mapping[str, tuple[tuple[int, ...], torch.dtype]]:
        return {"rows": ((self.rows, self.encoding.row_bytes), torch.uint8)}

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        stored["rows"][start : start + len(fields["rows"])] = fields["rows"]

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        return {"rows": stored["rows"][start:stop]}

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        return _product(inputs, self.rows)

    def transposed_linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        return _product(inputs, self.columns)

    def grouped_linear(
        self,
        stored: Fields,
        inputs: torch.Tensor,
        ends: torch.Tensor,
        transposed: bool,
        may_round: bool,
    ) -> torch.Tensor:
        return _product(inputs, self.rows if transposed else self.columns)


def _product(inputs: torch.Tensor, width: int) -> torch.Tensor:
    """Unlike an empty tensor, this is known to depend on the inputs."""
    return inputs[:, :1].expand(len(inputs), width).clone(memory_format=torch.contiguous_format)
