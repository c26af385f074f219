"""A low-bit stack plus a low-rank delta on each matrix, whose sum is never formed.

peft adapts stacked experts by giving their module ``baddbmm(stack, left, right)`` as its weight.
Here that call only keeps its operands. A product with the result is the stack's own product plus
two narrow ones, so autograd saves the packed stack and the factors.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from loadstone.base.readonly import ReadOnlyTensor
from loadstone.lowbit.weight import LowBitWeight

# A grouped product needs rows of a multiple of 16 bytes.
_RANK_UNIT = 8
_METADATA = frozenset(
    (
        *("shape", "size", "ndim", "dim", "numel", "__len__", "stride", "data_ptr", "layout"),
        *("dtype", "element_size", "itemsize", "is_floating_point", "device", "is_cuda", "is_cpu"),
        "is_meta",
    )
)


def _name_of(function: Any) -> str:
    """The name of a function, an operator, or the property whose getter this is."""
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name).removesuffix(".default")


class LowBitStack(LowBitWeight):
    """A whole stack, as its module shows it. ``baddbmm`` is caught before autograd records it."""

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.baddbmm and len(args) == 3 and kwargs.keys() <= {"alpha"}:
                stack, left, right = args
                if isinstance(stack, cls) and stack.shape == (*left.shape[:2], right.shape[2]):
                    return AdaptedWeight.of(stack, left, right, kwargs.get("alpha", 1))
            return func(*args, **kwargs)


class AdaptedWeight(ReadOnlyTensor):
    """``base + scale * left @ right``. A function that has no rule gets that sum, dense."""

    _read_only_reason = LowBitWeight._read_only_reason
    _frozen: torch.Tensor
    _left: torch.Tensor
    _right: torch.Tensor
    _scale: float

    @classmethod
    def of(
        cls, base: torch.Tensor, left: torch.Tensor, right: torch.Tensor, scale: float
    ) -> AdaptedWeight:
        weight = cls._shell(base.shape, base.dtype, base.device)
        weight._frozen, weight._left, weight._right, weight._scale = base, left, right, scale
        return weight

    def _values(self) -> torch.Tensor:
        delta = (self._left @ self._right).to(self._frozen.dtype)
        return torch.add(self._frozen, delta, alpha=self._scale)

    def _transposed(self) -> AdaptedWeight:
        return AdaptedWeight.of(self._frozen.mT, self._right.mT, self._left.mT, self._scale)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"AdaptedWeight({self._frozen!r}, rank={self._left.shape[-1]})"

    @classmethod
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, _name_of(func)
        with torch._C.DisableTorchFunctionSubclass():
            if name in _METADATA:
                return func(*args, **kwargs)
            rule = _RULES.get(name)
            if rule is not None and (result := rule(func, *args, **kwargs)) is not None:
                return result
            args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise RuntimeError(f"{func} was called below autograd, where the adapter has no gradient.")


# Each rule takes the function and its arguments, and returns None to have the sum formed.


def _transpose(func: Any, weight: AdaptedWeight, *dims: int) -> torch.Tensor | None:
    last_two = {weight.ndim - 2, weight.ndim - 1}
    swaps = {dim % weight.ndim for dim in dims} == last_two if dims else weight.ndim == 2
    return weight._transposed() if swaps else None


def _pick(func: Any, weight: torch.Tensor, index: Any) -> torch.Tensor | None:
    is_numbers = torch.is_tensor(index) and index.dtype in (torch.int32, torch.int64)
    if not isinstance(weight, AdaptedWeight) or weight.ndim != 3:
        return None
    if type(index) is not int and not (is_numbers and index.ndim <= 1):
        return None
    base, left, right = (each[index] for each in (weight._frozen, weight._left, weight._right))
    return AdaptedWeight.of(base, left, right, weight._scale)


def _product(func: Any, first: torch.Tensor, second: torch.Tensor, **options: Any) -> Any:
    if options or isinstance(first, AdaptedWeight) == isinstance(second, AdaptedWeight):
        return None
    if isinstance(second, AdaptedWeight):
        delta = func(func(first, second._left), second._right)
        return func(first, second._frozen).add(delta, alpha=second._scale)
    assert isinstance(first, AdaptedWeight)
    delta = func(first._left, func(first._right, second))
    return func(first._frozen, second).add(delta, alpha=first._scale)


def _linear(
    func: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor | None:
    if not isinstance(weight, AdaptedWeight) or isinstance(input, AdaptedWeight):
        return None
    delta = F.linear(F.linear(input, weight._right), weight._left)
    return F.linear(input, weight._frozen, bias).add(delta, alpha=weight._scale)


def _grouped_product(
    func: Any, inputs: torch.Tensor, weight: torch.Tensor, offs: Any = None, **options: Any
) -> torch.Tensor | None:
    if not isinstance(weight, AdaptedWeight) or inputs.ndim != 2 or weight.ndim != 3:
        return None
    if any(each is not None for each in options.values()):
        return None
    padding = -weight._left.shape[2] % _RANK_UNIT
    left = F.pad(weight._left, (0, padding)).contiguous()
    right = F.pad(weight._right.mT, (0, padding)).contiguous().mT
    delta = func(func(inputs, left, offs=offs), right, offs=offs)
    outputs: torch.Tensor = func(inputs, weight._frozen, offs=offs)
    return outputs.add(delta, alpha=weight._scale)


_RULES: dict[str, Callable[..., torch.Tensor | None]] = {
    **dict.fromkeys(("transpose", "t", "T"), _transpose),
    "mT": lambda func, weight: weight._transposed(),
    "__getitem__": _pick,
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), _product),
    "linear": _linear,
    **dict.fromkeys(("_grouped_mm", "grouped_mm", "grouped_mm_fallback"), _grouped_product),
}
