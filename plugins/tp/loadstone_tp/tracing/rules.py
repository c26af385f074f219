"""For each operator, which elements of its inputs each element of its output depends on.

`Ranges` gives each element of a tensor the range of a later matmul's input features that depend on
it, as fractions of them all. Its last dim holds the start and the negated stop, so that the union
of two ranges is their minimum. A rule maps the ranges of an operator's output to those of each
input that it reads, or to None if every feature depends on that input.

A rule whose ranges are too wide only leaves more of the model replicated. One whose ranges are too
narrow is caught by the verifier.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from loadstone_tp.tracing.interpreter import ATTENTION
from loadstone_tp.tracing.trace import Op, View

Ranges = NDArray[np.float32]
Rule = Callable[[Op, Ranges], Sequence[Ranges | None]]


def union(ranges: Ranges, dims: Sequence[int]) -> Ranges:
    axes = tuple(dim % (ranges.ndim - 1) for dim in dims) if ranges.ndim > 1 else ()
    result: Ranges = ranges.min(axis=axes, keepdims=True, initial=np.inf)
    return result


def unbroadcast(ranges: Ranges, shape: Sequence[int]) -> Ranges:
    extra = ranges.ndim - 1 - len(shape)
    ones = [extra + dim for dim, size in enumerate(shape) if size == 1]
    result: Ranges = union(ranges, [*range(extra), *ones])[(0,) * extra]
    return result


def feature_ranges(width: int) -> Ranges:
    """The ranges of a matmul's own input features."""
    points = np.arange(width + 1, dtype=np.float32) / np.float32(width)
    return np.stack([points[:-1], -points[1:]], -1)


def _shapes(op: Op) -> list[tuple[int, ...]]:
    return [ref.view.shape for ref in op.reads]


def _argument(op: Op, *names: str) -> Any:
    arguments = zip(op.func._schema.arguments, op.arguments, strict=True)
    return next((value for schema, value in arguments if schema.name in names), None)


def pointwise(op: Op, ranges: Ranges) -> list[Ranges]:
    return [unbroadcast(ranges, shape) for shape in _shapes(op)]


def _along(op: Op, ranges: Ranges) -> list[Ranges | None]:
    """Reductions, scans, sorts and gathers may mix any elements along their dims."""
    first = _shapes(op)[0]
    dims = _argument(op, "dim", "dims")
    dims = [dims] if isinstance(dims, int) else dims or range(len(first))
    dims = sorted(dim % len(first) for dim in dims)
    if ranges.ndim - 1 < len(first):
        ranges = np.expand_dims(ranges, tuple(dims))
    ranges = union(ranges, dims)
    return [unbroadcast(ranges, s) if len(s) == len(first) else None for s in _shapes(op)]


def _norm(op: Op, ranges: Ranges) -> list[Ranges]:
    return pointwise(op, union(ranges, range(-len(_argument(op, "normalized_shape")), 0)))


def _cat(op: Op, ranges: Ranges) -> list[Ranges | None]:
    dim = op.arguments[1] % (ranges.ndim - 1)
    sizes = [0 if shape == (0,) else shape[dim] for shape in _shapes(op)]
    parts = np.split(ranges, list(itertools.accumulate(sizes))[:-1], dim)
    return [part if size else None for part, size in zip(parts, sizes, strict=True)]


def _stack(op: Op, ranges: Ranges) -> list[Ranges]:
    return list(np.moveaxis(ranges, op.arguments[1] % (ranges.ndim - 1), 0))


def _pad(op: Op, ranges: Ranges) -> list[Ranges]:
    pads = op.arguments[1]
    dims = [-1 - i // 2 for i in range(0, len(pads), 2) if any(pads[i : i + 2])]
    return [union(ranges, dims)]


def _repeat(op: Op, ranges: Ranges) -> list[Ranges]:
    (shape,), times = _shapes(op), op.arguments[1]
    sizes = (1,) * (len(times) - len(shape)) + shape
    tiles = ranges.reshape(*itertools.chain(*zip(times, sizes, strict=True)), 2)
    return [union(tiles, range(0, 2 * len(times), 2)).reshape(*shape, 2)]


def _index(op: Op, ranges: Ranges) -> list[Ranges | None]:
    first, *indices = _shapes(op)
    dims = [dim for dim, index in enumerate(op.arguments[1]) if isinstance(index, View)]
    start = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    new = tuple(range(start, start + ranges.ndim - 1 - len(first) + len(dims)))
    return [np.expand_dims(union(ranges, new).squeeze(new), tuple(dims)), *[None] * len(indices)]


def _embedding(op: Op, ranges: Ranges) -> list[Ranges | None]:
    return [unbroadcast(ranges, [1, _shapes(op)[0][1]]), None]


def _matmul(op: Op, ranges: Ranges) -> list[Ranges]:
    added = [unbroadcast(ranges, shape) for shape in _shapes(op)[:-2]]
    return [*added, union(ranges, [-1]), union(ranges, [-2])]


def _convolution(op: Op, ranges: Ranges) -> list[Ranges]:
    """Only a depthwise convolution keeps the channels apart."""
    inputs, weight, *bias = _shapes(op)
    if not inputs[1] == weight[0] == _argument(op, "groups"):
        raise LookupError(op.name)
    channels = union(ranges, [0, *range(2, len(inputs))])
    return [channels, channels.swapaxes(0, 1), *[channels.reshape(-1, 2)] * len(bias)]


def _solve(op: Op, ranges: Ranges) -> list[Ranges]:
    return pointwise(op, union(ranges, [-1, -2]))


def _attention(op: Op, ranges: Ranges) -> list[Ranges]:
    query, key, _, *masks = _shapes(op)

    def by_kv_head(part: Ranges) -> Ranges:
        groups = part.reshape(len(part), key[1], query[1] // key[1], *part.shape[2:])
        return union(groups, [2])[:, :, 0]

    scores = union(ranges, [-1])
    keys, values = by_kv_head(union(scores, [-2])), by_kv_head(union(ranges, [-2]))
    return [scores, keys, values, *(unbroadcast(scores, shape) for shape in masks)]


_OPERATORS: dict[Rule, str] = {
    pointwise: "_to_copy clone copy fill zero masked_fill tril triu bernoulli uniform normal "
    "native_dropout gelu silu mish softplus hardtanh leaky_relu elu log_sigmoid_forward polar "
    "complex _prelu_kernel hardswish hardsigmoid floor_divide",
    _along: "_softmax _safe_softmax _log_softmax sum mean amax amin max min var std var_mean any "
    "all prod logsumexp linalg_vector_norm cumsum cumprod sort topk argmax flip roll gather "
    "scatter scatter_add index_select index_copy index_add",
    _norm: "native_layer_norm _fused_rms_norm",
    _cat: "cat",
    _stack: "stack",
    _pad: "constant_pad_nd",
    _repeat: "repeat",
    _index: "index",
    _embedding: "embedding",
    _matmul: "mm bmm addmm baddbmm",
    _convolution: "convolution",
    _solve: "linalg_solve_triangular",
    _attention: ATTENTION,
}
_RULES = {name: rule for rule, names in _OPERATORS.items() for name in names.split()}


def find_rule(op: Op) -> Rule | None:
    if op.func is None:
        return None
    if torch.Tag.pointwise in op.func.tags or not op.reads:
        return pointwise
    return _RULES.get(op.name.removesuffix("_"))
