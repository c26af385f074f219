"""Sinks that put each block at its offset in a file, from several threads at once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from loadstone.execution.block_reader import read_block
from loadstone.execution.sinks import Block, FieldSink, Sink
from loadstone.lazy.encoded import Encoded
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region, row_major_strides
from loadstone.lazy.stored import bytes_of
from loadstone.lowbit.packed import Packed


@dataclass(frozen=True)
class FileSink(Sink):
    """Writes one dense tensor, or one field of a low-bit weight."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def move(self, source: Node, region: Region) -> None:
        self.write([start for start, _ in region.bounds], read_block(source, region))

    def write(self, corner: Sequence[int], values: torch.Tensor) -> None:
        """`corner` has the index in the leading dims. In the others it is zero."""
        values = values.to(self.dtype)
        steps = zip(corner, row_major_strides(self.shape), strict=False)
        with self.path.open("r+b") as file:
            file.seek(self.offset + sum(at * step for at, step in steps) * values.dtype.itemsize)
            file.write(bytes_of(values.contiguous().as_strided([values.numel()], [1])))


@dataclass(frozen=True)
class CanonicalSink(FieldSink):
    """Gives `receive` the matrix, the first row and the canonical packing of each block."""

    unit: int
    receive: Callable[[tuple[int, ...], int, Packed], None]

    @property
    def row_unit(self) -> int:
        return self.unit

    def _block_elements(self, source: Encoded, region: Region) -> int:
        direct = source.skips_fields(source.encoding.canonical(*source.shape[-2:]))
        return region.numel if direct else super()._block_elements(source, region)

    def write(self, matrix: tuple[int, ...], start: int, source: Encoded, block: Block) -> None:
        packed = Packed.empty(source.encoding.canonical(len(block[0]), source.shape[-1]), "cpu")
        for part in packed.stored.values():  # A packing need not write its padding.
            part.zero_()
        source.store(block, packed.packing, packed.stored, 0)
        self.receive(matrix, start, packed)
