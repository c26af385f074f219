"""Groups of weights that are sharded together, and the assignment of their heads to the ranks."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from loadstone_tp.plan import Bounds, ParamSharding, PerHeadArgument, split_evenly
from loadstone_tp.tracing.dependencies import Dependencies, is_shardable, unpack, unpack_view
from loadstone_tp.tracing.rules import Ranges, feature_ranges, union
from loadstone_tp.tracing.trace import Op, TensorRef, Trace


class Unshardable(Exception):
    """Some weights must stay replicated. The message completes "Whole, because ..."."""


@dataclass(eq=False)
class ColRowGroup:
    """Column-parallel matmuls that feed row-parallel ones, with no communication `between` them.

    `assign_shards` fills in `width` and the fields after it.

    Attributes:
        storages: the sharded activations.
        width: the number of input features of each row-parallel matmul.
        units: how many of those features belong together, from a key-value group down to a head.
        bounds: the features that each rank computes.
    """

    columns: list[Op] = field(default_factory=list)
    between: list[Op] = field(default_factory=list)
    rows: list[Op] = field(default_factory=list)
    storages: set[int] = field(default_factory=set)
    width: int = 0
    units: Sequence[int] = ()
    bounds: Bounds = ()
    shardings: dict[str, ParamSharding] = field(default_factory=dict)
    per_head_arguments: dict[str, dict[str, PerHeadArgument]] = field(default_factory=dict)

    @property
    def ops(self) -> list[Op]:
        return sorted({*self.columns, *self.between, *self.rows}, key=lambda op: op.index)

    @functools.cached_property
    def matrices(self) -> list[str]:
        return list(dict.fromkeys(op.weight for op in self.ops if op.weight is not None))


class _WeightRanges(NamedTuple):
    """The dim along which a weight can be sharded, and the ranges of the indices there."""

    style: str
    dim: int
    ranges: Ranges


def find_groups(trace: Trace, deps: Dependencies) -> list[ColRowGroup]:
    """Find the candidates. A matmul may be row-parallel in one and column-parallel in another."""
    parents: dict[object, object] = {}

    def root(item: object) -> object:  # This is union-find, over storages and weights.
        while parents.setdefault(item, item) != item:
            parents[item] = item = parents[parents[item]]
        return item

    sharded = {op.writes[0].storage for op in deps.shardable}
    rows = [op for op in trace.ops if op.in_features and op in deps.live]
    rows = [op for op in rows if op.reads[0].storage in sharded]
    for op, storages in deps.shardable.items():
        for storage in storages:
            # A storage that is written in full ends a group, even if a reader needs only a shard.
            if storage in sharded or storage in trace.weights:
                parents[root(storage)] = root(op.writes[0].storage)
        if op in deps.columns:
            parents[root(("column", op.weight))] = root(op.writes[0].storage)
    for op in rows:
        parents[root(("row", op.weight))] = root(op.reads[0].storage)

    groups: dict[object, ColRowGroup] = defaultdict(ColRowGroup)
    for op in trace.ops:
        if op in deps.shardable:
            group = groups[root(op.writes[0].storage)]
            (group.columns if op in deps.columns else group.between).append(op)
            group.storages.update(ref.storage for ref in op.writes)
    for op in rows:
        groups[root(op.reads[0].storage)].rows.append(op)
    return [each for each in groups.values() if each.columns and each.rows and _does_work(each)]


def _does_work(group: ColRowGroup) -> bool:
    """Two matmuls with nothing between them are a low-rank pair, and not worth an all-reduce."""
    return any(op.name not in ("clone", "_to_copy") for op in group.between)


def assign_shards(
    group: ColRowGroup, trace: Trace, deps: Dependencies, size: int, alignment: int
) -> None:
    """Divide a group among `size` ranks, at multiples of `alignment` of its features."""
    arguments = _extract_per_head_arguments(group, trace)
    if unknown := [op.name for op in group.between if op in deps.unsupported]:
        raise Unshardable(f"nothing is known of how the operator {unknown[0]} mixes its inputs")
    untraced_cache = trace.has_cache and not any(each.is_decode_step for each in trace.examples)
    if untraced_cache and any(op.name == "convolution" for op in group.between):
        raise Unshardable("it keeps a state between tokens, and the trace could not take a step")
    widths = {op.reads[0].view.shape[-1] for op in group.rows}
    if len(widths) > 1 or {op.weight for op in group.columns} & {op.weight for op in group.rows}:
        raise Unshardable("its products do not form a pair")
    group.width = width = widths.pop()
    weights = _find_weight_ranges(group, trace, deps)
    columns = [weights[op.weight].ranges for op in group.columns if op.weight]
    group.units = _find_units(columns, width)
    group.bounds = bounds = _divide(0, width, [math.lcm(u, alignment) for u in group.units], size)
    if len(set(bounds)) == 1:
        raise Unshardable("it has only one head, or one group of low-bit weights")
    # A rank that is left over repeats another's work, and its row-parallel weights are zeros.
    spare_ranks = [rank for rank in range(size) if bounds[rank] in bounds[:rank]]
    for name, (style, dim, ranges) in weights.items():
        starts, stops = _to_features(ranges, width)
        indices = [np.flatnonzero((starts < stop) & (stops > start)) for start, stop in bounds]
        if not all(map(len, indices)):
            raise Unshardable(f"only some ranks would need {name}")
        zero_ranks = spare_ranks if style == "row" else ()
        group.shardings[name] = ParamSharding(style, dim, len(ranges), indices, zero_ranks)
    head_dim = group.units[-1]
    heads = [(start // head_dim, stop // head_dim) for start, stop in bounds]
    for (module, name), ref in arguments.items():
        dim, _ = _find_sharded_dim(name, unpack_view(deps.ranges[ref.storage], ref.view))
        argument = PerHeadArgument(dim, width // head_dim, heads)
        group.per_head_arguments.setdefault(module, {})[name] = argument


def _extract_per_head_arguments(
    group: ColRowGroup, trace: Trace
) -> dict[tuple[str, str], TensorRef]:
    """Take out of the group the per-head arguments that come from no weight, such as ALiBi's.

    Their values depend on the number of all heads, so they are computed in full and then sliced.
    """
    ops = [op for op in group.between if op.writes[0].storage in trace.requires_grad]
    modules, arguments = {op.call.module for op in ops}, {}
    pending: list[int] = []
    for op in ops:
        for storage, _ in op.reads:
            is_constant = storage in group.storages and storage not in trace.requires_grad
            if is_constant and all(w.call.module not in modules for w in trace.writers[storage]):
                for name in op.call.find_arguments(storage):
                    arguments[op.call.module, name] = op.call.arguments[name]
                    pending.append(storage)
    while pending:
        if (storage := pending.pop()) in group.storages:
            group.storages.remove(storage)
            pending += [ref.storage for op in trace.writers[storage] for ref in op.reads]
    group.between = [op for op in group.between if op.writes[0].storage in group.storages]
    return arguments


def _to_features(ranges: Ranges, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Turn fractions into starts and stops. What no feature needs is kept by every rank."""
    if not (finite := np.isfinite(ranges)).all():
        ranges = np.where(finite, ranges, [0, -1])
    features = np.rint(ranges.astype(np.float64) * width).astype(np.int64)
    return features[:, 0], -features[:, 1]


def _find_weight_ranges(
    group: ColRowGroup, trace: Trace, deps: Dependencies
) -> dict[str, _WeightRanges]:
    found, ops = {}, group.ops
    for name in dict.fromkeys(op.weight for op in ops if op.weight is not None):
        if not deps.live.intersection(trace.users[name]).issubset(ops):
            raise Unshardable(f"{name} is used whole elsewhere")
        matmuls = [op for op in ops if op.weight == name]
        found[name] = _find_matrix_ranges(name, trace.shapes[name], matmuls, group, deps)
    reads = (s for op in ops if op not in group.rows for s in deps.shardable.get(op, ()))
    for storage in dict.fromkeys(reads):
        if storage in trace.weights and is_shardable(ranges := unpack(deps.ranges[storage])):
            name = trace.weights[storage]
            ranges = ranges.reshape(*trace.shapes[name], 2)
            found[name] = _WeightRanges("column", *_find_sharded_dim(name, ranges))
        elif storage not in trace.weights and not trace.writers[storage]:
            raise Unshardable("it reads a computed table that has a value for each head")
    return found


def _find_matrix_ranges(
    name: str, shape: tuple[int, ...], ops: Sequence[Op], group: ColRowGroup, deps: Dependencies
) -> _WeightRanges:
    """Unite the ranges from all of a matrix's matmuls, each of which may use a slice of it."""
    uses = [
        (op.out_features, deps.columns[op])
        if op in group.columns
        else (op.in_features, feature_ranges(group.width))
        for op in ops
    ]
    slices = [used for used, _ in uses if used is not None]
    if len(slices) < len(uses) or len({used.dim for used in slices}) > 1:
        raise Unshardable(f"{name} is not used as a plain matrix")
    full = np.full((shape[slices[0].dim], 2), np.inf, np.float32)
    for used, (_, ranges) in zip(slices, uses, strict=True):
        target = full[used.start : used.start + used.size]
        np.minimum(target, ranges, out=target)
    if len(full) % slices[0].size == 0:  # Experts may be concatenated, and only some have run.
        repeated = np.tile(uses[0][1], (len(full) // slices[0].size, 1))
        full = np.where(np.isfinite(full), full, repeated)
    return _WeightRanges("column" if ops[0] in group.columns else "row", slices[0].dim, full)


def _find_sharded_dim(name: str, ranges: Ranges) -> tuple[int, Ranges]:
    dims = range(ranges.ndim - 1)
    for dim in dims:
        along = union(ranges, [other for other in dims if other != dim]).reshape(-1, 2)
        # A weight with a row for each head varies along its columns too, but across all heads.
        if is_shardable(along) and (along[:, 0] >= 0.5).any():
            return dim, along
    if not dims:
        raise Unshardable(f"only some ranks would need {name}")
    return 0, union(ranges, dims[1:]).reshape(-1, 2)


def _find_units(ranges: Sequence[Ranges], width: int) -> list[int]:
    starts, stops = _to_features(np.concatenate(ranges), width)
    sizes = np.maximum(stops - starts, 1)
    counts = np.bincount(sizes[(starts % sizes == 0) & (sizes < width)])
    units = [size for size in np.flatnonzero(counts)[::-1].tolist() if width % size == 0]
    # Each feature of a value head is needed by one feature only, but no code can split a head.
    return [unit for unit in units if unit > 1] or units


def _divide(start: int, stop: int, units: Sequence[int], size: int) -> Bounds:
    """Give each rank whole units of the largest kind, or divide each unit among several ranks."""
    if not units:
        return [(start, stop)] * size
    unit, *smaller = units
    count = -(-(stop - start) // unit)
    bounds = [(start + a, start + b) for a, b in split_evenly(stop - start, min(count, size), unit)]
    if count >= size:
        return bounds
    shares = zip(bounds, split_evenly(size, count), strict=True)
    return [each for span, (first, end) in shares for each in _divide(*span, smaller, end - first)]
