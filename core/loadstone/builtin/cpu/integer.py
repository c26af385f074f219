"""The kernel for inference, which rounds its inputs to int8 and takes integer dot products."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from types import ModuleType

import torch

from loadstone import Encoding, GroupedEncoding, Scales, SymmetricInt
from loadstone.builtin.cpu.described import described_operator
from loadstone.builtin.cpu.description import describe
from loadstone.builtin.cpu.extensions import DTYPE_CODES, Fields, InPlace, import_extension

# This many inputs share a scale, so they must be in one group.
_RUN = 32


@functools.cache
def _module() -> ModuleType | None:
    return import_extension("_integer")


def _describe(encoding: Encoding, columns: int) -> str | None:
    """None if the kernel does not take the weight."""
    if isinstance(encoding, SymmetricInt):
        bits, scales = encoding.bits, Scales(encoding.scale_dtype)
        encoding = GroupedEncoding(
            f"int{bits}", bits, encoding.group_size, scales, zero_point=1 << (bits - 1)
        )
    assert isinstance(encoding, GroupedEncoding)
    is_plain = encoding.codebook is None and encoding.group_index is None
    sizes = columns, encoding.group_size or 0, encoding.offset
    takes = is_plain and encoding.bits in (4, 8) and not any(size % _RUN for size in sizes)
    return describe(encoding, columns, columns) if takes and _module() else None


@dataclass(frozen=True)
class WithIntegerKernel(InPlace):
    _for_integers: str | None = field(init=False, compare=False, repr=False)
    _other_keys: tuple[str, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_for_integers", _describe(self.encoding, self.columns))
        object.__setattr__(self, "_other_keys", tuple(self.specs())[1:])

    @property
    def inference_dtype(self) -> torch.dtype | None:
        return None if self._for_integers is None else torch.int8

    def inference_linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        if self._for_integers is None or inputs.dtype not in DTYPE_CODES:
            return None
        others = [stored[key] for key in self._other_keys]
        return _OPERATOR(inputs, stored["packed"], others, self._for_integers)


_OPERATOR = described_operator("integer_linear", _module)
