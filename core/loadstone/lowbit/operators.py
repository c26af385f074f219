"""The operators that stand for a packed weight's products in a compiled graph.

The compiler does not look into them, so any kernel may run there, and so may a loop over experts.
An operator takes only tensors and plain values, so it finds its packing by a `Handle`'s name.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from loadstone.lowbit.encoding import Packing
from loadstone.lowbit.packed import Packed

Parts = Sequence[torch.Tensor]

_LIBRARY = torch.library.Library("loadstone", "FRAGMENT")
_SERIALS = itertools.count()
_BY_NAME: WeakValueDictionary[str, Handle] = WeakValueDictionary()
_BY_PACKING: WeakValueDictionary[tuple[Packing, tuple[int, ...]], Handle] = WeakValueDictionary()
_IN_GRAPHS: set[Handle] = set()


class Handle:
    """All of a `Packed` but its tensors, under a name that holds within this process."""

    def __init__(self, packing: Packing, stack: tuple[int, ...]):
        self.packing, self.stack, self.keys = packing, stack, tuple(packing.specs())
        self.shape = (*stack, packing.rows, packing.columns)
        # Graphs are cached on disk, so one name must mean one shape in every process.
        self.name = f"{'x'.join(map(str, self.shape))}/{next(_SERIALS)}"
        _BY_NAME[self.name] = self

    @classmethod
    def of(cls, packing: Packing, stack: tuple[int, ...]) -> Handle:
        """Equal packings share a handle, so that a model's blocks can share a compiled graph."""
        handle = cls(packing, stack)
        with contextlib.suppress(TypeError):  # A plugin's packing need not be hashable.
            return _BY_PACKING.setdefault((packing, stack), handle)
        return handle

    @staticmethod
    def for_graph(name: str) -> Handle:
        """The handle is kept from now on, because a backward pass can outlive its model."""
        _IN_GRAPHS.add(handle := _BY_NAME[name])
        return handle


def _packed(parts: Parts, name: str) -> Packed:
    handle = _BY_NAME[name]
    return Packed(handle.packing, dict(zip(handle.keys, parts, strict=True)), handle.stack)


def _matmul(
    inputs: torch.Tensor, parts: Parts, name: str, transposed: bool, may_round: bool
) -> torch.Tensor:
    return _packed(parts, name).matmul(inputs, transposed, may_round).contiguous()


def _grouped_matmul(
    inputs: torch.Tensor,
    parts: Parts,
    name: str,
    transposed: bool,
    may_round: bool,
    ends: torch.Tensor,
) -> torch.Tensor:
    return _packed(parts, name).grouped_matmul(inputs, ends, transposed, may_round).contiguous()


def _picked_matmul(
    inputs: torch.Tensor,
    parts: Parts,
    name: str,
    transposed: bool,
    may_round: bool,
    picks: torch.Tensor,
) -> torch.Tensor:
    """Each matrix of the 3-D `inputs` times the matrix of the stack that `picks` names for it."""
    packed = _packed(parts, name)
    if not picks.is_cpu and packed.packing.has_grouped_linear:
        # Copying the matrices spares the host a wait for their numbers.
        return packed.pick_matrices(picks).batched_matmul(inputs, transposed, may_round)
    outputs = _empty_product(inputs, parts, name, transposed)
    for at, index in enumerate(picks.tolist()):
        outputs[at] = packed.matrix((index,)).matmul(inputs[at], transposed, may_round)
    return outputs


def _empty_product(
    inputs: torch.Tensor, parts: Parts, name: str, transposed: bool, *_: object
) -> torch.Tensor:
    return inputs.new_empty((*inputs.shape[:-1], _BY_NAME[name].shape[-2 if transposed else -1]))


def _pick_rows(index: torch.Tensor, parts: Parts, name: str, dtype: torch.dtype) -> torch.Tensor:
    return _packed(parts, name).pick_rows(index, dtype)


def _empty_rows(index: torch.Tensor, parts: Parts, name: str, dtype: torch.dtype) -> torch.Tensor:
    return parts[0].new_empty((index.shape[0], _BY_NAME[name].shape[-1]), dtype=dtype)


def _dequantize(parts: Parts, name: str, dtype: torch.dtype) -> torch.Tensor:
    return _packed(parts, name).dequantize(dtype)


def _empty_weight(parts: Parts, name: str, dtype: torch.dtype) -> torch.Tensor:
    return parts[0].new_empty(_BY_NAME[name].shape, dtype=dtype)


def _define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], capturable: bool = False
) -> Callable[..., torch.Tensor]:
    """A CUDA graph cannot capture a read of offsets by the host, or a copy of a decoder's table."""
    tags = () if capturable else (torch.Tag.cudagraph_unsafe,)
    name = _LIBRARY.define(f"low_bit_{schema} -> Tensor", tags=tags)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"loadstone::{name}", fake, lib=_LIBRARY)
    operator: Callable[..., torch.Tensor] = getattr(torch.ops.loadstone, name).default
    return operator


_PRODUCT = "Tensor inputs, Tensor[] parts, str name, bool transposed, bool may_round"
_GROUPED, _PICKED = f"{_PRODUCT}, Tensor ends", f"{_PRODUCT}, Tensor picks"
_VALUES = "Tensor[] parts, str name, ScalarType dtype"

kernel_matmul = _define(f"kernel_matmul({_PRODUCT})", _matmul, _empty_product, capturable=True)
matmul = _define(f"matmul({_PRODUCT})", _matmul, _empty_product)
grouped_matmul = _define(f"grouped_matmul({_GROUPED})", _grouped_matmul, _empty_product)
kernel_grouped_matmul = _define(
    f"kernel_grouped_matmul({_GROUPED})", _grouped_matmul, _empty_product, capturable=True
)
picked_matmul = _define(f"picked_matmul({_PICKED})", _picked_matmul, _empty_product)
kernel_picked_matmul = _define(
    f"kernel_picked_matmul({_PICKED})", _picked_matmul, _empty_product, capturable=True
)
pick_rows = _define(f"pick_rows(Tensor index, {_VALUES})", _pick_rows, _empty_rows)
dequantize = _define(f"dequantize({_VALUES})", _dequantize, _empty_weight)
