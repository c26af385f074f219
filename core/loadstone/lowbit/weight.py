"""What a low-bit module shows as its ``weight``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from loadstone.base.readonly import DenseView, ReadOnlyTensor
from loadstone.lowbit.packed import Packed

T = TypeVar("T")


def swap_last_two(shape: Sequence[T]) -> tuple[T, ...]:
    return *shape[:-2], shape[-1], shape[-2]


class LowBitWeight(ReadOnlyTensor):
    """A packed weight with its logical shape and a floating dtype.

    Matrix products go to the kernel, and autograd saves this object rather than a dense copy.
    Any other operator gets the dequantized values.
    """

    _read_only_reason = (
        "A low-bit weight is read-only. To change it, leave its module dense: name it in "
        "Quantization(skip=...), or in dequantize=[...] if the checkpoint is quantized. To merge "
        "an adapter, save it and run `loadstone convert ADAPTER FOLDER --dequantize`."
    )
    _packed: Packed
    _transposed: bool
    _may_round: bool

    @classmethod
    def of(
        cls, packed: Packed, dtype: torch.dtype, transposed: bool, may_round: bool = False
    ) -> LowBitWeight:
        shape = swap_last_two(packed.shape) if transposed else packed.shape
        weight = cls._shell(shape, dtype, packed.device)
        weight._packed, weight._transposed, weight._may_round = packed, transposed, may_round
        return weight

    def _with(self, packed: Packed) -> LowBitWeight:
        return LowBitWeight.of(packed, self.dtype, self._transposed, self._may_round)

    @property
    def _rounds(self) -> bool:
        """Gradients may have been turned on since the weight was taken from its module."""
        return self._may_round and not torch.is_grad_enabled()

    def _values(self) -> torch.Tensor:
        dense = self._packed.dequantize(self.dtype)
        return dense.mT.contiguous() if self._transposed else dense

    def _matmul(self, inputs: torch.Tensor) -> torch.Tensor:
        return self._packed.matmul(inputs, self._transposed, self._rounds)

    def set_(self, *args: Any, **options: Any) -> Any:
        """torch sets a tensor to itself when it parametrizes it, which changes nothing."""
        if options or len(args) != 1 or args[0] is not self:
            self._refuse_write()
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        encoding = self._packed.packing.encoding.name
        return f"LowBitWeight({encoding}, shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def _dispatch(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        rule = _RULES.get(str(func))
        if rule is not None and (result := rule(*args, **kwargs)) is not None:
            return result
        return _Dequantized.run(func, args, kwargs)


class _Dequantized(DenseView):
    _read_only_reason = LowBitWeight._read_only_reason


# Each rule keeps the weight packed, or returns None to have it dequantized.


def _alias(weight: LowBitWeight) -> torch.Tensor:
    return weight._with(weight._packed)


def _permute(weight: LowBitWeight, dims: Sequence[int]) -> torch.Tensor | None:
    order, unmoved = tuple(dim % weight.ndim for dim in dims), tuple(range(weight.ndim))
    if order not in (unmoved, swap_last_two(unmoved)):
        return None
    transposed = weight._transposed == (order == unmoved)
    return LowBitWeight.of(weight._packed, weight.dtype, transposed, weight._may_round)


def _transpose(weight: LowBitWeight, first: int = 0, second: int = 1) -> torch.Tensor | None:
    dims = list(range(weight.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(weight, dims)


def _cast(weight: LowBitWeight, **options: Any) -> torch.Tensor | None:
    """The weight stays packed only under the cast that autocast makes before a matmul."""
    if options != {"dtype": torch.get_autocast_dtype(weight.device.type)}:
        return None
    return LowBitWeight.of(weight._packed, options["dtype"], weight._transposed, weight._may_round)


def _select(weight: LowBitWeight, dim: int, index: int) -> torch.Tensor | None:
    if weight.ndim != 3 or dim % 3:
        return None
    return weight._with(weight._packed.matrix((index,)))


def _index(weight: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
    index = indices[0]
    if not isinstance(weight, LowBitWeight) or weight.ndim != 3 or len(indices) != 1:
        return None
    if index is None or index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
        return None
    return weight._with(weight._packed.pick_matrices(index))


def _embedding(weight: torch.Tensor, index: torch.Tensor, *_: Any) -> torch.Tensor | None:
    if not isinstance(weight, LowBitWeight) or weight.ndim != 2 or weight._transposed:
        return None
    rows = weight._packed.pick_rows(index.flatten(), weight.dtype)
    return rows.view(*index.shape, weight.shape[1])


def _mm(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor | None:
    if isinstance(inputs, LowBitWeight) or not isinstance(weight, LowBitWeight):
        return None
    return weight._matmul(inputs)


def _addmm(
    bias: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor, **factors: Any
) -> torch.Tensor | None:
    product = None if factors else _mm(inputs, weight)
    return None if product is None else product.add_(bias)


def _bmm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor | None:
    if isinstance(left, LowBitWeight) == isinstance(right, LowBitWeight):
        return None
    if not len(left) or len(left) != len(right):
        return None
    if isinstance(right, LowBitWeight):
        return right._packed.batched_matmul(left, right._transposed, right._rounds)
    return torch.bmm(right.mT, left.mT).mT.contiguous()


def _grouped_mm(
    inputs: torch.Tensor, weight: torch.Tensor, offs: torch.Tensor | None = None, *rest: Any
) -> torch.Tensor | None:
    """The rows of `inputs` are sorted by expert, and `offs` has the end of each expert's rows."""
    if not isinstance(weight, LowBitWeight) or isinstance(inputs, LowBitWeight):
        return None
    if offs is None or (inputs.ndim, weight.ndim) != (2, 3) or any(x is not None for x in rest):
        return None
    return weight._packed.grouped_matmul(inputs, offs, weight._transposed, weight._rounds)


_RULES: dict[str, Callable[..., torch.Tensor | None]] = {
    "aten.alias.default": _alias,
    "aten.detach.default": _alias,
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
}
