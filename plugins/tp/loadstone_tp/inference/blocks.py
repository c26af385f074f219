"""Where the ranks' results are summed going forwards, and their gradients going backwards.

Both must be at the edge of a module, since the model's code is not rewritten.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from loadstone_tp.inference.cuts import Cut, Unsplittable
from loadstone_tp.inference.demand import Demand
from loadstone_tp.inference.recording import Call, Op, Trace

# Linear in all their floating inputs together, and in any one of them alone.
_SUMS = frozenset(
    ("add", "sub", "neg", "sum", "mean", "cat", "stack", "clone", "copy", "_to_copy", "where",
     "index", "index_select", "gather", "index_add", "index_put", "index_copy", "scatter",
     "scatter_add", "masked_fill", "constant_pad_nd")
)  # fmt: skip
_SCALINGS = frozenset(("mul", "div", "mm", "bmm"))
# How far from an operator a module is looked for.
_MAX_DEPTH = 4


@dataclass(eq=False)
class Block:
    """Cuts whose results are summed together.

    Attributes:
        parts: the blocks that this one was joined from.
        exits: as in `Split`, and so are `entries`, `gates` and `summed`.
        tail: the operators from the rows to the exits, which compute on one rank's summand.
        once: the biases that are added to a summand, and so must be on one rank only.
    """

    cuts: Sequence[Cut]
    parts: Sequence[Block] = ()
    exits: dict[str, set[int | None]] = field(default_factory=dict)
    tail: set[Op] = field(default_factory=set)
    once: set[str] = field(default_factory=set)
    entries: dict[str, set[str]] = field(default_factory=dict)
    gates: set[str] = field(default_factory=set)
    summed: set[str] = field(default_factory=set)

    @property
    def rows(self) -> list[Op]:
        return [op for cut in self.cuts for op in cut.rows]


@dataclass
class _Zone:
    """Within one call, the whole work of which only a block makes use."""

    call: Call
    ops: set[Op] = field(default_factory=set)
    arguments: set[str] = field(default_factory=set)
    weights: set[str] = field(default_factory=set)


class Blocks:
    def __init__(self, trace: Trace, demand: Demand):
        self.trace, self.demand = trace, demand
        self._unused = [name for name in trace.shapes if not trace.users[name]]

    def of(self, cuts: Sequence[Cut], exit_module: str | None = None) -> Block:
        """Rows within `exit_module` are summed there, and each other one as soon as it can be."""
        block = Block(cuts)
        exits = {self._exit_call(op, block.rows, exit_module).module for op in block.rows}
        # A hook runs at every call, also one in which a single expert has had tokens.
        calls = {
            [op.call, *(c for c in op.call.outwards() if c.module in exits and c.stop)][-1]
            for op in block.rows
        }
        for call in sorted(calls, key=lambda call: call.start):
            self._follow(block, call)
        self._find_entries(block, strict=len(cuts) > 1)
        return block

    def joined(self, blocks: Sequence[Block]) -> list[Block]:
        """Blocks whose results are only added up share one all-reduce, as experts do."""
        result = list(blocks)
        neighbours: dict[str, list[Block]] = {}
        for block in blocks:
            calls = list(block.rows[0].call.outwards())[1:_MAX_DEPTH]
            for call in (call for call in calls if call.module and call.module not in block.exits):
                neighbours.setdefault(call.module, []).append(block)
        for module, group in sorted(neighbours.items(), key=lambda item: -len(item[0])):
            if len(group) > 1 and all(block in result for block in group):
                try:
                    merged = self.of([cut for block in group for cut in block.cuts], module)
                except Unsplittable:
                    continue
                merged.parts = group
                result = [merged, *(block for block in result if block not in group)]
        return result

    def _exit_call(self, op: Op, rows: Sequence[Op], exit_module: str | None) -> Call:
        if wanted := [call for call in op.call.outwards() if call.module == exit_module]:
            return wanted[0]
        for call in list(op.call.outwards())[1:2]:
            # A layer and the adapter beside it read the same inputs, and one module adds them up.
            several = len({row.call for row in rows if call.start <= row.index < call.stop}) > 1
            # On a GPU, a mixer may hand its last weight to a fused kernel and never call the layer.
            if several or any(
                op.name == "convolution" for op in self.trace.ops[call.start : call.stop]
            ):
                return call
        return op.call

    def _carries(self, storage: int, until: Op) -> bool:
        """Zeros that results are added into do not, before the first of them."""
        trace = self.trace
        earlier = [op for op in trace.writers[storage] if op.index < until.index]
        return storage in trace.carrying and not (earlier and not any(op.reads for op in earlier))

    def _is_only_weights(self, storage: int) -> set[str] | None:
        """The weights that a storage's gradient would go to, unless it has passed through more."""
        trace = self.trace
        if storage in trace.weights:
            return {trace.weights[storage]}
        found: set[str] = set()
        for op in trace.writers[storage]:
            reads = [r.storage for r in op.reads if r.storage in trace.carrying]
            reads = [each for each in reads if each != storage]
            parts = [] if op.weight else [self._is_only_weights(each) for each in reads[:2]]
            if len(parts) != 1 or parts[0] is None:
                return None
            found |= parts[0]
        return found or None

    def _follow(self, block: Block, call: Call) -> None:
        """Check that all from the rows to the end of this call is linear in their results."""
        trace, rows, partial = self.trace, set(block.rows), set[int]()
        if not call.stop:
            raise Unsplittable("its last product is in no module's forward")
        for op in trace.ops[call.start : call.stop]:
            inputs = [ref.storage for ref in op.reads if 0 not in ref.layout.shape]
            if op not in self.demand.live or not (op in rows or partial.intersection(inputs)):
                continue
            others = [s for s in inputs if s not in partial and self._carries(s, op)]
            name = op.name.removesuffix("_")
            if op.weight is not None or name in _SUMS:
                if op in rows and inputs[0] in partial:
                    raise Unsplittable("its products follow each other with no sum between")
                for storage in inputs[1:] if op.weight else others:
                    weights = self._is_only_weights(storage)
                    if weights is None or call.names_of(storage):
                        raise Unsplittable(f"{call.module or 'the model'} adds more to its result")
                    block.once |= weights
                    block.tail.update(trace.writers[storage])
            elif name not in _SCALINGS or sum(s in partial for s in inputs) > 1:
                raise Unsplittable(f"{call.module or 'the model'} applies {name} to its result")
            block.tail.add(op)
            partial.update(ref.storage for ref in op.writes)
        places = {place for place, storage in call.outputs.items() if storage in partial}
        kept = partial - set(call.outputs.values())
        late = (op for storage in kept for op in trace.readers[storage] if op.index >= call.stop)
        if not places or any(op in self.demand.live for op in late):
            raise Unsplittable(f"{call.module or 'the model'} does not return its result plainly")
        if unused := [name for name in self._unused if name.startswith(f"{call.module}.")]:
            raise Unsplittable(f"the trace did not reach {unused[0]}")
        block.exits.setdefault(call.module, set()).update(places)

    def _find_entries(self, block: Block, strict: bool) -> None:
        """With `strict`, no whole product may be in a zone: a router's logits have other users."""
        trace = self.trace
        local = block.tail.union(*(cut.ops for cut in block.cuts))
        own = {ref.storage for op in local for ref in op.writes}
        settled = {*block.once, *(name for cut in block.cuts for name in cut.held)}
        # A cache carries no gradient from one step to the next.
        paths = [op for op in local if op in trace.on_gradient_paths and not op.example.continues]
        zones: list[_Zone] = []
        for op in sorted(paths, key=lambda op: op.index):
            block.summed.update({op.weight} - settled if op.weight else ())
            covered = any(zone.call.start <= op.index < zone.call.stop for zone in zones)
            if covered or not self._whole_inputs([op], own, settled):
                continue
            if strict and (gate := self._gate(op, self._whole_inputs([op], own, settled))):
                block.gates.add(gate[0])
                local.update(gate[1])
                continue
            calls = [call for call in op.call.outwards() if call.stop][:_MAX_DEPTH]
            fitting: list[_Zone] = []
            for depth, call in enumerate(calls):
                if depth < 2 or not fitting:
                    fitting += filter(None, [self._zone(call, paths, local, own, settled)])
            lean = [zone for zone in fitting if not any(each.weight for each in zone.ops)]
            if not (lean if strict else fitting):
                raise Unsplittable(f"a gradient enters {op.call.module} at no module's edge")
            # One sum for a whole attention is cheaper than one for each of its projections.
            zone = lean[-1] if lean else fitting[0]
            zones = [z for z in zones if zone.call not in z.call.outwards()] + [zone]
        for zone in zones:
            block.entries.setdefault(zone.call.module, set()).update(zone.arguments)
            block.summed |= zone.weights
            local |= zone.ops
        inner = set().union(*(cut.storages for cut in block.cuts))
        users = [op for storage in inner for op in trace.readers[storage]]
        users += [op for name in block.summed | block.once for op in trace.users[name]]
        if stray := self._strays(users, local):
            raise Unsplittable(f"{stray[0].call.module or 'the model'} uses a part of it whole")

    def _gate(self, op: Op, inputs: Sequence[int]) -> tuple[str, list[Op]] | None:
        """The module whose output, through some operators, is all the whole input of `op` alone."""
        trace, chain = self.trace, [op]
        while len(inputs) == 1 and len(writers := trace.writers[inputs[0]]) == 1:
            if self._strays(trace.readers[inputs[0]], set(chain)):
                return None
            for call in writers[0].call.outwards():
                if call.parent is op.call and call.outputs == {None: inputs[0]}:
                    return call.module, chain
            if writers[0].call is not op.call or writers[0].weight:
                return None
            chain += writers
            inputs = self._whole_inputs(writers, set(), set())
        return None

    def _strays(self, ops: Iterable[Op], allowed: set[Op]) -> list[Op]:
        paths = self.trace.on_gradient_paths
        return [op for op in ops if op in paths and op not in allowed and not op.example.continues]

    def _whole_inputs(self, ops: Iterable[Op], own: set[int], settled: set[str]) -> list[int]:
        trace = self.trace
        storages = (ref.storage for op in ops for ref in op.reads if ref.storage not in own)
        return [s for s in storages if s in trace.carrying and trace.weights.get(s) not in settled]

    def _zone(
        self, call: Call, paths: Sequence[Op], local: set[Op], own: set[int], settled: set[str]
    ) -> _Zone | None:
        trace, zone, seen = self.trace, _Zone(call), set[int]()
        inside = range(call.start, call.stop)
        pending = self._whole_inputs((op for op in paths if op.index in inside), own, settled)
        users: list[Op] = []
        while pending:
            if (storage := pending.pop()) in seen:
                continue
            seen.add(storage)
            writers = [op for op in trace.writers[storage] if op.index in inside]
            if storage in trace.weights:
                zone.weights.add(trace.weights[storage])
            elif names := call.names_of(storage):
                zone.arguments.update(names)
                users += [op for op in trace.readers[storage] if op.index in inside]
                if writers or storage in call.outputs.values():
                    return None
            elif writers and writers[0] is trace.writers[storage][0]:
                zone.ops.update(writers)
                zone.weights.update(op.weight for op in writers if op.weight)
                users += trace.readers[storage]
                pending += self._whole_inputs(writers, own, settled)
            else:
                return None
        return None if self._strays(users, local | zone.ops) else zone
