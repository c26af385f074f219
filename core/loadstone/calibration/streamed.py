"""A copy of a model that reads each matrix from its checkpoint whenever it is used.

Such a matrix is held like a low-bit weight whose codes are the numbers of its rows. Every way in
which a model multiplies by a weight, stacked experts included, then leads to one `Observer`. So
nothing here knows an architecture.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from loadstone.lazy.encoded import columns_last
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.reshape import Reshape
from loadstone.lazy.views import Take
from loadstone.lowbit.encoding import Encoding, Fields, Packing
from loadstone.lowbit.module import Held, LowBit, make_low_bit
from loadstone.lowbit.packed import Packed
from loadstone.model.slots import rebind, tied_slots
from loadstone.planning.calibration import is_streamed
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job


class Observer(Protocol):
    def forward(self, weight: Weight, matrix: int, inputs: torch.Tensor) -> torch.Tensor | None:
        """See a matrix's inputs. Returns its outputs, or None to have them computed."""

    def backward(self, weight: Weight, gradients: torch.Tensor) -> None:
        """See the gradients of a matrix's outputs."""


@dataclass(eq=False)
class Weight:
    """A matrix, or a stack of them, with one row for each output.

    Attributes:
        replaced: the values that stand in for some of the matrices, once those are rounded.
    """

    job: Job
    device: torch.device
    observer: Observer | None = None
    replaced: dict[int, Node] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.source = columns_last(self.job.match.source, self.job.param.column_dim)
        *stack, self.rows, self.columns = self.source.shape
        self.stack, self.matrices = tuple(stack), math.prod(stack)
        self._flat = Reshape(self.source, (self.matrices * self.rows, self.columns))

    @property
    def name(self) -> str:
        return self.job.param.name

    def read(self, matrix: int, rows: Sequence[int]) -> torch.Tensor:
        """Some rows of one matrix, in float32 on the device."""
        node, first = self.replaced.get(matrix), 0
        if node is None:
            node, first = self._flat, matrix * self.rows
        if isinstance(rows, range) and rows.step == 1:
            values = node.read(Region(((first + rows.start, first + rows.stop), (0, self.columns))))
        else:
            picked = Take(node, 0, [first + row for row in rows])
            values = picked.read(Region.whole(picked.shape))
        return values.to(self.device).float()


@dataclass(frozen=True)
class _RowNumbers(Encoding):
    weight: Weight

    name = "streamed"
    column_unit = 1

    def encode(self, rows: torch.Tensor) -> Fields:
        raise ValueError("a streamed weight is only read")

    def cut(self, fields: Fields, start: int, stop: int) -> Fields:
        raise ValueError("a streamed weight is only read whole")

    def decode(self, fields: Fields) -> torch.Tensor:
        numbers = fields["numbers"].flatten().tolist()
        matrix, first = divmod(numbers[0], self.weight.rows)
        rows = [number % self.weight.rows for number in numbers]
        run = range(first, first + len(rows))
        return self.weight.read(matrix, run if rows == list(run) else rows)

    def canonical(self, rows: int, columns: int) -> Packing:
        return _Observed(self, rows, columns)


@dataclass(frozen=True)
class _Observed(Packing):
    encoding: _RowNumbers

    def specs(self) -> Mapping[str, tuple[tuple[int, ...], torch.dtype]]:
        return {"numbers": ((self.rows, 1), torch.int64)}

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        stored["numbers"][start : start + len(fields["numbers"])] = fields["numbers"]

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        return {"numbers": stored["numbers"][start:stop]}

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        weight = self.encoding.weight
        matrix = int(stored["numbers"][0]) // weight.rows
        return weight.observer.forward(weight, matrix, inputs) if weight.observer else None

    def transposed_linear(self, stored: Fields, inputs: torch.Tensor) -> None:
        if (weight := self.encoding.weight).observer:
            weight.observer.backward(weight, inputs)


def find_weights(inputs: LoadInputs, jobs: Sequence[Job]) -> list[Weight]:
    """The matrices and embeddings of a plan, in the model's order."""
    return [Weight(job, inputs.backend.device) for job in jobs if is_streamed(job)]


def streamed(weight: Weight) -> Packed:
    packing = _RowNumbers(weight).canonical(weight.rows, weight.columns)
    numbers = torch.arange(weight.matrices * weight.rows, device=weight.device)
    return Packed(packing, {"numbers": numbers.view(*weight.stack, -1, 1)}, weight.stack)


def copy_model(
    inputs: LoadInputs,
    jobs: Sequence[Job],
    weights: Sequence[Weight],
    pack: Callable[[Weight], Packed] = streamed,
) -> nn.Module:
    """The whole model in float32, which holds `weights` as `pack` makes them."""
    device, by_name = inputs.backend.device, {weight.name: weight for weight in weights}
    # With these in the memo, the copy takes none of the values of a module that the caller built.
    memo: dict[int, Any] = {}
    for job in jobs:
        if job.param.name in by_name:
            values = torch.empty(job.param.shape, device="meta")
        else:
            values = job.match.source.read(Region.whole(job.param.shape))
            dtype = torch.float32 if job.param.dtype.is_floating_point else job.param.dtype
            values = values.to(device, dtype, copy=True)
        own = job.match.slots[0].get()
        memo[id(own)] = values if job.param.is_buffer else nn.Parameter(values, False)
    model = copy.deepcopy(inputs.model, memo)

    replacements = {}
    for weight in weights:
        packed, param = pack(weight), weight.job.param
        transposed = param.column_dim == len(param.shape) - 2
        stored = {key: nn.Parameter(part, False) for key, part in packed.stored.items()}
        for slot in {slot.key: slot for slot in weight.job.match.slots}.values():
            module: LowBit = memo[id(slot.module)]
            held = Held(packed.packing, torch.float32, transposed, weight.stack)
            make_low_bit(module, slot.attribute, held)
            module.hold(slot.attribute, Packed(packed.packing, stored, weight.stack))
            replacements[id(memo[id(slot.get())])] = getattr(module, slot.attribute)
    rebind(model, replacements)
    for slots in tied_slots(model, saved=False):
        buffer = slots[0].get().to(device)
        for slot in slots:
            slot.set(buffer.float() if buffer.is_floating_point() else buffer)
    for layer in model.modules():
        # Under a strategy, adapters are attached already. One process attaches them afterwards.
        if hasattr(layer, "base_layer") or hasattr(layer, "original_module"):
            layer.enable_adapters(False)  # type: ignore[operator]
    return model.eval().requires_grad_(False)
