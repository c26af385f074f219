"""A low-bit weight in memory, and what can be done with it a block at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from loadstone.base.readonly import ReadOnlyTensor, operand
from loadstone.lowbit.encoding import Fields, Packing
from loadstone.lowbit.stack import StackEncoding, StackPacking, take_matrices

# A block fits a processor's cache. An accelerator would spend its time launching such small ones.
_BLOCK_ELEMENTS = 1 << 20
_DEVICE_BLOCK_ELEMENTS = 1 << 24

Specs = dict[str, tuple[tuple[int, ...], torch.dtype]]


def stored_specs(packing: Packing, stack: tuple[int, ...]) -> Specs:
    return {key: ((*stack, *shape), dtype) for key, (shape, dtype) in packing.specs().items()}


def stored_bytes(packing: Packing, stack: tuple[int, ...]) -> int:
    specs = stored_specs(packing, stack).values()
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs)


def groups_in_use(ends: torch.Tensor) -> torch.Tensor:
    """The indices of the groups that have any rows, given where each one's rows end."""
    return ends.diff(prepend=ends.new_zeros(1)).nonzero().flatten()


@dataclass(frozen=True, slots=True)
class Packed:
    """One matrix, or a `stack` of them such as experts, whose dims lead each stored tensor."""

    packing: Packing
    stored: Fields
    stack: tuple[int, ...] = ()

    @classmethod
    def empty(
        cls, packing: Packing, device: torch.device | str, stack: tuple[int, ...] = ()
    ) -> Packed:
        specs = stored_specs(packing, stack).items()
        stored = {key: torch.empty(s, dtype=dtype, device=device) for key, (s, dtype) in specs}
        return cls(packing, stored, stack)

    @property
    def device(self) -> torch.device:
        return next(iter(self.stored.values())).device

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.stack, self.packing.rows, self.packing.columns

    @property
    def is_offloaded(self) -> bool:
        return isinstance(next(iter(self.stored.values())), ReadOnlyTensor)

    def fetched(self) -> Packed:
        """An offloaded weight in ordinary tensors, as kernels need it."""
        return replace(self, stored={key: operand(part) for key, part in self.stored.items()})

    def matrix(self, index: tuple[int, ...]) -> Packed:
        """One matrix of the stack, in its own encoding."""
        packing, stored = self.packing, {key: part[index] for key, part in self.stored.items()}
        if isinstance(packing, StackPacking):
            return Packed(packing.members[index[0]], packing.trim(index[0], stored))
        if isinstance(packing.encoding, StackEncoding):
            packing = replace(packing, encoding=packing.encoding.members[index[0]])
        return Packed(packing, stored)

    def pick_matrices(self, index: torch.Tensor) -> Packed:
        """The matrices that a 1-D `index` names, of a stack with one dim."""
        packing, stored = self.packing, {key: part[index] for key, part in self.stored.items()}
        if isinstance(packing.encoding, StackEncoding) and (picks := index.tolist()):
            packing = replace(packing, encoding=take_matrices(packing.encoding, picks))
            if isinstance(packing, StackPacking):
                packing = replace(packing, members=tuple(packing.members[at] for at in picks))
        return Packed(packing, stored, (len(index),))

    def _matrix_indices(self) -> Iterator[tuple[int, ...]]:
        return itertools.product(*map(range, self.stack))

    def fields(self, start: int, stop: int) -> Fields:
        """The fields of any rows of one matrix."""
        unit = self.packing.row_unit
        first, last = start // unit * unit, min(-(-stop // unit) * unit, self.packing.rows)
        fields = self.packing.read(self.stored, first, last)
        return {key: field[start - first : stop - first] for key, field in fields.items()}

    def pick_rows(self, index: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """The values of the rows of one matrix that a 1-D `index` names."""
        packing = self.packing
        if not packing.is_canonical or any(len(t) != packing.rows for t in self.stored.values()):
            return self.dequantize(dtype).index_select(0, index)
        stored = {key: part.index_select(0, index) for key, part in self.stored.items()}
        picked = Packed(packing.encoding.canonical(len(index), packing.columns), stored)
        return picked.dequantize(dtype)

    def _field_blocks(self, unit: int = 1) -> Iterator[tuple[int, Fields]]:
        """The first row and the fields of each block of one matrix, at multiples of `unit`."""
        unit *= self.packing.row_unit
        elements = _BLOCK_ELEMENTS if self.device.type == "cpu" else _DEVICE_BLOCK_ELEMENTS
        step = max(1, elements // (max(self.packing.columns, 1) * unit)) * unit
        for start in range(0, self.packing.rows, step):
            yield start, self.packing.read(self.stored, start, min(start + step, self.packing.rows))

    def _decoded_blocks(self, dtype: torch.dtype) -> Iterator[tuple[slice, torch.Tensor]]:
        for start, fields in self._field_blocks():
            rows = self.packing.encoding.decode(fields)
            yield slice(start, start + len(rows)), rows.to(dtype)

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        dense = torch.empty(self.shape, dtype=dtype, device=self.device)
        for index in self._matrix_indices():
            for span, rows in self.matrix(index)._decoded_blocks(dtype):
                dense[index][span] = rows
        return dense

    def repacked(self, packing: Packing, device: torch.device | None = None) -> Packed:
        """The same weight in another packing, or on another device."""
        device = device or self.device
        if "meta" in (self.device.type, device.type):
            return Packed.empty(packing, device, self.stack)
        if packing == self.packing or (packing.is_canonical and self.packing.is_canonical):
            stored = {key: part.to(device) for key, part in self.stored.items()}
            return Packed(packing, stored, self.stack)
        result = Packed.empty(packing, device, self.stack)
        for index in self._matrix_indices():
            target = result.matrix(index)
            for start, fields in self.matrix(index)._field_blocks(packing.row_unit):
                moved = {key: field.to(device) for key, field in fields.items()}
                target.packing.write(target.stored, start, moved)
        return result

    def canonical(self) -> Packed:
        packing = self.packing
        return self.repacked(packing.encoding.canonical(packing.rows, packing.columns))

    def _check_inputs(self, inputs: torch.Tensor, width: int) -> None:
        if not inputs.is_floating_point():
            raise RuntimeError(
                f"A low-bit layer needs floating inputs, not {inputs.dtype}. Its parameters are "
                "packed integers: take the dtype from its weight."
            )
        if inputs.shape[-1] != width:
            raise RuntimeError(f"A layer with {width} inputs was given {inputs.shape[-1]}.")
        if next(iter(self.stored.values())).is_meta and not inputs.is_meta:
            # An operator would run its meta form, and return uninitialised memory.
            raise RuntimeError(
                f"The inputs are on {inputs.device}, but this low-bit weight is on the meta device "
                "and has no values. Load the model with its weights."
            )

    def linear(self, inputs: torch.Tensor, may_round: bool = False) -> torch.Tensor:
        """``inputs @ weight.T`` for one matrix, in the dtype of the inputs."""
        if self.is_offloaded:
            return self.fetched().linear(inputs, may_round)
        packing = self.packing
        self._check_inputs(inputs, packing.columns)
        if may_round and (outputs := packing.inference_linear(self.stored, inputs)) is not None:
            return outputs
        if inputs.ndim != 2:
            leading = inputs.shape[:-1]
            flat = self.linear(inputs.reshape(leading.numel(), packing.columns))
            return flat.view(*leading, packing.rows)
        outputs = packing.linear(self.stored, inputs) if inputs.shape[0] else None
        if outputs is not None:
            return outputs if outputs.dtype == inputs.dtype else outputs.to(inputs.dtype)
        outputs = inputs.new_empty(len(inputs), self.packing.rows)
        for span, rows in self._decoded_blocks(inputs.dtype):
            outputs[:, span] = inputs @ rows.T
        return outputs

    def matmul(self, inputs: torch.Tensor, transposed: bool, may_round: bool) -> torch.Tensor:
        """``inputs @ weight.T`` if `transposed`, and otherwise ``inputs @ weight``."""
        return self.linear(inputs, may_round) if transposed else self.transposed_linear(inputs)

    def grouped_matmul(
        self, inputs: torch.Tensor, ends: torch.Tensor, transposed: bool, may_round: bool
    ) -> torch.Tensor:
        """`matmul` for inputs that are sorted by matrix. `ends` has the end of each one's rows."""
        self._check_inputs(inputs, self.shape[-1 if transposed else -2])
        if ends.shape != self.stack:
            raise RuntimeError(f"{self.stack[0]} matrices were given {ends.numel()} offsets.")
        if len(inputs) and self.is_offloaded:
            used = groups_in_use(ends)
            return self.pick_matrices(used).grouped_matmul(
                inputs, ends[used], transposed, may_round
            )
        if len(inputs):
            outputs = self.packing.grouped_linear(self.stored, inputs, ends, transposed, may_round)
            if outputs is not None:
                return outputs.to(inputs.dtype)
        outputs = inputs.new_zeros(len(inputs), self.shape[-2 if transposed else -1])
        for index, (start, stop) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            if start < stop:
                matrix = self.matrix((index,))
                outputs[start:stop] = matrix.matmul(inputs[start:stop], transposed, may_round)
        return outputs

    def batched_matmul(
        self, inputs: torch.Tensor, transposed: bool, may_round: bool
    ) -> torch.Tensor:
        """`matmul` of each matrix of the 3-D `inputs` with the same matrix of the stack."""
        count, tokens, _ = inputs.shape
        if self.packing.has_grouped_linear and count and tokens:
            last = count * tokens
            ends = torch.arange(tokens, last + 1, tokens, dtype=torch.int32, device=inputs.device)
            outputs = self.grouped_matmul(inputs.flatten(0, 1), ends, transposed, may_round)
            return outputs.reshape(count, tokens, -1)
        outputs = inputs.new_empty(count, tokens, self.shape[-2 if transposed else -1])
        for index in range(count):
            outputs[index] = self.matrix((index,)).matmul(inputs[index], transposed, may_round)
        return outputs

    def transposed_linear(self, inputs: torch.Tensor) -> torch.Tensor:
        """``inputs @ weight`` for one matrix and 2-D inputs, which a backward pass needs."""
        if self.is_offloaded:
            return self.fetched().transposed_linear(inputs)
        if (product := self.packing.transposed_linear(self.stored, inputs)) is not None:
            return product.to(inputs.dtype)
        sum_dtype = torch.promote_types(inputs.dtype, torch.float32)
        outputs = inputs.new_zeros(len(inputs), self.packing.columns, dtype=sum_dtype)
        if inputs.is_cpu:
            for span, rows in self._decoded_blocks(sum_dtype):
                outputs.addmm_(inputs[:, span].to(sum_dtype), rows)
        else:  # An accelerator multiplies half precision many times faster than float32.
            for span, rows in self._decoded_blocks(inputs.dtype):
                outputs += inputs[:, span] @ rows
        return outputs.to(inputs.dtype)
