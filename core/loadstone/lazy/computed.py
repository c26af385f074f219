"""Nodes that compute new values."""

from collections.abc import Callable, Sequence

import torch

from loadstone.lazy.node import Node, Parts
from loadstone.lazy.region import Region
from loadstone.lazy.views import broadcast_region

Function = Callable[[list[torch.Tensor]], torch.Tensor]


class Elementwise(Node):
    """A function of inputs that broadcast together, applied to each element alone."""

    def __init__(self, function: Function, inputs: Sequence[Node]):
        # Dtype promotion depends on whether an input has dims, not on their sizes.
        samples = [torch.ones([1] * len(n.shape), dtype=n.dtype, device="cpu") for n in inputs]
        shape = torch.broadcast_shapes(*(node.shape for node in inputs))
        super().__init__(shape, function(samples).dtype, inputs)
        self.function = function

    def parts(self, region: Region) -> Parts:
        return [(node, broadcast_region(region, node.shape)) for node in self.inputs]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        return self.function(parts)


def cast(source: Node, dtype: torch.dtype) -> Node:
    if source.dtype == dtype:
        return source
    return Elementwise(lambda parts: parts[0].to(dtype), [source])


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
