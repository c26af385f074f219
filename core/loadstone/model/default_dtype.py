"""A default dtype for one thread. ``torch.set_default_dtype`` would change every thread's.

A torch function mode sees most uses of the default, and gives them the model's dtype instead. It
sees neither ``torch.get_default_dtype()`` nor ``torch.Tensor(...)``, so those are recognised in the
calling code. In doubt, a tensor keeps the dtype that it has.
"""

from __future__ import annotations

import dis
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

_ALWAYS_FLOATING = frozenset({torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn})
_CASTS = frozenset({"float", "double", "half", "bfloat16", "type"})
_DTYPE_NAMES = _CASTS - {"type"} | {"float32", "float64", "float16", "dtype"}
_FIXED_DTYPE_CONSTRUCTORS = frozenset({"FloatTensor", "from_numpy"})
_SKIPPED_MODULES = (
    "torch.nn.modules.module",
    "torch.overrides",
    "torch.utils._device",
    "loadstone.model.",
)


class DefaultDtype:
    """Calls torch's functions as if the default dtype were the one that `get_dtype` returns."""

    def __init__(self, get_dtype: Callable[[], torch.dtype]):
        self._get_dtype = get_dtype
        # These storages have the process's default dtype because the code named that dtype.
        self._explicit: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func in _ALWAYS_FLOATING and kwargs.get("dtype") is None and "out" not in kwargs:
            return func(*args, **{**kwargs, "dtype": self._get_dtype()})
        result, default = func(*args, **kwargs), torch.get_default_dtype()
        if not isinstance(result, torch.Tensor) or result.dtype != default:
            return result
        if (wanted := self._get_dtype()) == default:
            return result
        given = tree_leaves((args, kwargs))
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        if any(each is default for each in given):
            if _came_from_get_default_dtype(default):
                return _call_with(func, args, kwargs, lambda arg: wanted if arg is default else arg)
        elif func.__name__ not in _CASTS and not any(map(_has_floats, given)):
            if not tensors:
                return func(*args, **{**kwargs, "dtype": wanted})
            # Arithmetic casts integers to the default dtype before it starts.
            return _call_with(func, args, kwargs, functools.partial(_cast, wanted)).to(wanted)
        elif func.__name__ not in _CASTS and not any(map(self._is_explicit, given)):
            return result
        if result.layout == torch.strided:
            self._explicit.add(result.untyped_storage())
        return result

    def correct(self, tensor: torch.Tensor) -> None:
        """Correct a tensor that a module is registering, if ``torch.Tensor(...)`` made it."""
        default = torch.get_default_dtype()
        if tensor.dtype == default != self._get_dtype() and not self._is_explicit(tensor):
            names = next(_callers()).f_code.co_names
            if "Tensor" in names and _FIXED_DTYPE_CONSTRUCTORS.isdisjoint(names):
                tensor.data = tensor.data.to(self._get_dtype())

    def _is_explicit(self, value: object) -> bool:
        if not isinstance(value, torch.Tensor):
            return _has_floats(value)
        return value.layout != torch.strided or value.untyped_storage() in self._explicit


def _has_floats(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, np.ndarray | np.float32)


def _cast(dtype: torch.dtype, value: Any) -> Any:
    is_numeric = isinstance(value, torch.Tensor) and value.dtype != torch.bool
    return value.to(dtype) if is_numeric else value


def _call_with(func: Any, args: Any, kwargs: dict[str, Any], change: Callable[[Any], Any]) -> Any:
    return func(*map(change, args), **{key: change(value) for key, value in kwargs.items()})


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not frame.f_globals.get("__name__", "").startswith(_SKIPPED_MODULES):
            yield frame
        frame = frame.f_back


def _came_from_get_default_dtype(dtype: torch.dtype) -> bool:
    """Follow a dtype argument up the calls that passed it on, to the code that chose it."""
    for frame in _callers():
        code = frame.f_code
        names = _names_in_call(code, frame.f_lasti)
        if "get_default_dtype" in names and "float32" not in names:
            return True
        if not _DTYPE_NAMES.isdisjoint(names):
            return False
        if "get_default_dtype" in code.co_names:
            return "float32" not in code.co_names
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        if not any(frame.f_locals.get(name) is dtype for name in arguments):
            return False
    return False


@functools.lru_cache(maxsize=1024)
def _names_in_call(code: CodeType, offset: int) -> frozenset[str]:
    """The globals and attributes that are named within the call at `offset`."""
    start, end = _span(dis.Positions(*list(code.co_positions())[offset // 2]))
    return frozenset(
        each.argval
        for each in dis.get_instructions(code)
        if each.opcode in dis.hasname and each.positions
        if start <= _span(each.positions)[0] and _span(each.positions)[1] <= end
    )


def _span(at: dis.Positions) -> tuple[tuple[int, int], tuple[int, int]]:
    return (at.lineno or 0, at.col_offset or 0), (at.end_lineno or 0, at.end_col_offset or 0)
