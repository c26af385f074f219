"""The packing for Loadstone's own int4 and int8 matrix product, where that was built.

It computes in float32 from the canonical layout, so nothing is repacked to load or to save.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType

import torch

from loadstone import Encoding, Packing, SymmetricInt

Fields = Mapping[str, torch.Tensor]

_DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_MIN_GROUP = 32
_WHOLE_ROW = 1 << 40


@functools.cache
def _module() -> ModuleType | None:
    # Asking torch means that ATEN_CPU_CAPABILITY=avx2 also selects this kernel's AVX2 build.
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    for name in ("_matmul512", "_matmul") if has_avx512 else ("_matmul",):
        with contextlib.suppress(ImportError):
            return importlib.import_module(f"loadstone.builtin.cpu.{name}")
    return None


def pack(encoding: Encoding, rows: int, columns: int) -> Packing | None:
    if os.environ.get("LOADSTONE_NATIVE") == "0" or _module() is None:
        return None
    if not isinstance(encoding, SymmetricInt) or encoding.scale_dtype not in _DTYPE_CODES:
        return None
    group = encoding.group_size or _WHOLE_ROW
    if group < _MIN_GROUP or group.bit_count() != 1:
        return None
    # The kernel cannot read a subclass that has a layout of its own.
    if type(encoding).canonical is not SymmetricInt.canonical:
        return None
    return Native(encoding, rows, columns)


@dataclass(frozen=True)
class Native(Packing):
    encoding: SymmetricInt

    kernel = "loadstone.symmetric_linear"
    compute_dtype = torch.float32
    is_canonical = True

    @property
    def _canonical(self) -> Packing:
        return self.encoding.canonical(self.rows, self.columns)

    def specs(self) -> Mapping[str, tuple[tuple[int, ...], torch.dtype]]:
        return self._canonical.specs()

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        self._canonical.write(stored, start, fields)

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        return self._canonical.read(stored, start, stop)

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        encoding = self.encoding
        outputs: torch.Tensor = _OPERATOR(
            inputs if inputs.dtype in _DTYPE_CODES else inputs.float(),
            stored["packed"],
            stored["scale"],
            encoding.bits,
            encoding.group_size or _WHOLE_ROW,
            encoding.scale_dtype,
        )
        return outputs


def _linear(
    inputs: torch.Tensor,
    packed: torch.Tensor,
    scale: torch.Tensor,
    bits: int,
    group: int,
    scale_dtype: torch.dtype,
) -> torch.Tensor:
    module, (tokens, columns), rows = _module(), inputs.shape, packed.shape[0]
    if module is None:
        raise RuntimeError("Loadstone's native code is not built here. Load the model again.")
    groups = -(-columns // group)
    # The kernel trusts its arguments. A sharding wrapper may have freed a parameter's memory.
    if (
        bits not in (4, 8)
        or group < _MIN_GROUP
        or group.bit_count() != 1
        or packed.nbytes != rows * -(-columns * bits // 32) * 4
        or scale.nbytes != rows * groups * scale_dtype.itemsize
        or (packed.nbytes and not (packed.data_ptr() and scale.data_ptr()))
    ):
        raise RuntimeError(
            f"Codes {list(packed.shape)} and scales {list(scale.shape)} do not hold an int{bits} "
            f"weight with {columns} inputs."
        )
    outputs = inputs.new_empty((tokens, rows))
    if not (tokens and rows and columns):
        return outputs.zero_()
    inputs, packed, scale = inputs.contiguous(), packed.contiguous(), scale.contiguous()
    module.linear(
        *(
            inputs.data_ptr(),
            _DTYPE_CODES[inputs.dtype],
            tokens,
            columns,
            packed.data_ptr(),
            rows,
            bits,
        ),
        *(scale.data_ptr(), _DTYPE_CODES[scale_dtype], groups, group.bit_length() - 1),
        *(outputs.data_ptr(), torch.get_num_threads()),
    )
    return outputs


def _linear_on_meta(inputs: torch.Tensor, packed: torch.Tensor, *_: object) -> torch.Tensor:
    # One argument on the meta device is enough for a call to come here.
    if not inputs.is_meta:
        raise RuntimeError("This low-bit weight is on the meta device, and its inputs are not.")
    return inputs.new_empty((inputs.shape[0], packed.shape[0]))


# As an operator, the kernel is seen by torch.compile, tracing and the profiler. The `custom_op`
# decorator would add several layers of Python to every call.
_LIBRARY = torch.library.Library("loadstone", "FRAGMENT")
_LIBRARY.define(
    "symmetric_linear(Tensor inputs, Tensor packed, Tensor scale, int bits, int group, "
    "ScalarType scale_dtype) -> Tensor"
)
_LIBRARY.impl("symmetric_linear", _linear, "CPU")
_LIBRARY.impl("symmetric_linear", _linear_on_meta, "Meta")
_OPERATOR = torch.ops.loadstone.symmetric_linear.default
