"""Tensors that a file stores as blocks of a fixed size, each of which is decoded alone."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence

import torch

from loadstone.lazy.node import Cost, Node, Parts
from loadstone.lazy.region import Region
from loadstone.lazy.tensor import LazyTensor, lazy, node_of

Decode = Callable[[torch.Tensor], Sequence[torch.Tensor]]

# One region of a view, such as permuted heads, may be several regions of the blocks.
_CACHED_REGIONS = 8


def decode_blocks(blocks: torch.Tensor, decode: Decode, *, kind: str) -> list[LazyTensor]:
    """Lazy tensors from lazy `blocks` of shape ``[..., blocks in a row, block size]``.

    A region reads only the blocks that it touches, and the plan counts those bytes.

    Args:
        decode: from ``[n, block size]`` to one or more tensors ``[n, values in a block]``, such as
            values, or codes and scales. It is tried at once on a block of zeros, and later called
            by several threads. Results that are read together, in order, share one read.
        kind: what ``loadstone inspect`` calls this way of storing values.
    """
    source = node_of(blocks)
    samples = decode(torch.zeros(1, source.shape[-1], dtype=source.dtype, device="cpu"))
    cache = _SiblingCache()
    return [
        lazy(Decoded(source, decode, kind, index, sample, cache))
        for index, sample in enumerate(samples)
    ]


class _SiblingCache(threading.local):
    """Keeps the other outputs of `decode` after this thread reads the first, until it asks."""

    def __init__(self) -> None:
        self.results: deque[tuple[Region, dict[int, torch.Tensor]]] = deque(maxlen=_CACHED_REGIONS)


class Decoded(Node):
    """Output number `index` of a `decode_blocks` function."""

    def __init__(
        self,
        blocks: Node,
        decode: Decode,
        kind: str,
        index: int,
        sample: torch.Tensor,
        cache: _SiblingCache,
    ):
        *rows, count, _ = blocks.shape
        super().__init__((*rows, count * sample.shape[1]), sample.dtype, [blocks])
        self.kind = kind
        self._decode, self._index, self._cache = decode, index, cache
        self._values_in_block = sample.shape[1]

    def parts(self, region: Region) -> Parts:
        *rows, (start, stop) = region.bounds
        span = start // self._values_in_block, -(-stop // self._values_in_block)
        return [(self.inputs[0], Region((*rows, span, (0, self.inputs[0].shape[-1]))))]

    def cost(self, region: Region) -> Cost:
        return Cost() if self._index else super().cost(region)

    def read(self, region: Region) -> torch.Tensor:
        if self._index and region.numel:
            wanted = self.parts(region)[0][1]
            for covered, results in self._cache.results:
                if covered == wanted and self._index in results:
                    return self._crop(results.pop(self._index), region)
        return super().read(region)

    def assemble(self, region: Region, parts: list[torch.Tensor]) -> torch.Tensor:
        results = dict(enumerate(self._decode(parts[0].flatten(0, -2))))
        values = results.pop(self._index)
        if results and not self._index:
            self._cache.results.append((self.parts(region)[0][1], results))
        return self._crop(values, region)

    def _crop(self, values: torch.Tensor, region: Region) -> torch.Tensor:
        skipped = region.bounds[-1][0] % self._values_in_block
        return values.reshape(*region.shape[:-1], -1).narrow(-1, skipped, region.shape[-1])
