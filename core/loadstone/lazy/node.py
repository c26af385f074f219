"""The graph behind a lazy tensor.

A node says which regions of its inputs a region of its own needs, and how to assemble them.
Reading, counting bytes and finding a mappable range all follow from those two answers.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from loadstone.base.readonly import ReadOnlyTensor
from loadstone.files.file import File
from loadstone.lazy.region import Region

Parts = Sequence[tuple["Node", Region]]


@dataclass(frozen=True, slots=True)
class Cost:
    """What a read takes: the bytes it needs, and its waste (gaps and requests) in bytes."""

    needed: int = 0
    waste: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.needed + other.needed, self.waste + other.waste)


class Node(ABC):
    #: The checkpoint's name for this tensor. Only leaves have one.
    name: str | None = None
    #: Whether a region that is made from one part of equal size has that part's bytes, in order.
    keeps_order = False
    #: Whether a region can be read without reading the whole tensor.
    splits = True

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, inputs: Sequence[Node] = ()):
        self.shape = tuple(shape)
        self.dtype = dtype
        self.inputs = tuple(inputs)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def parts(self, region: Region) -> Parts:
        """The regions of other nodes that a non-empty `region` is made from."""
        return ()

    @abstractmethod
    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        """The values of `region`. The result may be a view, and callers never write to it."""

    def read(self, region: Region) -> torch.Tensor:
        if not region.numel:
            return torch.empty(region.shape, dtype=self.dtype, device="cpu")
        return self.assemble(region, [node.read(part) for node, part in self.parts(region)])

    def cost(self, region: Region) -> Cost:
        parts = self.parts(region) if region.numel else ()
        return sum((node.cost(part) for node, part in parts), Cost())

    def extent(self, region: Region) -> tuple[File, int] | None:
        """The file and offset at which `region` lies exactly as it would in memory, if any."""
        if self.keeps_order and region.numel:
            parts = self.parts(region)
            if len(parts) == 1 and parts[0][1].numel == region.numel:
                return parts[0][0].extent(parts[0][1])
        return None

    def walk(self, into: Callable[[Node], bool] = lambda node: True) -> Iterator[Node]:
        """This node and those that it depends on, once each, short of any that `into` refuses."""
        seen, pending = {self}, [self]
        while pending:
            node = pending.pop()
            yield node
            children = dict.fromkeys(node.inputs) if into(node) else ()
            unseen = [child for child in children if child not in seen]
            seen.update(unseen)
            pending.extend(reversed(unseen))

    def leaf_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.name for node in self.walk() if node.name is not None))

    def held_bytes(self) -> int:
        """The memory that this node alone holds whole while any region of it is read."""
        nodes = () if self.splits else (self, *self.inputs)
        return sum(math.prod(node.shape) * node.dtype.itemsize for node in nodes)

    def unsplit_bytes(self) -> int:
        """The memory that even the smallest read needs, because some node cannot be split."""
        return sum(node.held_bytes() for node in self.walk())


class InMemory(Node):
    """A model's tensor."""

    def __init__(self, tensor: torch.Tensor, name: str | None = None):
        super().__init__(tensor.shape, tensor.dtype)
        self.tensor = tensor.detach()
        self.name = name

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        part = self.tensor[region.slices]
        return (part._values() if isinstance(part, ReadOnlyTensor) else part).cpu()


class Callback(Node):
    """A leaf whose regions come from a plugin's function."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        read: Callable[[Region], torch.Tensor],
        name: str | None,
        splits: bool,
    ):
        super().__init__(shape, dtype)
        self._read = read
        self.name = name
        self.splits = splits

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        asked = region if self.splits else Region.whole(self.shape)
        values = self._read(asked)
        if values.shape != asked.shape or values.dtype != self.dtype:
            raise ValueError(
                f"The reader of {self.name} returned {values.dtype} {list(values.shape)} "
                f"for region {asked} of a {self.dtype} tensor."
            )
        return values if self.splits else values[region.slices]

    def cost(self, region: Region) -> Cost:
        return Cost(region.numel * self.dtype.itemsize if self.splits else self.nbytes)
