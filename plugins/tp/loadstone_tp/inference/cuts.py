"""Groups of weights that are cut together, and how their units are shared among ranks."""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from loadstone_tp.inference.demand import Demand, is_cut, unpacked, viewed
from loadstone_tp.inference.recording import Op, Ref, Trace
from loadstone_tp.inference.rules import Need, joined
from loadstone_tp.inference.runner import Axis
from loadstone_tp.split import Held, Table, even_edges

_SMALL_ELEMENTS = 1 << 20


class Unsplittable(Exception):
    """Why some weights stay whole, as the end of a sentence."""


@dataclass(eq=False)
class Cut:
    """Products cut by their outputs (`columns`), whose results pass through `between` and into
    products cut by their inputs (`rows`), with no rank needing another's part on the way.

    Attributes:
        storages: those that are cut.
        width: the number of inputs of each row.
        levels: the sizes, among those inputs, of the units that can be told apart, from a group of
            heads that share their keys down to one head.
        bounds: the inputs that each rank computes.
        held: what that makes each rank hold.
        tables: as in `Split`.
    """

    columns: list[Op] = field(default_factory=list)
    between: list[Op] = field(default_factory=list)
    rows: list[Op] = field(default_factory=list)
    storages: set[int] = field(default_factory=set)
    width: int = 0
    levels: Sequence[int] = ()
    bounds: Sequence[tuple[int, int]] = ()
    held: dict[str, Held] = field(default_factory=dict)
    tables: dict[str, dict[str, Table]] = field(default_factory=dict)

    @property
    def ops(self) -> list[Op]:
        return sorted({*self.columns, *self.between, *self.rows}, key=lambda op: op.index)

    @functools.cached_property
    def matrices(self) -> list[str]:
        return list(dict.fromkeys(op.weight for op in self.ops if op.weight is not None))


def applied_to_each_head(trace: Trace, demand: Demand) -> set[str]:
    """Small matrices whose products are cut, but not by their outputs: heads are among the rows."""
    names = {op.weight for op, need in demand.columns.items() if op.weight and not is_cut(need)}
    return {name for name in names if math.prod(trace.shapes[name]) <= _SMALL_ELEMENTS}


def cuts_in(trace: Trace, demand: Demand) -> list[Cut]:
    """The candidates, of which some share a weight: one product's outputs are another's inputs."""
    parents: dict[object, object] = {}

    def root(item: object) -> object:
        while parents.setdefault(item, item) != item:
            parents[item] = item = parents[parents[item]]
        return item

    written = {op.writes[0].storage for op in demand.cut}
    rows = [op for op in trace.ops if op.contracted and op.reads[0].storage in written]
    rows = [op for op in rows if op in demand.live]
    for op, storages in demand.cut.items():
        # What is written whole ends a cut, though a single reader needs only a part of it.
        passed = [s for s in storages if s in written or s in trace.weights]
        for other in (*passed, *[("column", op.weight)] * (op in demand.columns)):
            parents[root(other)] = root(op.writes[0].storage)
    for op in rows:
        parents[root(("row", op.weight))] = root(op.reads[0].storage)

    found: dict[object, Cut] = defaultdict(Cut)
    for op in trace.ops:
        if op in demand.cut:
            cut = found[root(op.writes[0].storage)]
            (cut.columns if op in demand.columns else cut.between).append(op)
            cut.storages.update(ref.storage for ref in op.writes)
    for op in rows:
        found[root(op.reads[0].storage)].rows.append(op)
    return [cut for cut in found.values() if cut.columns and cut.rows and _does_work(cut)]


def _does_work(cut: Cut) -> bool:
    """Two products with nothing between them are a low-rank pair, not worth an all-reduce."""
    return any(op.name not in ("clone", "_to_copy") for op in cut.between)


def share_out(cut: Cut, trace: Trace, demand: Demand, size: int, unit: int) -> None:
    """Fill in what each of `size` ranks holds, if rows may be cut at the multiples of `unit`."""
    tables = _take_out_tables(cut, trace)
    if lost := [op for op in cut.between if op in demand.lost]:
        raise Unsplittable(f"nothing is known of how the operator {lost[0].name} mixes its inputs")
    steps = any(example.continues for example in trace.examples)
    if not steps and trace.generates and any(op.name == "convolution" for op in cut.between):
        raise Unsplittable("it keeps a state between tokens, and the trace could not take a step")
    widths = {op.reads[0].layout.shape[-1] for op in cut.rows}
    if len(widths) > 1 or {op.weight for op in cut.columns} & {op.weight for op in cut.rows}:
        raise Unsplittable("its products do not form a pair")
    (cut.width,) = widths
    needs = dict(_needs(cut, trace, demand))
    cut.levels = _levels([needs[op.weight][2] for op in cut.columns if op.weight], cut.width)
    cut.bounds = _bounds(0, cut.width, [math.lcm(level, unit) for level in cut.levels], size)
    if len(set(cut.bounds)) == 1:
        raise Unsplittable("it has only one head, or one group of low-bit weights")
    for name, (role, dim, need) in needs.items():
        starts, stops = _stretches(need, cut.width)
        ranks = [np.flatnonzero((starts < b) & (stops > a)) for a, b in cut.bounds]
        if not all(map(len, ranks)):
            raise Unsplittable(f"only some ranks would need {name}")
        # A rank that is left over repeats another's work, and adds zeros to the result.
        idle = [role == "row" and b in cut.bounds[:at] for at, b in enumerate(cut.bounds)]
        kept = [len(own) if zeros else own for own, zeros in zip(ranks, idle, strict=True)]
        cut.held[name] = Held(role, dim, len(need), kept)
    head = cut.levels[-1]
    heads = [(start // head, stop // head) for start, stop in cut.bounds]
    for (module, name), ref in tables.items():
        need = viewed(unpacked(demand.patterns[ref.storage]), ref.layout).min(-2)
        table = Table(_of_elements(name, need)[0], cut.width // head, heads)
        cut.tables.setdefault(module, {})[name] = table


def _take_out_tables(cut: Cut, trace: Trace) -> dict[tuple[str, str], Ref]:
    """Values for each head that come from no weight, such as ALiBi's, and that a module is given.

    They are computed whole, since each depends on the number of all heads, and cut on arrival.
    """
    working = [op for op in cut.between if op.writes[0].storage in trace.carrying]
    modules, tables = {op.call.module for op in working}, {}
    pending: list[int] = []
    for op, ref in [(each, read) for each in working for read in each.reads]:
        if ref.storage in cut.storages and ref.storage not in trace.carrying:
            outside = all(each.call.module not in modules for each in trace.writers[ref.storage])
            for name in op.call.names_of(ref.storage) if outside else ():
                tables[op.call.module, name] = op.call.arguments[name]
                pending.append(ref.storage)
    while pending:
        if (storage := pending.pop()) in cut.storages:
            cut.storages.remove(storage)
            pending += [ref.storage for op in trace.writers[storage] for ref in op.reads]
    cut.between = [op for op in cut.between if op.writes[0].storage in cut.storages]
    return tables


def _stretches(need: Need, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The start and the end of the inputs that need each index. All keep what none needs."""
    known = np.where(np.isfinite(need), need, [0, -1]).astype(np.float64)
    edges = np.rint(known * width).astype(np.int64)
    return edges[:, 0], -edges[:, 1]


def _needs(cut: Cut, trace: Trace, demand: Demand) -> Iterator[tuple[str, tuple[str, int, Need]]]:
    """The role of each weight, the dim that it is cut along, and the need of each index there."""
    edges = np.arange(cut.width + 1, dtype=np.float32) / np.float32(cut.width)
    own = np.stack([edges[:-1], -edges[1:]], -1)
    uses: dict[str, list[tuple[str, Axis | None, Need]]] = defaultdict(list)
    for op in cut.ops:
        if op.weight is not None:
            is_column = op in demand.columns and op in cut.columns
            use = (
                ("column", op.produced, demand.columns[op])
                if is_column
                else ("row", op.contracted, own)
            )
            uses[op.weight].append(use)
    ops = set(cut.ops)
    for name, each in uses.items():
        if not set(trace.users[name]) & demand.live <= ops:
            raise Unsplittable(f"{name} is used whole elsewhere")
        yield name, (each[0][0], *_of_matrix(name, trace.shapes[name], each))
    passed = (s for op in cut.ops for s in demand.cut.get(op, ()) if op not in cut.rows)
    for storage in dict.fromkeys(passed):
        if storage in trace.weights and is_cut(need := unpacked(demand.patterns[storage])):
            name = trace.weights[storage]
            yield name, ("column", *_of_elements(name, need.reshape(*trace.shapes[name], 2)))
        elif storage not in trace.weights and not trace.writers[storage]:
            raise Unsplittable("it reads a computed table that has a value for each head")


def _of_matrix(
    name: str, shape: tuple[int, ...], uses: list[tuple[str, Axis | None, Need]]
) -> tuple[int, Need]:
    axes = [axis for _, axis, _ in uses if axis is not None]
    if len(axes) < len(uses) or len({axis.dim for axis in axes}) > 1:
        raise Unsplittable(f"{name} is not used as a plain matrix")
    whole = np.full((shape[axes[0].dim], 2), np.inf, np.float32)
    for axis, (_, _, need) in zip(axes, uses, strict=True):
        part = whole[axis.start : axis.start + axis.size]
        np.minimum(part, need, out=part)
    if len(whole) % axes[0].size == 0:  # Experts that lie end to end, of which few have run.
        repeated = np.tile(uses[0][2], (len(whole) // axes[0].size, 1))
        whole = np.where(np.isfinite(whole), whole, repeated)
    return axes[0].dim, whole


def _of_elements(name: str, need: Need) -> tuple[int, Need]:
    dims = range(need.ndim - 1)
    for dim in dims:
        along = joined(need, [other for other in dims if other != dim]).reshape(-1, 2)
        # A weight with a row for each head varies along its columns too, but across all heads.
        if is_cut(along) and (along[:, 0] >= 0.5).any():
            return dim, along
    if not dims:
        raise Unsplittable(f"only some ranks would need {name}")
    return 0, joined(need, dims[1:]).reshape(-1, 2)


def _levels(needs: Sequence[Need], width: int) -> list[int]:
    starts, stops = _stretches(np.concatenate(needs), width)
    sizes = np.maximum(stops - starts, 1)
    aligned = sizes[(starts % sizes == 0) & (width % sizes == 0) & (sizes < width)]
    levels = sorted(set(aligned.tolist()), reverse=True)
    # Each value of a head is needed by one input only, but no code lets a head be narrower.
    return [level for level in levels if level > 1] or levels


def _bounds(start: int, stop: int, levels: Sequence[int], size: int) -> list[tuple[int, int]]:
    """Whole units of the first level for each rank, or if ranks are more, ranks for each unit."""
    if not levels:
        return [(start, stop)] * size
    units = -(-(stop - start) // levels[0])
    edges = [start + edge for edge in even_edges(stop - start, min(units, size), levels[0])]
    if units >= size:
        return list(itertools.pairwise(edges))
    counts = np.diff(even_edges(size, units)).tolist()
    shares = zip(itertools.pairwise(edges), counts, strict=True)
    return [each for pair, count in shares for each in _bounds(*pair, levels[1:], count)]
