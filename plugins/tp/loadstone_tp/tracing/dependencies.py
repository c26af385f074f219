"""A backward pass over a trace, which supposes that every matmul with a weight is row-parallel.

It gives each element of each storage the range of those matmuls' input features that depend on it.
An element with a narrow range is needed only by the rank that has those features.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from loadstone_tp.tracing.rules import Ranges, feature_ranges, find_rule, unbroadcast, union
from loadstone_tp.tracing.trace import Op, TensorRef, Trace, View

#: The ranges of all elements of a storage. They repeat for every token, so they compress well.
Packed = bytes

_ALL_FEATURES = np.array([0, -1], dtype=np.float32)
_MAX_PER_HEAD_NUMEL = 1 << 20


@dataclass
class Dependencies:
    """The result of the backward pass.

    Attributes:
        ranges: those of each storage, unless every feature depends on all of it.
        live: the operators whose results are used.
        shardable: the live operators of whose result a rank needs only a shard, each with the
            storages of which it then reads only a shard.
        unsupported: the shardable operators that no rule covers.
        columns: for each shardable matmul with a weight, the ranges of its output features.
    """

    ranges: dict[int, Packed] = field(default_factory=dict)
    live: set[Op] = field(default_factory=set)
    shardable: dict[Op, list[int]] = field(default_factory=dict)
    unsupported: set[Op] = field(default_factory=set)
    columns: dict[Op, Ranges] = field(default_factory=dict)


def find_dependencies(trace: Trace) -> Dependencies:
    backward = _BackwardPass()
    for ref in trace.results:
        backward.add_use(ref, None)
    for op in reversed(trace.ops):
        backward.visit(op)
    for storage in trace.weights:
        backward.resolve(storage)
    return backward.deps


def find_per_head_matrices(trace: Trace, deps: Dependencies) -> set[str]:
    """Small matrices that are applied to each head, so that the heads are among their tokens."""
    names = {op.weight for op, ranges in deps.columns.items() if not is_shardable(ranges)}
    return {name for name in names if name and math.prod(trace.shapes[name]) <= _MAX_PER_HEAD_NUMEL}


def is_shardable(ranges: Ranges) -> bool:
    """Whether some element is needed by some features, but not by all."""
    starts, stops = ranges[..., 0], ranges[..., 1]
    is_partial = (starts != _ALL_FEATURES[0]) | (stops != _ALL_FEATURES[1])
    return bool((np.isfinite(starts) & is_partial).any())


def unpack(packed: Packed) -> Ranges:
    return np.frombuffer(bytearray(zlib.decompress(packed)), np.float32).reshape(-1, 2)


def unpack_view(packed: Packed, view: View) -> Ranges:
    return union(_as_strided(unpack(packed), view), [-1]).squeeze(-2)


def _pack(ranges: Ranges) -> Packed:
    return zlib.compress(ranges.tobytes(), 1)


def _pack_view(ranges: Ranges, view: View) -> Packed:
    """The elements outside the view get the empty range, which is infinite."""
    storage = np.full((view.storage_size, 2), np.inf, np.float32)
    if math.prod(view.shape):
        if expanded := [dim for dim, stride in enumerate(view.strides) if not stride]:
            ranges = union(np.broadcast_to(ranges, (*view.shape, 2)), expanded)
        _as_strided(storage, view)[...] = ranges[..., None, :]
    return _pack(storage)


def _as_strided(storage: Ranges, view: View) -> Ranges:
    """The result has one more dim, before the last, for the two halves of a complex number."""
    halves = 2 if view.is_complex else 1
    strides = (*(8 * halves * stride for stride in view.strides), 8, 4)
    shape = (*view.shape, halves, 2)
    return np.ndarray(shape, np.float32, storage, 8 * halves * view.offset, strides)


@dataclass(frozen=True)
class _Propagated:
    """The ranges of a shardable operator's inputs. None marks an input that is needed in full."""

    inputs: list[Packed | None]
    unsupported: bool = False
    columns: Ranges | None = None


class _BackwardPass:
    def __init__(self) -> None:
        self.deps = Dependencies()
        self._full_uses: dict[int, set[View]] = defaultdict(set)
        # Repeated layers lead to the same computations, so each is cached.
        self._propagated: dict[object, _Propagated | None] = {}
        self._union = functools.cache(lambda a, b: _pack(np.minimum(unpack(a), unpack(b))))
        self._pack_full = functools.cache(lambda view: _pack_view(_ALL_FEATURES, view))
        self._pack_features = functools.cache(lambda v: _pack_view(feature_ranges(v.shape[-1]), v))

    def add_use(self, ref: TensorRef, packed: Packed | None) -> None:
        if packed is None:
            self._full_uses[ref.storage].add(ref.view)
        elif (known := self.deps.ranges.setdefault(ref.storage, packed)) != packed:
            self.deps.ranges[ref.storage] = self._union(known, packed)

    def resolve(self, storage: int) -> Packed | None:
        """Return a storage's ranges. Its full uses are packed only if it has other uses too."""
        if storage in self.deps.ranges:
            for view in self._full_uses.pop(storage, ()):
                self.add_use(TensorRef(storage, view), self._pack_full(view))
        return self.deps.ranges.get(storage)

    def visit(self, op: Op) -> None:
        outputs = [self.resolve(ref.storage) for ref in op.writes]
        used_in_full = any(self._full_uses.get(ref.storage) for ref in op.writes)
        if op.writes and (not (used_in_full or any(outputs)) or 0 in op.writes[0].view.shape):
            return
        self.deps.live.add(op)
        inputs: list[Packed | None] = [None] * len(op.reads)
        if outputs and outputs[0] and not used_in_full:
            key = op.func, op.arguments, outputs[0], *(ref.view for ref in op.reads + op.writes)
            if key not in self._propagated:
                self._propagated[key] = _propagate(op, outputs[0])
            if (found := self._propagated[key]) is not None:
                inputs = list(found.inputs)
                pairs = zip(op.reads, inputs, strict=True)
                self.deps.shardable[op] = [ref.storage for ref, packed in pairs if packed]
                if found.unsupported:
                    self.deps.unsupported.add(op)
                if found.columns is not None:
                    self.deps.columns[op] = found.columns
        if op.in_features is not None:
            inputs[0] = self._pack_features(op.reads[0].view)
        for ref, packed in zip(op.reads, inputs, strict=True):
            self.add_use(ref, packed)


def _propagate(op: Op, output: Packed) -> _Propagated | None:
    ranges = unpack_view(output, op.writes[0].view)
    if not is_shardable(ranges):
        return None
    columns = None
    try:
        if op.weight is not None:
            columns = unbroadcast(ranges, [ranges.shape[-2]])
            inputs = [None, *(unbroadcast(ranges, ref.view.shape) for ref in op.reads[1:])]
        elif (rule := find_rule(op)) is not None:
            inputs = list(rule(op, ranges))
        else:
            raise LookupError(op.name)
        packed = [
            _pack_view(each, ref.view) if each is not None and is_shardable(each) else None
            for ref, each in zip(op.reads, inputs, strict=True)
        ]
    except (LookupError, TypeError, ValueError):  # The rule does not cover these arguments.
        return _Propagated([None] * len(op.reads), unsupported=True)
    return _Propagated(packed, columns=columns)
