"""One pass backwards over a trace, supposing that every product were cut across its inputs.

Each element of each storage learns the stretch of those inputs that depends on it, as a share of
them all. What only a short stretch needs can be left to one rank. Repeated layers ask the same
questions, so each answer is computed once.
"""

from __future__ import annotations

import functools
import math
import zlib
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from loadstone_tp.inference.recording import Layout, Op, Ref, Trace
from loadstone_tp.inference.rules import Need, joined, rule_for, unbroadcast

#: The need of each element of a storage, compressed. It repeats itself for every token.
Pattern = bytes

_EVERYONE = np.array([0, -1], dtype=np.float32)


def _packed(need: Need) -> Pattern:
    return zlib.compress(need.tobytes(), 1)


def unpacked(pattern: Pattern) -> Need:
    return np.frombuffer(bytearray(zlib.decompress(pattern)), np.float32).reshape(-1, 2)


def viewed(storage: Need, layout: Layout) -> Need:
    """With a dim before the last for the halves of a complex number."""
    width = 1 + layout.pair
    strides = (*(8 * width * stride for stride in layout.strides), 8, 4)
    shape = (*layout.shape, width, 2)
    return np.ndarray(shape, np.float32, storage, 8 * width * layout.offset, strides)


def _marked(layout: Layout, need: Need) -> Pattern:
    storage = np.full((layout.size, 2), np.inf, np.float32)
    if math.prod(layout.shape):
        repeated = [dim for dim, stride in enumerate(layout.strides) if not stride]
        need = joined(np.broadcast_to(need, (*layout.shape, 2)), repeated) if repeated else need
        viewed(storage, layout)[...] = need[..., None, :]
    return _packed(storage)


def is_cut(need: Need) -> bool:
    """Whether some element is needed, and not by all."""
    return bool((np.isfinite(need[..., 0]) & (need != _EVERYONE).any(-1)).any())


@dataclass
class Demand:
    """
    Attributes:
        patterns: for the storages that are not simply whole.
        live: the operators whose results are used.
        cut: those of them of whose result a rank needs only a part, each with the storages that
            this passes on to.
        lost: the cut ones that no rule covers.
        columns: for each cut product, the need of each of its outputs.
    """

    patterns: dict[int, Pattern] = field(default_factory=dict)
    live: set[Op] = field(default_factory=set)
    cut: dict[Op, list[int]] = field(default_factory=dict)
    lost: set[Op] = field(default_factory=set)
    columns: dict[Op, Need] = field(default_factory=dict)


@dataclass(frozen=True)
class _Step:
    """What an operator with a cut output passes on: a pattern for each input, or None for whole."""

    inputs: list[Pattern | None]
    lost: bool = False
    columns: Need | None = None


class _Pass:
    def __init__(self) -> None:
        self.demand = Demand()
        self._whole: dict[int, set[Layout]] = defaultdict(set)
        self._steps: dict[object, _Step | None] = {}
        self._merged = functools.cache(lambda a, b: _packed(np.minimum(unpacked(a), unpacked(b))))
        self._everyone = functools.cache(lambda layout: _marked(layout, _EVERYONE))
        self._features = functools.cache(self._by_feature)

    @staticmethod
    def _by_feature(layout: Layout) -> Pattern:
        edges = np.arange(layout.shape[-1] + 1, dtype=np.float32) / np.float32(layout.shape[-1])
        return _marked(layout, np.stack([edges[:-1], -edges[1:]], -1))

    def need(self, ref: Ref, pattern: Pattern | None) -> None:
        patterns = self.demand.patterns
        if pattern is None:
            self._whole[ref.storage].add(ref.layout)
        elif (known := patterns.setdefault(ref.storage, pattern)) != pattern:
            patterns[ref.storage] = self._merged(known, pattern)

    def settled(self, storage: int) -> Pattern | None:
        """Whole uses are only noted, until it turns out that their storage has a pattern."""
        for layout in self._whole.pop(storage, ()) if storage in self.demand.patterns else ():
            self.need(Ref(storage, layout), self._everyone(layout))
        return self.demand.patterns.get(storage)

    def visit(self, op: Op) -> None:
        patterns = [self.settled(ref.storage) for ref in op.writes]
        used = [
            bool(p or self._whole.get(r.storage)) for p, r in zip(patterns, op.writes, strict=True)
        ]
        if op.writes and not (any(used) and all(op.writes[0].layout.shape)):
            return
        self.demand.live.add(op)
        step = None
        if (
            patterns
            and patterns[0]
            and all(p or not u for p, u in zip(patterns, used, strict=True))
        ):
            layouts = tuple(ref.layout for ref in (*op.reads, *op.writes))
            key = op.func, op.arguments, layouts, patterns[0]
            if key not in self._steps:
                self._steps[key] = _step(op, patterns[0])
            step = self._steps[key]
        inputs: list[Pattern | None] = [None] * len(op.reads) if step is None else list(step.inputs)
        if step is not None:
            self.demand.cut[op] = [r.storage for r, p in zip(op.reads, inputs, strict=True) if p]
            self.demand.lost.update([op] * step.lost)
            if step.columns is not None:
                self.demand.columns[op] = step.columns
        if op.weight is not None and op.contracted is not None:
            inputs[0] = self._features(op.reads[0].layout)
        for ref, pattern in zip(op.reads, inputs, strict=True):
            self.need(ref, pattern)


def _step(op: Op, pattern: Pattern) -> _Step | None:
    need = viewed(unpacked(pattern), op.writes[0].layout).min(-2)
    if not is_cut(need):
        return None
    columns, rule = None, rule_for(op)
    try:
        if op.weight is not None:
            columns = unbroadcast(need, [need.shape[-2]])
            needs = [None, *(unbroadcast(need, ref.layout.shape) for ref in op.reads[1:])]
        elif rule is not None:
            needs = list(rule(op, need))
        else:
            raise LookupError(op.name)
        inputs = [
            _marked(ref.layout, each) if each is not None and is_cut(each) else None
            for ref, each in zip(op.reads, needs, strict=True)
        ]
    except (LookupError, TypeError, ValueError):  # A use of the operator that its rule leaves out.
        return _Step([None] * len(op.reads), lost=True)
    return _Step(inputs, columns=columns)


def demand_in(trace: Trace) -> Demand:
    backwards = _Pass()
    for ref in trace.results:
        backwards.need(ref, None)
    for op in reversed(trace.ops):
        backwards.visit(op)
    for storage in trace.weights:
        backwards.settled(storage)
    return backwards.demand
