"""For each operator, which elements of its inputs each element of its output needs.

A need is an array with a last dim of two: the start, and the negated end, of the stretch of a later
product's inputs that depends on an element. Two needs are joined by taking their minimum. A rule
maps the output's need to one for each input that the operator reads, or None for the whole.

A rule may err towards needing more, which only keeps more of the model whole. One that erred the
other way would be caught by the proof.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from loadstone_tp.inference.recording import Layout, Op
from loadstone_tp.inference.runner import ATTENTION

Need = NDArray[np.float32]
Rule = Callable[[Op, Need], Sequence[Need | None]]


def joined(need: Need, dims: Sequence[int]) -> Need:
    axes = tuple(dim % (need.ndim - 1) for dim in dims) if need.ndim > 1 else ()
    result: Need = need.min(axis=axes, keepdims=True, initial=np.inf)
    return result


def unbroadcast(need: Need, shape: Sequence[int]) -> Need:
    extra = need.ndim - 1 - len(shape)
    ones = [extra + dim for dim, size in enumerate(shape) if size == 1]
    result: Need = joined(need, [*range(extra), *ones])[(0,) * extra]
    return result


def _shapes(op: Op) -> list[tuple[int, ...]]:
    return [ref.layout.shape for ref in op.reads]


def _argument(op: Op, *names: str) -> Any:
    schema = op.func._schema.arguments
    return next(
        (v for each, v in zip(schema, op.arguments, strict=True) if each.name in names), None
    )


def _pointwise(op: Op, need: Need) -> list[Need]:
    return [unbroadcast(need, shape) for shape in _shapes(op)]


def _along(op: Op, need: Need) -> list[Need | None]:
    """Anything along the dims may mix: reductions, scans, sorting, and picking by an index."""
    first = _shapes(op)[0]
    dims = _argument(op, "dim", "dims")
    dims = [dims] if isinstance(dims, int) else dims or range(len(first))
    dims = sorted(dim % len(first) for dim in dims)
    if need.ndim - 1 < len(first):
        need = np.expand_dims(need, tuple(dims))
    need = joined(need, dims)
    return [unbroadcast(need, s) if len(s) == len(first) else None for s in _shapes(op)]


def _norm(op: Op, need: Need) -> list[Need]:
    need = joined(need, range(-len(_argument(op, "normalized_shape")), 0))
    return _pointwise(op, need)


def _cat(op: Op, need: Need) -> list[Need | None]:
    dim = op.arguments[1] % (need.ndim - 1)
    sizes = [0 if shape == (0,) else shape[dim] for shape in _shapes(op)]
    parts = np.split(need, list(itertools.accumulate(sizes))[:-1], dim)
    return [part if size else None for part, size in zip(parts, sizes, strict=True)]


def _stack(op: Op, need: Need) -> list[Need]:
    return list(np.moveaxis(need, op.arguments[1] % (need.ndim - 1), 0))


def _pad(op: Op, need: Need) -> list[Need]:
    pads = op.arguments[1]
    return [joined(need, [-1 - at // 2 for at in range(0, len(pads), 2) if any(pads[at : at + 2])])]


def _repeat(op: Op, need: Need) -> list[Need]:
    (shape,), times = _shapes(op), op.arguments[1]
    sizes = (1,) * (len(times) - len(shape)) + shape
    tiles = need.reshape(*itertools.chain(*zip(times, sizes, strict=True)), 2)
    return [joined(tiles, range(0, 2 * len(times), 2)).reshape(*shape, 2)]


def _index(op: Op, need: Need) -> list[Need | None]:
    first, *indices = _shapes(op)
    dims = [dim for dim, index in enumerate(op.arguments[1]) if isinstance(index, Layout)]
    at = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    made = tuple(range(at, at + need.ndim - 1 - len(first) + len(dims)))
    return [np.expand_dims(joined(need, made).squeeze(made), tuple(dims)), *[None] * len(indices)]


def _embedding(op: Op, need: Need) -> list[Need | None]:
    return [unbroadcast(need, [1, _shapes(op)[0][1]]), None]


def _matmul(op: Op, need: Need) -> list[Need]:
    added = [unbroadcast(need, shape) for shape in _shapes(op)[:-2]]
    return [*added, joined(need, [-1]), joined(need, [-2])]


def _convolution(op: Op, need: Need) -> list[Need]:
    """Only the kind that keeps each channel to itself."""
    inputs, weight, *bias = _shapes(op)
    if not inputs[1] == weight[0] == _argument(op, "groups"):
        raise LookupError(op.name)
    channels = joined(need, [0, *range(2, len(inputs))])
    return [channels, channels.swapaxes(0, 1), *[channels.reshape(-1, 2)] * len(bias)]


def _solve(op: Op, need: Need) -> list[Need]:
    return _pointwise(op, joined(need, [-1, -2]))


def _attention(op: Op, need: Need) -> list[Need]:
    query, key, _, *masks = _shapes(op)

    def shared(part: Need) -> Need:
        groups = part.reshape(len(part), key[1], query[1] // key[1], *part.shape[2:])
        return joined(groups, [2])[:, :, 0]

    scores = joined(need, [-1])
    keys, values = shared(joined(scores, [-2])), shared(joined(need, [-2]))
    return [scores, keys, values, *(unbroadcast(scores, shape) for shape in masks)]


_NAMED: dict[Rule, str] = {
    _pointwise: "_to_copy clone copy fill zero masked_fill tril triu bernoulli uniform normal "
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
_RULES = {name: rule for rule, names in _NAMED.items() for name in names.split()}


def is_pointwise(op: Op) -> bool:
    return rule_for(op) is _pointwise


def rule_for(op: Op) -> Rule | None:
    if op.func is None:
        return None
    if torch.Tag.pointwise in op.func.tags or not op.reads:
        return _pointwise
    return _RULES.get(op.name.removesuffix("_"))
