"""Nodes that compute new values."""

import threading
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from loadstone.files.file import File
from loadstone.lazy.node import Node, Parts
from loadstone.lazy.region import Region, blocks
from loadstone.lazy.views import broadcast_region

Function = Callable[[list[torch.Tensor]], torch.Tensor]

_SCANNED_ELEMENTS = 1 << 20


class Elementwise(Node):
    """A function of inputs that broadcast together, applied to each element alone."""

    def __init__(self, function: Function, inputs: Sequence[Node]):
        # Dtype promotion depends on whether an input has dims, not on their sizes.
        samples = [torch.ones([1] * len(n.shape), dtype=n.dtype, device="cpu") for n in inputs]
        shape = np.broadcast_shapes(*(node.shape for node in inputs))
        dtype = function(samples).dtype
        # A chain becomes one node, so that an input which it uses twice is read once.
        inlined = {n for n in inputs if isinstance(n, Elementwise) and n.shape == shape}
        leaves = [leaf for n in inputs for leaf in (n.inputs if n in inlined else [n])]
        leaves = list(dict.fromkeys(leaves))
        super().__init__(shape, dtype, leaves)

        def fused(parts: list[torch.Tensor]) -> torch.Tensor:
            values = dict(zip(leaves, parts, strict=True))
            for node in inlined:
                values[node] = node.function([values[leaf] for leaf in node.inputs])
            return function([values[node] for node in inputs])

        self.function: Function = fused

    def parts(self, region: Region) -> Parts:
        return [(node, broadcast_region(region, node.shape)) for node in self.inputs]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        return self.function(parts)


def cast(source: Node, dtype: torch.dtype) -> Node:
    if source.dtype == dtype:
        return source
    return Elementwise(lambda parts: parts[0].to(dtype), [source])


class Bitcast(Node):
    """The same bytes in another dtype, whose width scales the last dim."""

    def __init__(self, source: Node, like: torch.Tensor):
        super().__init__(like.shape, like.dtype, [source])
        self.keeps_order = like.dtype.itemsize == source.dtype.itemsize

    def parts(self, region: Region) -> Parts:
        source = self.inputs[0]
        if self.keeps_order:
            return [(source, region)]
        start, stop = (edge * self.dtype.itemsize for edge in region.bounds[-1])
        width = source.dtype.itemsize
        return [(source, region.along(-1, start // width, -(-stop // width)))]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        part = parts[0]
        if self.keeps_order:
            return part.view(self.dtype)
        if part.storage_offset() or not part.is_contiguous():
            part = part.clone(memory_format=torch.contiguous_format)
        values = part.as_strided([part.numel()], [1]).view(self.dtype).view(*part.shape[:-1], -1)
        skipped = region.bounds[-1][0] % max(1, part.dtype.itemsize // self.dtype.itemsize)
        return values.narrow(-1, skipped, region.shape[-1])

    def extent(self, region: Region) -> tuple[File, int] | None:
        ((source, part),) = self.parts(region)
        exact = part.numel * source.dtype.itemsize == region.numel * self.dtype.itemsize
        return source.extent(part) if exact else None


class Product(Node):
    """A matrix product, such as a low-rank delta: a region needs some rows and some columns."""

    def __init__(self, left: Node, right: Node):
        super().__init__((left.shape[0], right.shape[1]), left.dtype, [left, right])

    def parts(self, region: Region) -> Parts:
        left, right = self.inputs
        inner = left.shape[1]
        return [(left, region.along(1, 0, inner)), (right, region.along(0, 0, inner))]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        return parts[0] @ parts[1]


class Peak(Node):
    """The largest magnitude in some tensors, found a block at a time when it is first read."""

    def __init__(self, sources: Sequence[Node]):
        super().__init__((), torch.float32, sources)
        self._lock = threading.Lock()
        self._found: torch.Tensor | None = None

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        with self._lock:
            if self._found is None:
                peaks = [
                    source.read(block).float().abs().amax()
                    for source in self.inputs
                    for block in _scanned_blocks(source)
                ]
                self._found = torch.stack(peaks).amax()
            return self._found


class Mean(Node):
    """The mean along a dim, which is kept. It is found a block at a time when it is first read."""

    def __init__(self, source: Node, dim: int):
        super().__init__(Region.whole(source.shape).along(dim, 0, 1).shape, source.dtype, [source])
        self._dim, self._lock = dim, threading.Lock()
        self._found: torch.Tensor | None = None

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        (source,), dim = self.inputs, self._dim
        with self._lock:
            if self._found is None:
                sums = torch.zeros(self.shape, dtype=torch.float64, device="cpu")
                for block in _scanned_blocks(source):
                    part = source.read(block).double().sum(dim, keepdim=True)
                    sums[block.along(dim, 0, 1).slices] += part
                self._found = (sums / source.shape[dim]).to(self.dtype)
            return self._found[region.slices]


def _scanned_blocks(source: Node) -> Iterator[Region]:
    return blocks(source.shape, source.nbytes if source.unsplit_bytes() else _SCANNED_ELEMENTS)


class Opaque(Node):
    """A function that cannot pass a region down, and so reads its inputs whole."""

    splits = False

    def __init__(self, function: Function, inputs: Sequence[Node], like: torch.Tensor):
        super().__init__(like.shape, like.dtype, inputs)
        self.function = function

    def parts(self, region: Region) -> Parts:
        return [(node, Region.whole(node.shape)) for node in self.inputs]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        return self.function([part.contiguous() for part in parts])[region.slices]
