"""Where the executor puts what it reads."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch

from loadstone.errors import CheckpointError
from loadstone.lazy.encoded import Encoded
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.stored import bytes_of
from loadstone.lowbit.encoding import Fields
from loadstone.lowbit.packed import Packed
from loadstone.units import dtype_name

# Elements converted at a time. The working copies of such a block stay in the processor's cache;
# with smaller ones, threads spend their time handing over the interpreter lock.
BLOCK_ELEMENTS = 1 << 20

Upload = Callable[[torch.Tensor], torch.Tensor]


class Sink(ABC):
    """The destination of one tensor. Several threads move different regions at once."""

    @property
    def row_unit(self) -> int | None:
        """If set, regions are whole rows of matrices, starting at multiples of this."""
        return None

    @abstractmethod
    def move(self, source: Node, region: Region) -> None:
        """Read a region, which is contiguous in row-major order, and put it in its place."""


def checked_copy(name: str, target: torch.Tensor, values: torch.Tensor) -> None:
    """Copy with a cast, refusing one that overflows, or that changes a value to an integer."""
    target.copy_(values)
    if not (target.is_floating_point() or target.is_complex()):
        if values.dtype != target.dtype and not torch.equal(target.to(values), values):
            raise CheckpointError(f"{name} holds values that {dtype_name(target.dtype)} cannot.")
        return
    if values.is_complex() and not target.is_complex():
        raise CheckpointError(f"{name} is complex, and the model's is not.")
    if not (values.is_floating_point() and target.is_floating_point()):
        return
    largest = torch.finfo(target.dtype).max
    if torch.finfo(values.dtype).max <= 2 * largest:
        return
    wide = values if values.dtype == torch.float64 else values.float()
    if -largest <= wide.amin() and wide.amax() <= largest:
        return
    lost = wide[wide.isfinite() & target.isinf().to(wide.device)]
    if len(lost):
        raise CheckpointError(
            f"{name} holds {lost[0].item():g}, which overflows {dtype_name(target.dtype)}. "
            "Use a dtype of wider range, such as bfloat16."
        )


@dataclass(frozen=True)
class DenseSink(Sink):
    name: str
    tensor: torch.Tensor
    upload: Upload

    def move(self, source: Node, region: Region) -> None:
        target = self.tensor[region.slices]
        direct = target.is_cpu and target.dtype == source.dtype and target.is_contiguous()
        if direct and (extent := source.extent(region)):
            extent[0].read_into([(extent[1], bytes_of(target))])
        else:
            checked_copy(self.name, target, self.upload(source.read(region)))


@dataclass(frozen=True)
class FieldSink(Sink):
    """Takes an `Encoded` source as fields, a cache-sized block of one matrix at a time."""

    name: str
    upload: Upload

    @property
    def row_unit(self) -> int:
        return 1

    @abstractmethod
    def write(self, matrix: tuple[int, ...], start: int, fields: Fields) -> None: ...

    def move(self, source: Node, region: Region) -> None:
        assert isinstance(source, Encoded)
        parts = [self.upload(node.read(part)) for node, part in source.parts(region)]
        *stack, (first, last), _ = region.bounds
        step = max(1, BLOCK_ELEMENTS // (source.shape[-1] * self.row_unit)) * self.row_unit
        for *matrix, start in itertools.product(
            *(range(*s) for s in stack), range(first, last, step)
        ):
            within = tuple(index - low for index, (low, _) in zip(matrix, stack, strict=True))
            rows = slice(start - first, start - first + step)
            try:
                fields = source.fields_from([part[within][rows] for part in parts])
            except ValueError as error:
                raise CheckpointError(f"Cannot quantize {self.name}: {error}.") from error
            self.write(tuple(matrix), start, fields)


@dataclass(frozen=True)
class PackedSink(FieldSink):
    """Packs rows in memory. `cut` is the columns to keep, if more than those are read."""

    packed: Packed
    cut: tuple[int, int] | None

    @property
    def row_unit(self) -> int:
        return self.packed.packing.row_unit

    def write(self, matrix: tuple[int, ...], start: int, fields: Fields) -> None:
        packing = self.packed.packing
        fields = fields if self.cut is None else packing.encoding.cut(fields, *self.cut)
        packing.write(self.packed.matrix(matrix).stored, start, fields)
