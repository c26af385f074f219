"""What Loadstone's native kernels share: finding their build, and becoming torch operators."""

from __future__ import annotations

import contextlib
import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from loadstone import Packing

Fields = Mapping[str, torch.Tensor]
Specs = Mapping[str, tuple[tuple[int, ...], torch.dtype]]

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
NOT_BUILT = "Loadstone's native code is not built here. Load the model again."

_PLAIN_TYPES = (torch.nn.Parameter, torch.Tensor)
_VALUE_TYPES = (str, int, torch.dtype)
_LIBRARY = torch.library.Library("loadstone", "FRAGMENT")


def is_turned_off() -> bool:
    return os.environ.get("LOADSTONE_NATIVE") == "0"


def import_extension(name: str) -> ModuleType | None:
    """The widest build of an extension that torch's own kernels match, if any was built."""
    # Asking torch means that ATEN_CPU_CAPABILITY=avx2 also selects a kernel's AVX2 build.
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    for build in (f"{name}512", name) if has_avx512 else (name,):
        with contextlib.suppress(ImportError):
            return importlib.import_module(f"loadstone.builtin.cpu.{build}")
    return None


def define_operator(
    schema: str, linear: Callable[..., torch.Tensor]
) -> Callable[..., torch.Tensor]:
    """A matrix product whose first arguments are the inputs and the rows of codes.

    As an operator, a kernel is seen by torch.compile, tracing and the profiler. While none of them
    looks, it is called directly: the dispatcher would add a few percent to each token.
    """
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, linear, "CPU")
    _LIBRARY.impl(name, _linear_on_meta, "Meta")
    operator: Callable[..., torch.Tensor] = getattr(torch.ops.loadstone, name).default

    def call(*arguments: object) -> torch.Tensor:
        return (linear if is_plain_call(arguments) else operator)(*arguments)

    return call


def _are_plain(arguments: Sequence[Any]) -> bool:
    """Whether each tensor among these is an ordinary one on the CPU."""
    for each in arguments:
        kind = type(each)
        if kind in _PLAIN_TYPES:
            if not each.is_cpu:
                return False
        elif not (_are_plain(each) if kind is list else kind in _VALUE_TYPES):
            return False
    return True


def is_plain_call(arguments: Sequence[Any]) -> bool:
    """Whether native code may take these arguments, and nothing records the operators on them."""
    return (
        not is_dynamo_compiling()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
        and not torch._C._autograd._profiler_enabled()
        and _are_plain(arguments)
    )


def _linear_on_meta(inputs: torch.Tensor, packed: torch.Tensor, *_: object) -> torch.Tensor:
    # One argument on the meta device is enough for a call to come here.
    if not inputs.is_meta:
        raise RuntimeError("This low-bit weight is on the meta device, and its inputs are not.")
    return inputs.new_empty((*inputs.shape[:-1], packed.shape[0]))


@dataclass(frozen=True)
class InPlace(Packing):
    """For a kernel that reads the canonical packing, so nothing is repacked to load or to save."""

    compute_dtype = torch.float32
    is_canonical = True

    @property
    def _canonical(self) -> Packing:
        return self.encoding.canonical(self.rows, self.columns)

    def specs(self) -> Specs:
        return self._canonical.specs()

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        self._canonical.write(stored, start, fields)

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        return self._canonical.read(stored, start, stop)
