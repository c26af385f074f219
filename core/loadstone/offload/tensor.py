"""An offloaded weight, which looks as if it were on the device that computes with it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from loadstone.base.readonly import DenseView, ReadOnlyTensor
from loadstone.lowbit.packed import groups_in_use
from loadstone.offload.pager import Pager
from loadstone.offload.stores import Store

# Unlike `torch.compiler.disable`, this imports the compiler only when the function is called.
_not_compiled = torch._compile._disable_dynamo


@dataclass(frozen=True)
class _View:
    """Bytes of a store from `start` on, as a row-major tensor that is then transposed and cast."""

    pager: Pager
    store: Store
    shape: tuple[int, ...]
    dtype: torch.dtype
    start: int = 0
    transposed: bool = False
    casts: tuple[torch.dtype, ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def has_rows(self) -> bool:
        """Whether each index of the first dim is one range of bytes."""
        return len(self.shape) > (2 if self.transposed else 0)

    def of_bytes(self, data: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        values = data.view(self.dtype).view(tuple(shape))
        for dtype in self.casts:
            values = values.to(dtype)
        return values.mT if self.transposed else values

    def take(self, index: torch.Tensor) -> torch.Tensor:
        """Read only these indices of the first dim."""
        size, rows = self.row_bytes, index.tolist()
        if not 0 <= min(rows) <= max(rows) < self.shape[0]:
            raise IndexError(f"An index is out of range for a weight of {self.shape[0]} rows.")
        runs = (list(run) for _, run in itertools.groupby(enumerate(rows), lambda r: r[1] - r[0]))
        ranges = [(self.start + run[0][1] * size, len(run) * size) for run in runs]
        return self.of_bytes(self.pager.read(self.store, ranges), (len(rows), *self.shape[1:]))


class OffloadedTensor(ReadOnlyTensor):
    """Its values are fetched for each operator that needs them, and are not kept.

    Transposes, casts and slices of rows stay offloaded, so autograd saves no values either.
    """

    _read_only_reason = (
        "An offloaded weight is read-only. To train or change it, give its module a device in "
        "device_map=, or train an adapter with lora=."
    )
    _view: _View

    @classmethod
    def of(cls, pager: Pager, store: Store, shape: Sequence[int], dtype: torch.dtype) -> Self:
        return cls._of(_View(pager, store, tuple(shape), dtype))

    @classmethod
    def _of(cls, view: _View) -> Self:
        like = torch.empty(view.shape, device="meta")
        like = like.mT if view.transposed else like
        dtype = view.casts[-1] if view.casts else view.dtype
        tensor = cls._shell(like.shape, dtype, view.pager.device, like.stride())
        tensor._view = view
        return tensor

    def _with(self, **changes: Any) -> Self:
        return self._of(replace(self._view, **changes))

    def _values(self) -> torch.Tensor:
        view = self._view
        return view.of_bytes(view.pager.read(view.store, [(view.start, view.nbytes)]), view.shape)

    def _operand(self) -> torch.Tensor:
        view = self._view
        if view.nbytes < view.store.nbytes:
            return self._values()
        return view.of_bytes(view.pager.fetch(view.store), view.shape)

    @property
    def data(self) -> torch.Tensor:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """``Module.to`` hands each parameter its own cast in this way."""
        if not isinstance(value, OffloadedTensor) or value._view.store is not self._view.store:
            self._refuse_write()
        if value is not self:
            torch.Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            self._view = value._view

    def _like_self(self, tensor: torch.Tensor) -> Any:
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(tensor, self.requires_grad) if is_parameter else tensor

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like_self(self._values()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self._like_self(self._with())

    def __repr__(self) -> str:  # type: ignore[override]
        return f"OffloadedTensor(shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    @_not_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return super().__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def _dispatch(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        position, rule = _RULES.get(str(func), (0, None))
        result = rule(func, *args, **kwargs) if rule and isinstance(args[position], cls) else None
        if result is not None:
            return result
        return _Fetched.run(func, args, kwargs)


class _Fetched(DenseView):
    _read_only_reason = OffloadedTensor._read_only_reason


# Each rule avoids fetching the whole weight, or returns None to have it fetched.
_Result = torch.Tensor | None


def _alias(_: Any, weight: OffloadedTensor) -> _Result:
    return weight._with()


def _transpose(func: Any, weight: OffloadedTensor, *dims: Any) -> _Result:
    # Sizes that are all different show where each dim has gone.
    probe = torch.empty(tuple(range(2, weight.ndim + 2)), device="meta")
    if weight.ndim < 2 or func(probe, *dims).shape != probe.mT.shape:
        return None
    return weight._with(transposed=not weight._view.transposed)


def _reshape(func: Any, weight: OffloadedTensor, shape_or_dtype: Any) -> _Result:
    if weight._view.transposed or weight._view.casts:
        return None
    like = func(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), shape_or_dtype)
    return weight._with(shape=tuple(like.shape), dtype=like.dtype)


def _cast(_: Any, weight: OffloadedTensor, dtype: Any = None, **options: Any) -> _Result:
    stays = options.get("device") in (None, weight.device)
    # Packed codes are cast in order to be unpacked, which happens in place.
    if not stays or dtype in (None, weight.dtype) or not weight.is_floating_point():
        return None
    return weight._with(casts=(*weight._view.casts, dtype))


def _slice(
    _: Any,
    weight: OffloadedTensor,
    dim: int = 0,
    start: Any = None,
    stop: Any = None,
    step: int = 1,
) -> _Result:
    view, kept = weight._view, range(weight.shape[dim])[start:stop:step]
    if len(kept) == weight.shape[dim]:
        return weight._with()
    if dim % weight.ndim or step != 1 or not kept or not view.has_rows:
        return None
    first = view.start + kept.start * view.row_bytes
    return weight._with(start=first, shape=(len(kept), *view.shape[1:]))


def _select(_: Any, weight: OffloadedTensor, dim: int, index: int) -> _Result:
    view = weight._view
    if dim % weight.ndim or not view.has_rows:
        return None
    first = view.start + range(len(weight))[index] * view.row_bytes
    return weight._with(start=first, shape=view.shape[1:])


def _rows(weight: OffloadedTensor, index: torch.Tensor | None) -> _Result:
    if index is None or index.dtype not in (torch.int32, torch.int64) or not index.numel():
        return None
    if not weight._view.has_rows or index.min() < 0:
        return None
    used, places = index.unique(return_inverse=True)
    taken = weight._view.take(used)
    return taken if torch.equal(used, index) else taken[places]


def _index(_: Any, weight: OffloadedTensor, indices: Sequence[torch.Tensor | None]) -> _Result:
    return _rows(weight, indices[0]) if len(indices) == 1 else None


def _index_select(_: Any, weight: OffloadedTensor, dim: int, index: torch.Tensor) -> _Result:
    return None if dim % weight.ndim else _rows(weight, index.flatten())


def _embedding(_: Any, weight: OffloadedTensor, index: torch.Tensor, *__: Any) -> _Result:
    if not weight._view.has_rows or not index.numel():
        return None
    used, places = index.unique(return_inverse=True)
    return F.embedding(places, weight._view.take(used))


def _grouped_mm(
    func: Any, inputs: torch.Tensor, weight: OffloadedTensor, offs: Any = None, *rest: Any
) -> _Result:
    """The rows of `inputs` are sorted by expert, and `offs` has the end of each expert's rows."""
    is_plain = offs is not None and all(each is None for each in rest)
    if not is_plain or (inputs.ndim, weight.ndim) != (2, 3) or not len(used := groups_in_use(offs)):
        return None
    outputs: torch.Tensor = func(inputs, weight._view.take(used), offs[used], *rest)
    return outputs


#: For each operator, the position of the weight among its arguments, and its rule.
_RULES: dict[str, tuple[int, Callable[..., _Result] | None]] = {
    "aten.alias.default": (0, _alias),
    "aten.detach.default": (0, _alias),
    "aten.t.default": (0, _transpose),
    "aten.transpose.int": (0, _transpose),
    "aten.permute.default": (0, _transpose),
    "aten.view.default": (0, _reshape),
    "aten.view.dtype": (0, _reshape),
    "aten._to_copy.default": (0, _cast),
    "aten.slice.Tensor": (0, _slice),
    "aten.select.int": (0, _select),
    "aten.index.Tensor": (0, _index),
    "aten.index_select.default": (0, _index_select),
    "aten.embedding.default": (0, _embedding),
    "aten._grouped_mm.default": (1, _grouped_mm),
    "transformers.grouped_mm_fallback.default": (1, _grouped_mm),
}
