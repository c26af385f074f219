"""Where outputs are all-reduced in the forward pass, and gradients in the backward pass.

The model's code is not rewritten, so each all-reduce must be a hook at the boundary of a module.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from loadstone_tp.tracing.dependencies import Dependencies
from loadstone_tp.tracing.groups import ColRowGroup, Unshardable
from loadstone_tp.tracing.trace import Call, Op, Trace

# These operators are linear in all their floating-point inputs together.
_LINEAR = frozenset(
    ("add", "sub", "neg", "sum", "mean", "cat", "stack", "clone", "copy", "_to_copy", "where",
     "index", "index_select", "gather", "index_add", "index_put", "index_copy", "scatter",
     "scatter_add", "masked_fill", "constant_pad_nd")
)  # fmt: skip
# These are linear in one input while the other is fixed.
_BILINEAR = frozenset(("mul", "div", "mm", "bmm"))
# A module for a hook is sought this far up an operator's call stack.
_MAX_DEPTH = 4


@dataclass(eq=False)
class Block:
    """Groups that share an all-reduce. The ``partial_`` fields are as in `TPPlan`.

    Attributes:
        merged_from: the blocks to fall back on if this one fails.
        partial_ops: the operators from the row-parallel matmuls to the all-reduce.
        biases: the weights that those operators add, which only one rank may hold.
    """

    groups: Sequence[ColRowGroup]
    merged_from: Sequence[Block] = ()
    partial_ops: set[Op] = field(default_factory=set)
    biases: set[str] = field(default_factory=set)
    partial_outputs: dict[str, set[int | None]] = field(default_factory=dict)
    partial_input_grads: dict[str, set[str]] = field(default_factory=dict)
    partial_output_grads: set[str] = field(default_factory=set)
    partial_grads: set[str] = field(default_factory=set)

    @property
    def rows(self) -> list[Op]:
        return [op for group in self.groups for op in group.rows]


def groups_in(blocks: Iterable[Block]) -> list[ColRowGroup]:
    return [group for block in blocks for group in block.groups]


@dataclass
class _Prologue:
    """The replicated operators of a call that feed only the block, with what they start from."""

    call: Call
    ops: set[Op] = field(default_factory=set)
    arguments: set[str] = field(default_factory=set)
    weights: set[str] = field(default_factory=set)


class BlockBuilder:
    def __init__(self, trace: Trace, deps: Dependencies):
        self.trace, self.deps = trace, deps
        self._unused_weights = [name for name in trace.shapes if not trace.users[name]]

    def build(self, groups: Sequence[ColRowGroup], reduce_at: str | None = None) -> Block:
        """Outputs within the module `reduce_at` are all-reduced there, and others at once."""
        block, calls = Block(groups), set()
        modules = {self._find_reduce_module(op, block.rows, reduce_at) for op in block.rows}
        for op in block.rows:
            # A hook runs at every call, including one in which only a single expert has tokens.
            hooked = [call for call in op.call.stack if call.module in modules and call.stop]
            calls.add(hooked[-1] if hooked else op.call)
        for call in sorted(calls, key=lambda call: call.start):
            self._add_partial_outputs(block, call)
        self._add_partial_grads(block)
        return block

    def merge_siblings(self, blocks: Sequence[Block]) -> list[Block]:
        """Let blocks whose outputs are only added up, such as experts, share one all-reduce."""
        result = list(blocks)
        by_ancestor: dict[str, list[Block]] = {}
        for block in blocks:
            for call in block.rows[0].call.stack[1:_MAX_DEPTH]:
                if call.module and call.module not in block.partial_outputs:
                    by_ancestor.setdefault(call.module, []).append(block)
        for module, siblings in sorted(by_ancestor.items(), key=lambda item: -len(item[0])):
            if len(siblings) > 1 and all(block in result for block in siblings):
                try:
                    merged = self.build(groups_in(siblings), module)
                except Unshardable:
                    continue
                merged.merged_from = siblings
                result = [merged, *(block for block in result if block not in siblings)]
        return result

    def _find_reduce_module(self, op: Op, rows: Sequence[Op], reduce_at: str | None) -> str:
        if reduce_at is not None and any(call.module == reduce_at for call in op.call.stack):
            return reduce_at
        if parent := op.call.parent:
            # A layer and the adapter beside it read the same inputs, and their parent adds them up.
            several = len({row.call for row in rows if parent.contains(row)}) > 1
            # On a GPU, a Mamba mixer may pass its last weight to a kernel and never call the layer.
            if several or any(each.name == "convolution" for each in self.trace.ops_in(parent)):
                return parent.module
        return op.call.module

    def _has_gradient(self, storage: int, reader: Op) -> bool:
        """A tensor of zeros that results are added into has none before the first of them."""
        earlier = [op for op in self.trace.writers[storage] if op.index < reader.index]
        is_constant = earlier and not any(op.reads for op in earlier)
        return storage in self.trace.requires_grad and not is_constant

    def _find_source_weights(self, storage: int) -> set[str]:
        """The weights that a storage is computed from, or none if it depends on activations too."""
        trace = self.trace
        if storage in trace.weights:
            return {trace.weights[storage]}
        found: set[str] = set()
        for op in trace.writers[storage]:
            reads = [s for s, _ in op.reads if s in trace.requires_grad and s != storage]
            if op.weight or len(reads) != 1 or not (weights := self._find_source_weights(reads[0])):
                return set()
            found |= weights
        return found

    def _add_partial_outputs(self, block: Block, call: Call) -> None:
        """Check that the call is linear in its row-parallel results, and note where they leave."""
        trace, rows, partial = self.trace, set(block.rows), set[int]()
        module = call.module or "the model"
        if not call.stop:
            raise Unshardable("its last product is in no module's forward")
        for op in trace.ops_in(call):
            inputs = [ref.storage for ref in op.reads if 0 not in ref.view.shape]
            if op not in self.deps.live or not (op in rows or partial.intersection(inputs)):
                continue
            name = op.name.removesuffix("_")
            if op.weight is not None or name in _LINEAR:
                if op in rows and inputs[0] in partial:
                    raise Unshardable("its products follow each other with no sum between")
                replicated = [s for s in inputs if s not in partial and self._has_gradient(s, op)]
                for storage in inputs[1:] if op.weight else replicated:
                    biases = self._find_source_weights(storage)
                    if not biases or call.find_arguments(storage):
                        raise Unshardable(f"{module} adds more to its result")
                    block.biases |= biases
                    block.partial_ops.update(trace.writers[storage])
            elif name not in _BILINEAR or sum(s in partial for s in inputs) > 1:
                raise Unshardable(f"{module} applies {name} to its result")
            block.partial_ops.add(op)
            partial.update(ref.storage for ref in op.writes)
        positions = {position for position, storage in call.outputs.items() if storage in partial}
        readers = (op for s in partial - set(call.outputs.values()) for op in trace.readers[s])
        if not positions or any(op.index >= call.stop and op in self.deps.live for op in readers):
            raise Unshardable(f"{module} does not return its result plainly")
        if unused := [name for name in self._unused_weights if name.startswith(f"{call.module}.")]:
            raise Unshardable(f"the trace did not reach {unused[0]}")
        block.partial_outputs.setdefault(call.module, set()).update(positions)

    def _add_partial_grads(self, block: Block) -> None:
        """Find the boundaries at which the gradient of each replicated input is all-reduced."""
        trace, is_merged = self.trace, len(block.groups) > 1
        ops = block.partial_ops.union(*(group.ops for group in block.groups))
        sharded = block.biases.union(*(group.shardings for group in block.groups))
        local = {ref.storage for op in ops for ref in op.writes}
        local.update(storage for storage, name in trace.weights.items() if name in sharded)
        backward = sorted(ops & trace.backward_ops, key=lambda op: op.index)
        block.partial_grads |= {op.weight for op in backward if op.weight} - sharded
        prologues: list[_Prologue] = []
        for op in backward:
            inputs = self._replicated_inputs([op], local)
            if not inputs or any(each.call.contains(op) for each in prologues):
                continue
            if is_merged and (gate := self._find_gate(op, inputs)):
                block.partial_output_grads.add(gate[0])
                ops.update(gate[1])
                continue
            found: list[_Prologue] = []
            for depth, call in enumerate([c for c in op.call.stack if c.stop][:_MAX_DEPTH]):
                if depth < 2 or not found:
                    found += filter(None, [self._find_prologue(call, backward, ops, local)])
            # A merged block must not take in a router's matmul, since its logits have other users.
            without_matmul = [each for each in found if not any(o.weight for o in each.ops)]
            if not (without_matmul if is_merged else found):
                raise Unshardable(f"a gradient enters {op.call.module} at no module's edge")
            # One all-reduce for an attention module is cheaper than one for each projection.
            best = without_matmul[-1] if without_matmul else found[0]
            prologues = [each for each in prologues if best.call not in each.call.stack] + [best]
        for each in prologues:
            block.partial_input_grads.setdefault(each.call.module, set()).update(each.arguments)
            block.partial_grads |= each.weights
            ops |= each.ops
        activations = set().union(*(group.storages for group in block.groups))
        users = [op for storage in activations for op in trace.readers[storage]]
        users += [op for n in sorted(block.partial_grads | block.biases) for op in trace.users[n]]
        if outside := self._find_outside(users, ops):
            raise Unshardable(f"{outside[0].call.module or 'the model'} uses a part of it whole")

    def _find_gate(self, op: Op, inputs: Sequence[int]) -> tuple[str, list[Op]] | None:
        """Find a sibling module whose output feeds only `op`, and the operators on the way."""
        trace, chain = self.trace, [op]
        while len(inputs) == 1 and len(writers := trace.writers[inputs[0]]) == 1:
            if self._find_outside(trace.readers[inputs[0]], chain):
                return None
            for call in writers[0].call.stack:
                if call.parent is op.call and call.outputs == {None: inputs[0]}:
                    return call.module, chain
            if writers[0].call is not op.call or writers[0].weight:
                return None
            chain += writers
            inputs = self._replicated_inputs(writers, ())
        return None

    def _find_outside(self, ops: Iterable[Op], inside: Collection[Op]) -> list[Op]:
        return [op for op in ops if op in self.trace.backward_ops and op not in inside]

    def _replicated_inputs(self, ops: Iterable[Op], local: Collection[int]) -> list[int]:
        storages = (ref.storage for op in ops for ref in op.reads)
        return [s for s in storages if s in self.trace.requires_grad and s not in local]

    def _find_prologue(
        self, call: Call, backward: Sequence[Op], block_ops: set[Op], local: set[int]
    ) -> _Prologue | None:
        """Follow the block's replicated inputs back to the call's arguments and to weights."""
        trace, prologue, seen = self.trace, _Prologue(call), set[int]()
        pending = self._replicated_inputs(filter(call.contains, backward), local)
        users: list[Op] = []
        while pending:
            if (storage := pending.pop()) in seen:
                continue
            seen.add(storage)
            writers = [op for op in trace.writers[storage] if call.contains(op)]
            if storage in trace.weights:
                prologue.weights.add(trace.weights[storage])
            elif names := call.find_arguments(storage):
                prologue.arguments.update(names)
                users += filter(call.contains, trace.readers[storage])
                if writers or storage in call.outputs.values():
                    return None
            elif writers and writers[0] is trace.writers[storage][0]:
                prologue.ops.update(writers)
                prologue.weights.update(op.weight for op in writers if op.weight)
                users += trace.readers[storage]
                pending += self._replicated_inputs(writers, local)
            else:
                return None
        return None if self._find_outside(users, block_ops | prologue.ops) else prologue
