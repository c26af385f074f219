"""Where the executor puts what it reads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch

from loadstone.errors import CheckpointError
from loadstone.lazy.region import Region
from loadstone.lazy.stored import bytes_of
from loadstone.lowbit.encoding import Fields, Packing
from loadstone.units import dtype_name

# Elements converted at a time. The working copies of such a block stay in the processor's cache;
# with smaller ones, threads spend their time handing over the interpreter lock.
BLOCK_ELEMENTS = 1 << 20

Upload = Callable[[torch.Tensor], torch.Tensor]


class Sink(ABC):
    """The destination of one tensor. Several threads write different regions at once."""

    @property
    def row_unit(self) -> int | None:
        """If set, regions are whole rows of a matrix, starting at multiples of this."""
        return None

    def memory(self, region: Region, dtype: torch.dtype) -> memoryview | None:
        """The memory into which a contiguous region of this dtype can be read directly."""
        return None

    @abstractmethod
    def write(self, region: Region, values: torch.Tensor) -> None: ...


def checked_copy(name: str, target: torch.Tensor, values: torch.Tensor) -> None:
    """Copy with a cast, refusing one that turns a finite value into an infinity."""
    target.copy_(values)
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

    def memory(self, region: Region, dtype: torch.dtype) -> memoryview | None:
        direct = self.tensor.is_cpu and self.tensor.dtype == dtype and self.tensor.is_contiguous()
        return bytes_of(self.tensor[region.slices]) if direct else None

    def write(self, region: Region, values: torch.Tensor) -> None:
        checked_copy(self.name, self.tensor[region.slices], self.upload(values))


@dataclass(frozen=True)
class PackedSink(Sink):
    """Encodes rows, keeps the columns from `first_column` on, and packs them."""

    name: str
    packing: Packing
    stored: Fields
    first_column: int
    upload: Upload

    @property
    def row_unit(self) -> int:
        return self.packing.row_unit

    def write(self, region: Region, values: torch.Tensor) -> None:
        packing, values = self.packing, self.upload(values)
        step = max(1, BLOCK_ELEMENTS // (values.shape[1] * self.row_unit)) * self.row_unit
        for start in range(0, len(values), step):
            try:
                fields = packing.encoding.encode(values[start : start + step])
            except ValueError as error:
                raise CheckpointError(f"Cannot quantize {self.name}: {error}.") from error
            if values.shape[1] != packing.columns:
                first = self.first_column
                fields = packing.encoding.cut(fields, first, first + packing.columns)
            packing.write(self.stored, region.bounds[0][0] + start, fields)
