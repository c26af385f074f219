"""The trace of a whole twin: operators on storages, within calls of modules.

Views are not operators here. A tensor is a storage and a layout, so views and writes in place need
no rules of their own.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from loadstone_tp.arguments import argument_names
from loadstone_tp.inference.examples import Example
from loadstone_tp.inference.runner import ATTENTION, Axis, Product, Runner, digest, results_in
from loadstone_tp.inference.twin import Ghost, Weight


class Layout(NamedTuple):
    """Where a tensor lies in a storage of `size` elements. A complex number is a `pair` of them."""

    size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    pair: bool


class Ref(NamedTuple):
    storage: int
    layout: Layout


@dataclass(eq=False)
class Call:
    """A call of a module: the operators from `start` to `stop`, and the storages at its ends."""

    module: str
    parent: Call | None
    start: int
    arguments: dict[str, Ref]
    stop: int = 0
    outputs: dict[int | None, int] = field(default_factory=dict)

    def names_of(self, storage: int) -> list[str]:
        return [name for name, ref in self.arguments.items() if ref.storage == storage]

    def outwards(self) -> Iterator[Call]:
        call: Call | None = self
        while call is not None:
            yield call
            call = call.parent


@dataclass(eq=False, slots=True)
class Op:
    """`arguments` has each tensor's layout in its place. A product with a weight has that `weight`,
    and reads its inputs and then any bias."""

    index: int
    name: str
    func: Any
    arguments: tuple[Any, ...]
    reads: tuple[Ref, ...]
    writes: tuple[Ref, ...]
    call: Call
    example: Example
    weight: str | None = None
    contracted: Axis | None = None
    produced: Axis | None = None

    @property
    def random(self) -> bool:
        if self.func is None or self.name == ATTENTION:
            return False
        return torch.Tag.nondeterministic_seeded in self.func.tags


@dataclass
class Trace:
    """
    Attributes:
        computed: the matrices that have values, so that their products are ordinary operators.
        generates: whether a step with a cache was among the examples that were tried.
        examples: those that ran to their end.
        failures: why each of the others did not.
        weights: the name of the parameter or saved buffer in each such storage.
        carrying: the storages that a gradient can flow back through.
        results: what the examples returned.
        digests: the inputs of each product, and the results of each example.
    """

    eager: bool
    computed: Collection[str]
    generates: bool = False
    ops: list[Op] = field(default_factory=list)
    examples: list[Example] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    weights: dict[int, str] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    carrying: set[int] = field(default_factory=set)
    results: list[Ref] = field(default_factory=list)
    digests: dict[object, torch.Tensor] = field(default_factory=dict)

    @functools.cached_property
    def readers(self) -> dict[int, list[Op]]:
        return self._by_storage("reads")

    @functools.cached_property
    def writers(self) -> dict[int, list[Op]]:
        return self._by_storage("writes")

    def _by_storage(self, side: str) -> dict[int, list[Op]]:
        found = defaultdict(list)
        for op in self.ops:
            for ref in getattr(op, side):
                found[ref.storage].append(op)
        return found

    @functools.cached_property
    def users(self) -> dict[str, list[Op]]:
        """The operators that use each weight."""
        found = defaultdict(list, {n: [*self.readers[s]] for s, n in self.weights.items()})
        for op in self.ops:
            if op.weight is not None:
                found[op.weight].append(op)
        return found

    @functools.cached_property
    def on_gradient_paths(self) -> set[Op]:
        """The operators that a backward pass from the results would go through."""
        reached, ops = {ref.storage for ref in self.results} & self.carrying, set()
        for op in reversed(self.ops):
            if any(ref.storage in reached for ref in op.writes):
                ops.add(op)
                reached.update(ref.storage for ref in op.reads if ref.storage in self.carrying)
        return ops


class _Recorder(Runner):
    def __init__(self, model: nn.Module, eager: bool, computed: Collection[str]):
        self.trace, self._storages = Trace(eager, computed), 0
        self._of_weight: dict[str, int] = {}
        super().__init__(model, eager, computed)
        self.call = self.root = Call("", None, 0, {})
        self.current: Example
        for name, module in self.twin.named_modules():
            module.register_forward_pre_hook(functools.partial(self._enter, name), with_kwargs=True)
            module.register_forward_hook(self._leave)

    def _storage(self, tensor: torch.Tensor) -> int:
        if isinstance(tensor, Ghost) and tensor.weight and tensor.weight.name in self._of_weight:
            return self._of_weight[tensor.weight.name]
        # torch keeps a storage's Python object, and so this mark, for as long as the storage.
        marks = vars((tensor.meta if isinstance(tensor, Ghost) else tensor).untyped_storage())
        if marks.get("trace") is not self:
            self._storages += 1
            marks.update(trace=self, number=self._storages)
        number: int = marks["number"]
        return number

    def ref(self, tensor: torch.Tensor) -> Ref:
        plain = tensor.meta if isinstance(tensor, Ghost) else tensor
        pair = plain.is_complex()
        size = plain.untyped_storage().nbytes() // plain.element_size() * (1 + pair)
        layout = Layout(size, tuple(plain.shape), plain.stride(), int(plain.storage_offset()), pair)
        return Ref(self._storage(tensor), layout)

    def on_stand_in(self, weight: Weight, tensor: torch.Tensor, trains: bool) -> None:
        self._of_weight[weight.name] = storage = self._storage(tensor)
        self.trace.weights[storage], self.trace.shapes[weight.name] = weight.name, weight.whole
        if trains:
            self.trace.carrying.add(storage)

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        named = dict(zip(argument_names(module), args, strict=False)) | kwargs
        tensors = {key: value for key, value in named.items() if isinstance(value, torch.Tensor)}
        if self.call is self.root:
            floats = (tensor for tensor in tensors.values() if tensor.is_floating_point())
            self.trace.carrying.update(map(self._storage, floats))
        refs = {key: self.ref(t) for key, t in tensors.items() if t.layout == torch.strided}
        self.call = Call(name, self.call, len(self.trace.ops), refs)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        places = enumerate(output) if type(output) in (tuple, list) else [(None, output)]
        self.call.outputs = {at: self._storage(t) for at, t in places if torch.is_tensor(t)}
        self.call.stop = len(self.trace.ops)
        self.call = self.call.parent or self.root

    def _add(self, name: str, func: Any, arguments: Any, reads: Any, results: Any) -> Op:
        trace, writes = self.trace, tuple(map(self.ref, results))
        op = Op(
            len(trace.ops), name, func, arguments, tuple(reads), writes, self.call, self.current
        )
        trace.ops.append(op)
        if func is None or any(ref.storage in trace.carrying for ref in reads):
            inexact = (t.is_floating_point() or t.is_complex() for t in results)
            trace.carrying.update(r.storage for r, yes in zip(writes, inexact, strict=True) if yes)
        return op

    def on_product(self, product: Product) -> None:
        reads = [self.ref(t) for t in (product.inputs, product.bias) if t is not None]
        op = self._add("product", None, (), reads, [product.outputs])
        op.weight, op.contracted, op.produced = (
            product.weight.name,
            product.contracted,
            product.produced,
        )
        self.trace.digests[product.key] = digest(product.inputs)

    def on_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = func.overloadpacket.__name__
        if func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
            return
        reads: list[Ref] = []

        def frozen(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                reads.append(self.ref(value))
                return reads[-1].layout
            return tuple(map(frozen, value)) if isinstance(value, list | tuple) else value

        defaults = func._schema.arguments[len(args) :]
        arguments = frozen(
            [*args, *(kwargs.get(each.name, each.default_value) for each in defaults)]
        )
        only_shapes = name.startswith("new_") or name.endswith("_like")
        results = result if isinstance(result, list | tuple) else [result]
        tensors = [each for each in results if isinstance(each, torch.Tensor)]
        self._add(name, func, arguments, () if only_shapes else reads, tensors)


def record(
    model: nn.Module,
    examples: Sequence[Example],
    eager: bool = False,
    computed: Collection[str] = (),
) -> Trace:
    recorder = _Recorder(model, eager, computed)
    trace = recorder.trace
    trace.generates = any(example.continues for example in examples)
    for example, run in recorder.run(examples):
        recorder.current, recorder.call, start = example, recorder.root, len(trace.ops)
        try:
            results = results_in(run())
        except Exception as error:
            del trace.ops[start:]
            reason = str(error).strip().partition("\n")[0]
            trace.failures.append(f"{example.name} ({type(error).__name__}: {reason})")
            continue
        trace.examples.append(example)
        trace.results += map(recorder.ref, results)
        trace.digests |= {(example.name, at): digest(each) for at, each in enumerate(results)}
    return trace
