"""Lazy nodes for the factors of a low-rank delta, and for their products."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch

from loadstone.lazy.node import Cost, Node, Parts
from loadstone.lazy.region import Region


class Block(NamedTuple):
    """A small matrix times `factor`, whose first element is at this row and column of a larger."""

    values: Node
    row: int
    column: int
    factor: float


class BlockStack(Node):
    """A stack of matrices, each of which is zero outside its blocks."""

    def __init__(self, blocks: Sequence[Sequence[Block]], rows: int, columns: int):
        inputs = [block.values for matrix in blocks for block in matrix]
        super().__init__((len(blocks), rows, columns), torch.float32, inputs)
        self._blocks = blocks

    def parts(self, region: Region) -> Parts:
        picked = (each.values for matrix in self._blocks[region.slices[0]] for each in matrix)
        return [(node, Region.whole(node.shape)) for node in picked]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        result = torch.zeros(region.shape[0], *self.shape[1:], dtype=self.dtype, device="cpu")
        remaining = iter(parts)
        for matrix, blocks in zip(result, self._blocks[region.slices[0]], strict=True):
            for block in blocks:
                values = next(remaining).float() * block.factor
                matrix[block.row :, block.column :][: len(values), : values.shape[1]] = values
        return result[:, region.slices[1], region.slices[2]]


class StackProduct(Node):
    """The product of each matrix of one stack with the same matrix of another."""

    def __init__(self, left: Node, right: Node):
        super().__init__((*left.shape[:2], right.shape[2]), torch.float32, [left, right])

    def parts(self, region: Region) -> Parts:
        left, right = self.inputs
        rank = left.shape[2]
        return [(left, region.along(2, 0, rank)), (right, region.along(1, 0, rank))]

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.bmm(parts[0].float(), parts[1].float())


class InitialDelta(Node):
    """What PiSSA or OLoRA took out of a weight (outputs, inputs), unscaled for OLoRA.

    That is its largest singular values, or the start of its QR decomposition. The weight is
    factorised on first use, and only the two narrow factors are kept.
    """

    def __init__(self, weight: Node, rank: int, by_svd: bool):
        super().__init__(weight.shape, torch.float32, [weight])
        self._rank, self._by_svd = rank, by_svd
        self._lock = threading.Lock()
        self._factors: tuple[torch.Tensor, torch.Tensor] | None = None

    def _factorise(self) -> tuple[torch.Tensor, torch.Tensor]:
        weight, rank = self.inputs[0].read(Region.whole(self.shape)).float(), self._rank
        if self._by_svd:
            left, values, right = torch.linalg.svd(weight, full_matrices=False)
            return left[:, :rank] * values[:rank], right[:rank].clone()
        left, right = torch.linalg.qr(weight)
        return left[:, :rank].clone(), right[:rank].clone()

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        with self._lock:
            if self._factors is None:
                self._factors = self._factorise()
        (left, right), (rows, columns) = self._factors, region.slices
        return left[rows] @ right[:, columns]

    def cost(self, region: Region) -> Cost:
        return self.inputs[0].cost(region)

    def held_bytes(self) -> int:
        """The weight, and its two full factors."""
        return 3 * self.nbytes
