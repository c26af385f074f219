"""Tensors that have a shape and no memory, on which a model's own code runs.

They claim to be on the CPU, because on the meta device attention takes its unfused path and
autocast fails. torch's fake tensors do that too, but are slower and refuse data-dependent code.
Here a value is computed when code asks for it, with noise in place of what comes from weights.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from loadstone.model.shape_inference import TensorSpec, infer, map_instances, signature, spec_of

Values = Callable[[], torch.Tensor]

_CPU = torch.device("cpu")
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_"}


@dataclass(slots=True)
class Storage:
    """What a tensor shares with its views. `allocation` is kept for as long as any of them is."""

    nbytes: int
    from_weights: bool
    allocation: object = None


class ShapeTensor(torch.Tensor):
    """`recipe` computes its values. It is None for floating values that depend on weights."""

    shared: Storage
    recipe: Values | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, spec: TensorSpec, shared: Storage, recipe: Values | None) -> ShapeTensor:
        tensor = cls._make_wrapper_subclass(
            cls, spec.shape, spec.stride, spec.offset, dtype=spec.dtype, device=_CPU
        )
        tensor.shared, tensor.recipe = shared, recipe
        return tensor

    @classmethod
    def weight(cls, shape: Sequence[int], dtype: torch.dtype) -> ShapeTensor:
        spec = spec_of(torch.empty(shape, dtype=dtype, device="meta"))
        return cls.of(spec, Storage(spec.nbytes, from_weights=True), None)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        other = other if isinstance(other, ShapeTensor) else ShapeMode().wrap(other)
        vars(torch._C.TensorBase)["data"].__set__(self, other)
        self.shared, self.recipe = other.shared, other.recipe

    def tolist(self) -> Any:
        with _disable_current_modes():
            return _values_of(self)().tolist()

    def data_ptr(self) -> NoReturn:
        raise RuntimeError("it calls a kernel that needs real memory")

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShapeTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return ShapeMode().__torch_dispatch__(func, types, args, kwargs)


class ShapeMode(TorchDispatchMode):
    """Every tensor that this thread makes is a `ShapeTensor`, unless it is on the meta device.

    `allocate` is given the size of each new storage, and returns that storage's ``allocation``.
    """

    def __init__(self, allocate: Callable[[int], object] = lambda nbytes: None):
        super().__init__()  # type: ignore[no-untyped-call]
        self._allocate = allocate
        self._inferred: dict[object, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (ShapeTensor, torch.Tensor) for kind in types):
            return NotImplemented  # Another subclass, such as a low-bit weight, goes first.
        kwargs = kwargs or {}
        inputs: list[torch.Tensor] = []
        key = func, signature(args, inputs), tuple(kwargs), signature([*kwargs.values()], inputs)
        device = kwargs.get("device")
        if device.type == "meta" if device else any(each.is_meta for each in inputs):
            args, kwargs = map_instances(ShapeTensor, _on_meta, (args, kwargs))
            return func(*args, **kwargs)
        if (specs := self._inferred.get(key)) is None:
            try:
                specs = self._inferred[key] = infer(func, args, kwargs)
            except RuntimeError:
                if _NEEDS_VALUES.isdisjoint(func.tags):
                    raise
                results = _deferred(func, args, kwargs)()
                derived = any(map(_is_from_weights, inputs))
                return map_instances(torch.Tensor, lambda t: self.wrap(t, derived), results)
        return self._results(func, args, kwargs, inputs, specs)

    def wrap(self, values: torch.Tensor, from_weights: bool = False) -> ShapeTensor:
        spec = spec_of(values)
        unknown = from_weights and values.is_floating_point()
        shared = Storage(spec.nbytes, from_weights, self._allocate(spec.nbytes))
        return ShapeTensor.of(spec, shared, None if unknown else lambda: values)

    def _results(
        self, func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor], specs: Any
    ) -> Any:
        read = inputs[1:] if _ignores_first(func) else inputs
        from_weights = any(map(_is_from_weights, read))
        known = all(not isinstance(each, ShapeTensor) or each.recipe for each in read)

        def result(spec: Any, index: int | None = None) -> Any:
            if not isinstance(spec, TensorSpec):
                return spec
            recipe = None
            if known or not spec.dtype.is_floating_point:
                recipe = _deferred(func, args, kwargs, index)
            if spec.alias is None:
                shared = Storage(spec.nbytes, from_weights, self._allocate(spec.nbytes))
                return ShapeTensor.of(spec, shared, recipe)
            base = inputs[spec.alias]
            if spec.is_input and func._schema.is_mutable:
                return _mutate(base, spec, from_weights, recipe)
            is_real = not isinstance(base, ShapeTensor)
            shared = Storage(spec.nbytes, False) if is_real else vars(base)["shared"]
            return ShapeTensor.of(spec, shared, recipe)

        if isinstance(specs, TensorSpec) or not isinstance(specs, list | tuple):
            return result(specs)
        return type(specs)(result(spec, index) for index, spec in enumerate(specs))


def _mutate(tensor: Any, spec: TensorSpec, from_weights: bool, recipe: Values | None) -> Any:
    """Other views keep their old values, which only a branch on them would notice."""
    if not isinstance(tensor, ShapeTensor):
        return tensor
    if (tensor.shape, tensor.stride()) != (spec.shape, spec.stride):
        nbytes = tensor.untyped_storage().nbytes()
        if spec.nbytes > nbytes:
            raise RuntimeError("it resizes a tensor in place")
        with torch._C._DisableTorchDispatch():
            tensor.as_strided_(spec.shape, spec.stride, spec.offset)
    is_part = tensor.nbytes < tensor.shared.nbytes
    tensor.shared.from_weights = from_weights or (is_part and tensor.shared.from_weights)
    tensor.recipe = recipe
    return tensor


@functools.cache
def _ignores_first(func: Any) -> bool:
    """Whether the results do not depend on the values of the first argument."""
    name: str = func._opname
    return name in _OVERWRITES or name.startswith("new_") or name.endswith("_like")


def _is_from_weights(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, ShapeTensor) and tensor.shared.from_weights


def _on_meta(tensor: ShapeTensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _values_of(tensor: ShapeTensor) -> Values:
    """The result holds no reference to the tensor, which would keep its storage counted."""
    return tensor.recipe or functools.partial(_noise, tensor.shape, tensor.dtype)


def _noise(shape: torch.Size, dtype: torch.dtype) -> torch.Tensor:
    """A router that is given these scores spreads the tokens evenly over its experts."""
    return torch.rand(shape, generator=torch.Generator().manual_seed(0), device=_CPU).to(dtype)


class _Input:
    def __init__(self, tensor: ShapeTensor):
        self.values = _values_of(tensor)


def _deferred(func: Any, args: Any, kwargs: Any, index: int | None = None) -> Callable[[], Any]:
    """A call of the operator on real values, which is made at most once."""
    pending, results = [map_instances(ShapeTensor, _Input, (args, kwargs))], []

    def compute() -> Any:
        if pending:
            args, kwargs = map_instances(_Input, lambda each: each.values(), pending.pop())
            if func._schema.is_mutable:
                args = (args[0].clone(), *args[1:])
            with torch.no_grad():
                results.append(func(*args, **kwargs))
        return results[0] if index is None else results[0][index]

    return compute
