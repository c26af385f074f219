"""One low-bit matrix in memory, and what can be done with it a block at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from loadstone.lowbit.encoding import Fields, Packing

_BLOCK_ELEMENTS = 1 << 20


@dataclass(frozen=True, slots=True)
class Packed:
    packing: Packing
    stored: Fields

    @classmethod
    def empty(cls, packing: Packing, device: torch.device | str) -> Packed:
        specs = packing.specs().items()
        return cls(packing, {k: torch.empty(s, dtype=d, device=device) for k, (s, d) in specs})

    @property
    def device(self) -> torch.device:
        return next(iter(self.stored.values())).device

    def blocks(self, unit: int = 1) -> Iterator[tuple[int, Fields]]:
        """Each block's first row and fields. Blocks start at multiples of `unit` too."""
        unit *= self.packing.row_unit
        step = max(1, _BLOCK_ELEMENTS // (max(self.packing.columns, 1) * unit)) * unit
        for start in range(0, self.packing.rows, step):
            yield start, self.packing.read(self.stored, start, min(start + step, self.packing.rows))

    def _decoded(self, dtype: torch.dtype) -> Iterator[tuple[slice, torch.Tensor]]:
        for start, fields in self.blocks():
            rows = self.packing.encoding.decode(fields)
            yield slice(start, start + len(rows)), rows.to(dtype)

    def dequantize(self, dtype: torch.dtype) -> torch.Tensor:
        shape = self.packing.rows, self.packing.columns
        dense = torch.empty(shape, dtype=dtype, device=self.device)
        for span, rows in self._decoded(dtype):
            dense[span] = rows
        return dense

    def repacked(self, packing: Packing, device: torch.device | None = None) -> Packed:
        """The same weight in another packing, or on another device."""
        device = device or self.device
        if packing == self.packing:
            return Packed(packing, {key: part.to(device) for key, part in self.stored.items()})
        result = Packed.empty(packing, device)
        if "meta" not in (self.device.type, device.type):
            for start, fields in self.blocks(packing.row_unit):
                packing.write(result.stored, start, fields)
        return result

    def canonical(self) -> Packed:
        packing = self.packing
        return self.repacked(packing.encoding.canonical(packing.rows, packing.columns))

    def linear(self, inputs: torch.Tensor) -> torch.Tensor:
        """``inputs @ weight.T`` for 2-D inputs, in their dtype."""
        if inputs.shape[1] != self.packing.columns:
            raise RuntimeError(
                f"A layer with {self.packing.columns} inputs was given {inputs.shape[1]}."
            )
        outputs = self.packing.linear(self.stored, inputs) if len(inputs) else None
        if outputs is not None:
            return outputs.to(inputs.dtype)
        outputs = inputs.new_empty(len(inputs), self.packing.rows)
        for span, rows in self._decoded(inputs.dtype):
            outputs[:, span] = inputs @ rows.T
        return outputs

    def transposed_linear(self, inputs: torch.Tensor) -> torch.Tensor:
        """``inputs @ weight`` for 2-D inputs, which a backward pass needs."""
        wide = torch.promote_types(inputs.dtype, torch.float32)
        outputs = inputs.new_zeros(len(inputs), self.packing.columns, dtype=wide)
        for span, rows in self._decoded(wide):
            outputs.addmm_(inputs[:, span].to(wide), rows)
        return outputs.to(inputs.dtype)
