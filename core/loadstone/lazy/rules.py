"""The node that each of torch's view operators becomes.

A rule takes the operator's arguments, with nodes in place of tensors, and returns None for a use
that it does not cover. Many rules run the operator on the meta device, to get the result's shape or
torch's own error for bad arguments.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from loadstone.lazy.computed import Bitcast, Mean, Product, cast
from loadstone.lazy.node import InMemory, Node
from loadstone.lazy.region import Region
from loadstone.lazy.reshape import Reshape
from loadstone.lazy.views import Concatenate, Crop, Expand, Permute, Take

aten = torch.ops.aten


def meta_like(like: Node | torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="meta")


def _identity(source: Node, **_: Any) -> Node:
    return source


def _reshape_rule(operator: Callable[..., torch.Tensor]) -> Callable[..., Node]:
    return lambda source, *args: Reshape(source, operator(meta_like(source), *args).shape)


def _expand(source: Node, size: Sequence[int], **_: Any) -> Node:
    return Expand(source, meta_like(source).expand(size).shape)


def _mean(source: Node, dims: Any, keepdim: bool = False, **options: Any) -> Node | None:
    is_covered = keepdim and len(dims or ()) == 1 and source.dtype.is_floating_point
    if not is_covered or options or not source.nbytes or not source.shape:
        return None
    return Mean(source, range(len(source.shape))[dims[0]])


def _permute(source: Node, dims: Sequence[int]) -> Node:
    meta_like(source).permute(tuple(dims))
    return Permute(source, [dim % len(dims) for dim in dims])


def _transpose(source: Node, first: int = 0, second: int = -1) -> Node:
    dims = list(range(len(source.shape)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return Permute(source, dims)


def _slice(
    source: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Node:
    picked = range(source.shape[dim])[start:end:step]
    if step != 1:
        return Take(source, dim % len(source.shape), picked)
    whole = Region.whole(source.shape)
    return Crop(source, whole.along(dim, picked.start, picked.start + len(picked)))


def _select(source: Node, dim: int, index: int) -> Node:
    shape = meta_like(source).select(dim, index).shape
    index %= source.shape[dim]
    return Reshape(_slice(source, dim, index, index + 1), shape)


def _split_with_sizes(source: Node, sizes: Sequence[int], dim: int = 0) -> list[Node]:
    meta_like(source).split_with_sizes(sizes, dim)
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [_slice(source, dim, start, stop) for start, stop in edges]


def _split(source: Node, size: int, dim: int = 0) -> list[Node]:
    sizes = [chunk.shape[dim] for chunk in meta_like(source).split(size, dim)]
    return _split_with_sizes(source, sizes, dim)


def _unbind(source: Node, dim: int = 0) -> list[Node]:
    return [_select(source, dim, index) for index in range(source.shape[dim])]


def _cat(sources: Sequence[Node], dim: int = 0) -> Node:
    dtype = functools.reduce(torch.promote_types, (source.dtype for source in sources))
    # torch.cat passes over empty vectors, whatever the shape of the others.
    sources = [source for source in sources if source.shape != (0,)] or sources
    dim = range(len(sources[0].shape))[dim]
    if len({(len(s.shape), s.shape[:dim], s.shape[dim + 1 :]) for s in sources}) > 1:
        shapes = sorted({source.shape for source in sources})
        raise RuntimeError(f"cannot join tensors of shapes {shapes} along dim {dim}")
    return Concatenate([cast(source, dtype) for source in sources], dim)


def _stack(sources: Sequence[Node], dim: int = 0) -> Node:
    return _cat([Reshape(s, meta_like(s).unsqueeze(dim).shape) for s in sources], dim)


def _index_select(source: Node, dim: int, index: Node, wraps: bool = False) -> Node | None:
    is_known = isinstance(index, InMemory) and index.dtype in (torch.int32, torch.int64)
    if not is_known or len(index.shape) != 1 or not source.shape:
        return None
    size = source.shape[dim]
    positions = index.read(Region.whole(index.shape)).tolist()
    if any(not (-size if wraps else 0) <= position < size for position in positions):
        raise IndexError(f"an index is out of range for a dim of size {size}")
    return Take(source, dim % len(source.shape), [position % size for position in positions])


def _index(source: Node, indices: Sequence[Node | None]) -> Node | None:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return _index_select(source, *given[0], wraps=True) if len(given) == 1 else None


def _flip(source: Node, dims: Sequence[int]) -> Node:
    for dim in dims if source.shape else ():
        source = Take(source, dim % len(source.shape), range(source.shape[dim])[::-1])
    return source


def _pad(source: Node, pad: Sequence[int], value: float = 0) -> Node | None:
    if any(amount < 0 for amount in pad):
        return None
    fill = InMemory(torch.full((), value, dtype=source.dtype, device="cpu"))
    for from_last, amounts in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        dim = len(source.shape) - 1 - from_last
        whole = Region.whole(source.shape)
        before, after = (Expand(fill, whole.along(dim, 0, size).shape) for size in amounts)
        source = Concatenate([before, source, after], dim)
    return source


def _mm(left: Node, right: Node) -> Node:
    if (len(left.shape), len(right.shape)) != (2, 2) or left.shape[1] != right.shape[0]:
        raise RuntimeError(f"cannot multiply matrices of shapes {left.shape} and {right.shape}")
    if left.dtype != right.dtype:
        raise RuntimeError(f"cannot multiply matrices of dtypes {left.dtype} and {right.dtype}")
    return Product(left, right)


def _to_copy(source: Node, dtype: torch.dtype | None = None, **_: Any) -> Node:
    return cast(source, dtype or source.dtype)


_RESHAPES = (
    aten.view.default,
    aten._unsafe_view.default,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
)

RULES: dict[object, Callable[..., Node | list[Node] | None]] = {
    **{operator: _reshape_rule(operator) for operator in _RESHAPES},
    aten.alias.default: _identity,
    aten.clone.default: _identity,
    aten.detach.default: _identity,
    aten._to_copy.default: _to_copy,
    aten.cat.default: _cat,
    aten.constant_pad_nd.default: _pad,
    aten.expand.default: _expand,
    aten.flip.default: _flip,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.mean.dim: _mean,
    aten.mm.default: _mm,
    aten.permute.default: _permute,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split_with_sizes,
    aten.stack.default: _stack,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.unbind.int: _unbind,
    aten.view.dtype: lambda source, dtype: Bitcast(source, meta_like(source).view(dtype)),
}
