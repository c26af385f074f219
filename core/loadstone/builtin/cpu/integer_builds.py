"""Which build of the integer kernel runs.

All builds give the same bits. So one that uses VNNI must match the AVX2 build before it is used.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import warnings
from collections.abc import Iterator
from types import ModuleType

import numpy as np
import torch

from loadstone import GroupedEncoding, LoadstoneWarning, Scales
from loadstone.builtin.cpu.description import describe, parse
from loadstone.builtin.cpu.extensions import DTYPE_CODES

# Each form of codes, by width and codebook. The sizes leave a short sheet, span and tile.
_FORMS = (
    *((bits, None) for bits in (4, 5, 6, 8)),
    *((4, tuple(float(step * code) for code in range(-8, 8))) for step in (1, 16)),
)
_ROWS, _COLUMNS, _TOKENS = 40, 544, (2, 5)


@functools.cache
def find_module() -> ModuleType | None:
    plain = _import("_integer")
    if plain is None:
        return None
    # Asking torch means that ATEN_CPU_CAPABILITY=avx2 also keeps this kernel to 256 bits.
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    for name in ("_integer512", "_integer_vnni") if has_avx512 else ("_integer_vnni",):
        if (module := _import(name)) is None:
            continue
        if list(_products(module)) == list(_products(plain)):
            return module
        warnings.warn(
            f"The {name} build of the integer kernel disagrees with the AVX2 build, so a slower "
            "one runs. Please report this with your processor and compiler.",
            LoadstoneWarning,
            stacklevel=1,
        )
    return plain


def _import(name: str) -> ModuleType | None:
    """None if it was not built, or if this processor lacks its instructions."""
    with contextlib.suppress(ImportError):
        return importlib.import_module(f"loadstone.builtin.cpu.{name}")
    return None


def _products(module: ModuleType) -> Iterator[bytes]:
    """One product through each of the kernel's loops.

    It uses NumPy, since the caller may be building a model on the meta device.
    """
    random = np.random.default_rng(0)
    codes = random.integers(256, size=_ROWS * _COLUMNS, dtype=np.uint8)
    scales = random.standard_normal(_ROWS * _COLUMNS // 16, np.float32)
    inputs = random.standard_normal((max(_TOKENS), _COLUMNS), np.float32)
    inputs[:, 50] = 100  # An outlier.
    floats = Scales(torch.float32)
    for (bits, book), group, minimums in itertools.product(_FORMS, (16, 32), (None, floats)):
        middle = 0 if book else 1 << (bits - 1)
        encoding = GroupedEncoding(
            "check", bits, group, floats, codebook=book, zero_point=middle, minimums=minimums
        )
        weight = parse(describe(encoding, _COLUMNS, _COLUMNS))
        for tokens in _TOKENS:
            outputs = np.zeros((tokens, _ROWS), np.float32)
            module.linear(
                weight.struct,
                *(inputs.ctypes.data, DTYPE_CODES[torch.float32], tokens, _COLUMNS, _ROWS),
                *(outputs.ctypes.data, 1, *(each.ctypes.data for each in (codes, scales, scales))),
            )
            yield outputs.tobytes()
