"""What a low-bit module shows as its ``weight`` while ``torch.compile`` traces it.

The model's own code, autocast and autograd work on it as on a dense weight. What is left of it in
the graph is the packed parameters, and the operators of `loadstone.lowbit.operators`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from loadstone.base.readonly import ReadOnlyTensor
from loadstone.lowbit import operators
from loadstone.lowbit.operators import Handle, Parts
from loadstone.lowbit.weight import LowBitWeight, swap_last_two


class _Form(NamedTuple):
    name: str
    dtype: torch.dtype
    transposed: bool
    may_round: bool


class TracedWeight(ReadOnlyTensor):
    """`_picks` are the matrices of a stack that indexing has chosen: one if 0-D, several if 1-D."""

    _read_only_reason = LowBitWeight._read_only_reason
    _form: _Form
    _parts: Parts
    _picks: torch.Tensor | None

    @classmethod
    def of(cls, parts: Parts, form: _Form, picks: torch.Tensor | None = None) -> TracedWeight:
        shape = Handle.for_graph(form.name).shape
        shape = shape if picks is None else (*picks.shape, *shape[1:])
        shape = swap_last_two(shape) if form.transposed else shape
        weight = cls._shell(shape, form.dtype, parts[0].device)
        weight._form, weight._picks = form, picks
        # The compiler finds each inner tensor as an attribute.
        vars(weight).update({f"_part{at}": part for at, part in enumerate(parts)})
        weight._parts = list(parts)
        return weight

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [f"_part{at}" for at in range(len(self._parts))]
        return names if self._picks is None else [*names, "_picks"], tuple(self._form)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], form: Any, *_: object) -> TracedWeight:
        parts = [part for name, part in inner.items() if name != "_picks"]
        return TracedWeight.of(parts, _Form(*form), inner.get("_picks"))

    def _with(self, **changes: Any) -> TracedWeight:
        return TracedWeight.of(self._parts, self._form._replace(**changes), self._picks)

    def _operands(self) -> tuple[Parts, str, bool, bool]:
        return self._parts, self._form.name, self._form.transposed, self._form.may_round

    def _has_grouped_kernel(self) -> bool:
        return Handle.for_graph(self._form.name).packing.has_grouped_linear

    def _grouped_matmul(self, inputs: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        has_kernel = self._has_grouped_kernel()
        operator = operators.kernel_grouped_matmul if has_kernel else operators.grouped_matmul
        return operator(inputs, *self._operands(), ends)

    def _values(self) -> torch.Tensor:
        dense = operators.dequantize(self._parts, self._form.name, self.dtype)
        if self._picks is not None:
            dense = dense[self._picks.reshape(-1)].view(*self._picks.shape, *dense.shape[1:])
        return dense.mT.contiguous() if self._form.transposed else dense

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedWeight(shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return super().__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def _dispatch(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        rule = _RULES.get(str(func))
        if rule is not None and (result := rule(*args, **kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return func(*args, **kwargs)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def traced_weight(
    parts: Parts, name: str, dtype: torch.dtype, transposed: bool, may_round: bool
) -> torch.Tensor:
    return TracedWeight.of(parts, _Form(name, dtype, transposed, may_round))


# Each rule keeps the weight packed, or returns None to have it dequantized.


def _permute(weight: TracedWeight, dims: Sequence[int]) -> torch.Tensor | None:
    order, unmoved = tuple(dim % weight.ndim for dim in dims), tuple(range(weight.ndim))
    if order not in (unmoved, swap_last_two(unmoved)):
        return None
    return weight._with(transposed=weight._form.transposed == (order == unmoved))


def _transpose(weight: TracedWeight, first: int = 0, second: int = 1) -> torch.Tensor | None:
    dims = list(range(weight.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(weight, dims)


def _cast(weight: TracedWeight, **options: Any) -> torch.Tensor | None:
    by_autocast = options == {"dtype": torch.get_autocast_dtype(weight.device.type)}
    return weight._with(**options) if by_autocast else None


def _is_whole_stack(weight: torch.Tensor) -> bool:
    return isinstance(weight, TracedWeight) and weight.ndim == 3 and weight._picks is None


def _select(weight: TracedWeight, dim: int, index: int) -> torch.Tensor | None:
    if not _is_whole_stack(weight) or dim % 3:
        return None
    pick = torch.full((), index, dtype=torch.int64, device=weight.device)
    return TracedWeight.of(weight._parts, weight._form, pick)


def _index(weight: TracedWeight, indices: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    index = indices[0]
    if not _is_whole_stack(weight) or len(indices) != 1 or index is None:
        return None
    if index.ndim > 1 or index.dtype not in (torch.int32, torch.int64):
        return None
    return TracedWeight.of(weight._parts, weight._form, index.clone())


def _embedding(weight: TracedWeight, index: torch.Tensor, *_: Any) -> torch.Tensor | None:
    if weight.ndim != 2 or weight._form.transposed or weight._picks is not None:
        return None
    rows = operators.pick_rows(index.flatten(), weight._parts, weight._form.name, weight.dtype)
    return rows.view(*index.shape, weight.shape[1])


def _mm(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor | None:
    if isinstance(inputs, TracedWeight) or not isinstance(weight, TracedWeight):
        return None
    if weight._picks is not None:
        return operators.picked_matmul(inputs[None], *weight._operands(), weight._picks[None])[0]
    has_kernel = weight._form.transposed and Handle.for_graph(weight._form.name).packing.kernel
    operator = operators.kernel_matmul if has_kernel else operators.matmul
    return operator(inputs, *weight._operands())


def _addmm(
    bias: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor, **factors: Any
) -> torch.Tensor | None:
    product = None if factors else _mm(inputs, weight)
    return None if product is None else (product + bias).to(product.dtype)


def _bmm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
    if isinstance(left, TracedWeight) == isinstance(right, TracedWeight):
        return None
    if left.shape[0] != right.shape[0]:
        return None
    if not isinstance(right, TracedWeight):
        return torch.bmm(right.mT, left.mT).mT.contiguous()
    if right._picks is not None and not right._picks.is_cpu and right._has_grouped_kernel():
        return operators.kernel_picked_matmul(left, *right._operands(), right._picks)
    picks = torch.arange(right.shape[0], device="cpu") if right._picks is None else right._picks
    return operators.picked_matmul(left, *right._operands(), picks)


def _grouped_mm(
    inputs: torch.Tensor, weight: TracedWeight, offs: torch.Tensor | None = None, *rest: Any
) -> torch.Tensor | None:
    if not _is_whole_stack(weight) or isinstance(inputs, TracedWeight):
        return None
    if offs is None or inputs.ndim != 2 or any(each is not None for each in rest):
        return None
    return weight._grouped_matmul(inputs, offs)


def _grouped_mm_backward(
    inputs: torch.Tensor, weight: TracedWeight, offs: torch.Tensor, gradient: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The operator also returns the weight's gradient, which autograd drops for a frozen weight."""
    if not _is_whole_stack(weight):
        return None
    flipped = weight._with(transposed=not weight._form.transposed)
    product = flipped._grouped_matmul(gradient, offs)
    return product, inputs.new_zeros(()).expand(weight.shape)


_RULES: dict[str, Callable[..., Any]] = {
    "aten.alias.default": TracedWeight._with,
    "aten.detach.default": TracedWeight._with,
    "aten.permute.default": _permute,
    "aten.t.default": _transpose,
    "aten.transpose.int": _transpose,
    "aten._to_copy.default": _cast,
    "aten.select.int": _select,
    "aten.index.Tensor": _index,
    "aten.embedding.default": _embedding,
    "aten.mm.default": _mm,
    "aten.addmm.default": _addmm,
    "aten.bmm.default": _bmm,
    "aten._grouped_mm.default": _grouped_mm,
    "transformers.grouped_mm_fallback.default": _grouped_mm,
    "transformers.grouped_mm_fallback_backward.default": _grouped_mm_backward,
}
