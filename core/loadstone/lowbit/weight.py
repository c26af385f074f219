"""What a low-bit module shows as its ``weight``."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from loadstone.lowbit.packed import Packed
from loadstone.readonly import ReadOnlyTensor

aten = torch.ops.aten


class LowBitWeight(ReadOnlyTensor):
    """A packed weight with its logical shape and a floating dtype.

    Matrix products go to the kernel, and autograd saves this object rather than a dense copy.
    Any other operator gets the dequantized values.
    """

    _read_only_reason = (
        "A low-bit weight is read-only. To change it, load the model without quantize=, "
        "or leave that module dense with Quantization(skip=...)."
    )
    _packed: Packed
    _transposed: bool

    @classmethod
    def of(cls, packed: Packed, dtype: torch.dtype, transposed: bool) -> LowBitWeight:
        shape = packed.packing.rows, packed.packing.columns
        weight = cls._shell(shape[::-1] if transposed else shape, dtype, packed.device)
        weight._packed, weight._transposed = packed, transposed
        return weight

    def _values(self) -> torch.Tensor:
        dense = self._packed.dequantize(self.dtype)
        return dense.T.contiguous() if self._transposed else dense

    def _times(self, inputs: torch.Tensor) -> torch.Tensor:
        packed = self._packed
        return packed.linear(inputs) if self._transposed else packed.transposed_linear(inputs)

    def __repr__(self) -> str:  # type: ignore[override]
        encoding = self._packed.packing.encoding.name
        return f"LowBitWeight({encoding}, shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        cls._check_writes(func, args, kwargs)
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        first, last = args[0], args[-1]
        if func in (aten.detach.default, aten.alias.default):
            return cls.of(first._packed, first.dtype, first._transposed)
        if func in (aten.t.default, aten.transpose.int, aten.permute.default):
            swaps = func(torch.empty(1, 2, device="meta"), *args[1:]).shape == (2, 1)
            return cls.of(first._packed, first.dtype, first._transposed != swaps)
        if func is aten._to_copy.default and _is_autocast(first, kwargs):
            return cls.of(first._packed, kwargs["dtype"], first._transposed)
        if func is aten.mm.default and not isinstance(first, cls):
            return last._times(first)
        if func is aten.addmm.default and not kwargs and not _any_of(cls, args[:2]):
            return last._times(args[1]).add_(first)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return func(*args, **kwargs)


def _any_of(kind: type, values: Any) -> bool:
    return any(isinstance(value, kind) for value in values)


def _is_autocast(weight: torch.Tensor, options: dict[str, Any]) -> bool:
    """Whether this is the cast that autocast makes before a product, which needs no dense copy."""
    return options == {"dtype": torch.get_autocast_dtype(weight.device.type)}
