"""The trace of the full fake model: operators on storages, within calls of modules.

A tensor is recorded as a view of a numbered storage. View operators are not recorded, so neither
they nor writes in place need rules of their own.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from loadstone_tp.arguments import argument_names
from loadstone_tp.tracing.example_inputs import Example
from loadstone_tp.tracing.fake_model import FakeWeight, WeightSpec
from loadstone_tp.tracing.interpreter import (
    ATTENTION,
    DimSlice,
    Interpreter,
    Matmul,
    digest,
    first_line,
)


class View(NamedTuple):
    """Where a tensor lies in its storage, whose size counts a complex number as two elements."""

    storage_size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    is_complex: bool


class TensorRef(NamedTuple):
    storage: int
    view: View


@dataclass(eq=False)
class Call:
    """A call of a module, which ran ``trace.ops[start:stop]``. Until it returns, `stop` is 0."""

    module: str
    parent: Call | None
    start: int
    arguments: dict[str, TensorRef]
    stop: int = 0
    outputs: dict[int | None, int] = field(default_factory=dict)

    @property
    def stack(self) -> list[Call]:
        """This call and its callers, from the inside out."""
        return [self, *self.parent.stack] if self.parent else [self]

    def contains(self, op: Op) -> bool:
        return self.start <= op.index < self.stop

    def find_arguments(self, storage: int) -> list[str]:
        return [name for name, ref in self.arguments.items() if ref.storage == storage]


@dataclass(eq=False, slots=True)
class Op:
    """An operator, in whose `arguments` each tensor is replaced by its `View`.

    A matmul with a `weight` has no `func`. It reads its inputs and then any bias.
    """

    index: int
    name: str
    func: Any
    arguments: tuple[Any, ...]
    reads: tuple[TensorRef, ...]
    writes: tuple[TensorRef, ...]
    call: Call
    example: Example
    weight: str | None = None
    in_features: DimSlice | None = None
    out_features: DimSlice | None = None

    @property
    def is_random(self) -> bool:
        if self.func is None or self.name == ATTENTION:
            return False
        return torch.Tag.nondeterministic_seeded in self.func.tags


@dataclass
class Trace:
    """What the examples did when they ran, with the `Interpreter` options that they ran under.

    Attributes:
        has_cache: whether a decode step was tried, with or without success.
        examples: the examples that ran to their end.
        failures: why each of the others did not.
        weights: the name of the parameter or persistent buffer in each such storage.
        requires_grad: the storages that a gradient can flow back through.
        results: the tensors that the examples returned.
        digests: the digests of each matmul's inputs and of each example's results.
    """

    eager: bool
    materialized: Collection[str]
    has_cache: bool = False
    ops: list[Op] = field(default_factory=list)
    readers: dict[int, list[Op]] = field(default_factory=lambda: defaultdict(list))
    writers: dict[int, list[Op]] = field(default_factory=lambda: defaultdict(list))
    examples: list[Example] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    weights: dict[int, str] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    requires_grad: set[int] = field(default_factory=set)
    results: list[TensorRef] = field(default_factory=list)
    digests: dict[object, torch.Tensor] = field(default_factory=dict)

    def ops_in(self, call: Call) -> list[Op]:
        return self.ops[call.start : call.stop]

    @functools.cached_property
    def users(self) -> dict[str, list[Op]]:
        """The operators that use each weight."""
        found = defaultdict(list, {name: [*self.readers[s]] for s, name in self.weights.items()})
        for op in self.ops:
            if op.weight is not None:
                found[op.weight].append(op)
        return found

    @functools.cached_property
    def backward_ops(self) -> set[Op]:
        """The operators that a backward pass would go through. It never follows a decode step."""
        reached, ops = {ref.storage for ref in self.results} & self.requires_grad, set()
        for op in reversed(self.ops):
            if any(ref.storage in reached for ref in op.writes):
                ops.add(op)
                reached.update(ref.storage for ref in op.reads if ref.storage in self.requires_grad)
        return {op for op in ops if not op.example.is_decode_step}


class _Recorder(Interpreter):
    def __init__(self, model: nn.Module, eager: bool, materialized: Collection[str]):
        self.trace, self._numbering = Trace(eager, materialized), itertools.count(1)
        self._weight_storages: dict[str, int] = {}
        super().__init__(model, eager, materialized)
        self._call = self._root = Call("", None, 0, {})
        for name, module in self.fake_model.named_modules():
            module.register_forward_pre_hook(functools.partial(self._enter, name), with_kwargs=True)
            module.register_forward_hook(self._leave)

    def record(self, example: Example) -> None:
        trace, start, self._call = self.trace, len(self.trace.ops), self._root
        try:
            results = self.run(example)
        except Exception as error:
            del trace.ops[start:]
            trace.failures.append(f"{example.name} ({type(error).__name__}: {first_line(error)})")
            return
        for op in trace.ops[start:]:
            for ref in op.reads:
                trace.readers[ref.storage].append(op)
            for ref in op.writes:
                trace.writers[ref.storage].append(op)
        trace.examples.append(example)
        trace.results += map(self._ref, results)
        trace.digests |= {(example.name, i): digest(each) for i, each in enumerate(results)}

    def _storage(self, tensor: torch.Tensor) -> int:
        if isinstance(tensor, FakeWeight):
            if tensor.spec and tensor.spec.name in self._weight_storages:
                return self._weight_storages[tensor.spec.name]
            tensor = tensor.meta
        # torch keeps a storage's Python object, and so this mark, for as long as the storage. The
        # garbage collector cannot see that link, so the mark must not refer to the recorder.
        marks = vars(tensor.untyped_storage())
        if marks.get("numbering") is not self._numbering:
            marks.update(numbering=self._numbering, number=next(self._numbering))
        return int(marks["number"])

    def _ref(self, tensor: torch.Tensor) -> TensorRef:
        plain = tensor.meta if isinstance(tensor, FakeWeight) else tensor
        is_complex, offset = plain.is_complex(), int(plain.storage_offset())
        size = plain.untyped_storage().nbytes() // plain.element_size() * (2 if is_complex else 1)
        view = View(size, tuple(plain.shape), plain.stride(), offset, is_complex)
        return TensorRef(self._storage(tensor), view)

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        named = dict(zip(argument_names(module), args, strict=False)) | kwargs
        tensors = {key: value for key, value in named.items() if isinstance(value, torch.Tensor)}
        if self._call is self._root:
            floats = (tensor for tensor in tensors.values() if tensor.is_floating_point())
            self.trace.requires_grad.update(map(self._storage, floats))
        refs = {key: self._ref(t) for key, t in tensors.items() if t.layout == torch.strided}
        self._call = Call(name, self._call, len(self.trace.ops), refs)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        outputs = enumerate(output) if type(output) in (tuple, list) else [(None, output)]
        self._call.outputs = {i: self._storage(t) for i, t in outputs if torch.is_tensor(t)}
        self._call.stop = len(self.trace.ops)
        self._call = self._call.parent or self._root

    def _add_op(self, name: str, func: Any, arguments: Any, reads: Any, results: Any) -> Op:
        trace, writes = self.trace, tuple(map(self._ref, results))
        op = Op(len(trace.ops), name, func, arguments, reads, writes, self._call, self.example)
        trace.ops.append(op)
        if func is None or any(ref.storage in trace.requires_grad for ref in reads):
            inexact = (t for t in results if t.is_floating_point() or t.is_complex())
            trace.requires_grad.update(map(self._storage, inexact))
        return op

    def on_weight(self, spec: WeightSpec, tensor: torch.Tensor, is_parameter: bool) -> None:
        self._weight_storages[spec.name] = storage = self._storage(tensor)
        self.trace.weights[storage], self.trace.shapes[spec.name] = spec.name, spec.full_shape
        if is_parameter:
            self.trace.requires_grad.add(storage)

    def on_matmul(self, matmul: Matmul) -> None:
        reads = tuple(self._ref(t) for t in (matmul.inputs, matmul.bias) if t is not None)
        op = self._add_op("weight_matmul", None, (), reads, [matmul.outputs])
        op.weight = matmul.weight
        op.in_features, op.out_features = matmul.in_features, matmul.out_features
        self.trace.digests[matmul.key] = digest(matmul.inputs)

    def on_operator(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = func.overloadpacket.__name__
        if func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags:
            return
        reads: list[TensorRef] = []

        def freeze(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                reads.append(self._ref(value))
                return reads[-1].view
            return tuple(map(freeze, value)) if isinstance(value, list | tuple) else value

        rest = func._schema.arguments[len(args) :]
        arguments = freeze([*args, *(kwargs.get(each.name, each.default_value) for each in rest)])
        reads_only_shapes = name.startswith("new_") or name.endswith("_like")
        results = result if isinstance(result, list | tuple) else [result]
        tensors = [each for each in results if isinstance(each, torch.Tensor)]
        self._add_op(name, func, arguments, () if reads_only_shapes else tuple(reads), tensors)


def record(
    model: nn.Module, examples: Sequence[Example], eager: bool, materialized: Collection[str] = ()
) -> Trace:
    recorder = _Recorder(model, eager, materialized)
    recorder.trace.has_cache = any(example.is_decode_step for example in examples)
    for example in examples:
        recorder.record(example)
    return recorder.trace
