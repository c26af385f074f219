"""Where the executor puts what it reads."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from loadstone.base.errors import CheckpointError
from loadstone.base.units import dtype_name
from loadstone.devices.backend import Backend
from loadstone.devices.probes import encodes_alike
from loadstone.devices.upload import UploadStream, can_convert
from loadstone.execution.block_reader import read_block
from loadstone.lazy.encoded import Encoded
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.stored import bytes_of
from loadstone.lowbit.encoding import Fields
from loadstone.lowbit.finite import deferring_checks
from loadstone.lowbit.packed import Packed

# Elements converted at a time. The working copies of such a block stay in the processor's cache;
# with smaller ones, threads spend their time handing over the interpreter lock.
BLOCK_ELEMENTS = 1 << 20

Upload = Callable[[torch.Tensor], torch.Tensor]
Read = Callable[[Node, Region], torch.Tensor]
#: The same rows of each input of an `Encoded`.
Block = Sequence[torch.Tensor]
Write = Callable[[tuple[int, ...], int, Encoded, Block], None]


class Sink(ABC):
    """The destination of one tensor. Several threads move different regions at once."""

    @property
    def row_unit(self) -> int | None:
        """If set, regions are whole rows of matrices, starting at multiples of this."""
        return None

    @abstractmethod
    def move(self, source: Node, region: Region) -> None:
        """Read a region, which is contiguous in row-major order, and put it in its place."""


class MemorySink(Sink):
    """A sink whose tensors may be on an accelerator."""

    @property
    @abstractmethod
    def tensors(self) -> list[torch.Tensor]: ...

    @abstractmethod
    def into(self, tensors: Sequence[torch.Tensor]) -> MemorySink:
        """The same sink, filling other tensors of the same shapes."""

    @abstractmethod
    def move_through(self, uploader: UploadStream, source: Node, region: Region) -> None:
        """`move`, with the copy and the conversion queued on an upload stream."""


def is_quantized_on(backend: Backend, source: Node) -> bool:
    """Whether `source` has yet to be encoded, and the device does that as the CPU does."""
    if not isinstance(source, Encoded) or not source.is_pending:
        return False
    return can_convert(backend, source.dtype) and encodes_alike(source.encoding, backend.device)


def checked_copy(name: str, target: torch.Tensor, values: torch.Tensor) -> None:
    """Copy with a cast. Raise if a value overflows, or if an integer dtype cannot hold it."""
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
    overflowed = wide[wide.isfinite() & target.isinf().to(wide.device)]
    if len(overflowed):
        raise CheckpointError(
            f"{name} holds {overflowed[0].item():g}, which overflows {dtype_name(target.dtype)}. "
            "Use a dtype of wider range, such as bfloat16."
        )


@dataclass(frozen=True)
class DenseSink(MemorySink):
    name: str
    tensor: torch.Tensor
    upload: Upload
    read: Read = read_block

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.tensor]

    def into(self, tensors: Sequence[torch.Tensor]) -> DenseSink:
        return replace(self, tensor=tensors[0])

    def move(self, source: Node, region: Region) -> None:
        target = self.tensor[region.slices]
        direct = target.is_cpu and target.dtype == source.dtype and target.is_contiguous()
        if direct and (extent := source.extent(region)):
            extent[0].read_checked([(extent[1], bytes_of(target))])
        else:
            checked_copy(self.name, target, self.upload(self.read(source, region)))

    def move_through(self, uploader: UploadStream, source: Node, region: Region) -> None:
        target = self.tensor[region.slices]
        if target.dtype == source.dtype and target.is_contiguous():
            uploader.read_into(target, source, region)
        elif can_convert(uploader.backend, source.dtype, target.dtype):
            checked_copy(self.name, target, uploader.read(source, region))
        else:
            values = torch.empty(region.shape, dtype=target.dtype, device="cpu")
            checked_copy(self.name, values, source.read(region))
            target.copy_(uploader.upload(values))


@dataclass(frozen=True)
class FieldSink(Sink):
    """Takes an `Encoded` source, a cache-sized block of one matrix at a time."""

    name: str
    upload: Upload
    read: Read = field(default=read_block, kw_only=True)

    @property
    def row_unit(self) -> int:
        return 1

    @abstractmethod
    def write(self, matrix: tuple[int, ...], start: int, source: Encoded, block: Block) -> None: ...

    def move(self, source: Node, region: Region) -> None:
        assert isinstance(source, Encoded)
        parts = [self.upload(self.read(node, part)) for node, part in source.parts(region)]
        self._encode(source, region, parts, self._block_elements(source, region), self.write)

    def _block_elements(self, source: Encoded, region: Region) -> int:
        return BLOCK_ELEMENTS

    def _encode(
        self,
        source: Encoded,
        region: Region,
        parts: list[torch.Tensor],
        elements: int,
        write: Write,
    ) -> None:
        *stack, (first, last), _ = region.bounds
        step = max(1, elements // (source.shape[-1] * self.row_unit)) * self.row_unit
        ranges = [range(*bounds) for bounds in stack]
        for *matrix, start in itertools.product(*ranges, range(first, last, step)):
            within = tuple(index - low for index, (low, _) in zip(matrix, stack, strict=True))
            rows = slice(start - first, start - first + step)
            try:
                write(tuple(matrix), start, source, [part[within][rows] for part in parts])
            except ValueError as error:
                raise CheckpointError(f"Cannot quantize {self.name}: {error}.") from error


@dataclass(frozen=True)
class PackedSink(FieldSink, MemorySink):
    """Packs rows in memory. `cut` is the columns to keep, if more than those are read."""

    packed: Packed
    cut: tuple[int, int] | None

    @property
    def row_unit(self) -> int:
        return self.packed.packing.row_unit

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(self.packed.stored.values())

    def into(self, tensors: Sequence[torch.Tensor]) -> PackedSink:
        stored = dict(zip(self.packed.stored, tensors, strict=True))
        return replace(self, packed=replace(self.packed, stored=stored))

    def _block_elements(self, source: Encoded, region: Region) -> int:
        direct = self.cut is None and source.skips_fields(self.packed.packing)
        return region.numel if direct else BLOCK_ELEMENTS

    def move_through(self, uploader: UploadStream, source: Node, region: Region) -> None:
        assert isinstance(source, Encoded)
        if not source.is_pending or is_quantized_on(uploader.backend, source):
            parts = [uploader.read(node, part) for node, part in source.parts(region)]
            # A device has no cache to fit, so each matrix of the region is one block.
            with deferring_checks(uploader.peaks.setdefault(self.name, {})):
                self._encode(source, region, parts, region.numel * self.row_unit, self.write)
            return

        # The device would round differently, so the CPU quantizes and the fields are uploaded.
        def write(matrix: tuple[int, ...], start: int, source: Encoded, block: Block) -> None:
            fields = {key: uploader.upload(part) for key, part in source.fields_from(block).items()}
            self._write_fields(matrix, start, fields)

        parts = [node.read(part) for node, part in source.parts(region)]
        self._encode(source, region, parts, BLOCK_ELEMENTS, write)

    def write(self, matrix: tuple[int, ...], start: int, source: Encoded, block: Block) -> None:
        packed = self.packed.matrix(matrix) if matrix else self.packed
        if self.cut is None:
            source.store(block, packed.packing, packed.stored, start)
        else:
            self._write_fields(matrix, start, source.fields_from(block))

    def _write_fields(self, matrix: tuple[int, ...], start: int, fields: Fields) -> None:
        packed = self.packed.matrix(matrix)
        if self.cut is not None:
            fields = packed.packing.encoding.starting_at(0).cut(fields, *self.cut)
        packed.packing.write(packed.stored, start, fields)
