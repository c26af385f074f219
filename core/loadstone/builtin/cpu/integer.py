"""The kernel for inference, which rounds its inputs to int8 and takes integer dot products."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from loadstone import Encoding, GroupedEncoding, Scales, SymmetricInt
from loadstone.builtin.cpu import integer_builds
from loadstone.builtin.cpu.described import described_operator
from loadstone.builtin.cpu.description import UNIT, describe
from loadstone.builtin.cpu.extensions import DTYPE_CODES, Fields, InPlace
from loadstone.builtin.cpu.integer_stack import stacked_linear


def _has_integer_values(encoding: GroupedEncoding) -> bool:
    """As `open_codes` in native/integer_codes.h decides it."""
    book = encoding.codebook
    if not isinstance(book, tuple):
        return book is None and encoding.bits != 7
    scaled = ([float(value) * 2**power for value in book] for power in range(8))
    return any(all(-128 <= each <= 127 and each.is_integer() for each in row) for row in scaled)


def _describe(encoding: Encoding, columns: int, stored_columns: int) -> str | None:
    """None if the kernel does not take the weight."""
    if isinstance(encoding, SymmetricInt):
        bits, scales = encoding.bits, Scales(encoding.scale_dtype)
        encoding = GroupedEncoding(
            f"int{bits}", bits, encoding.group_size, scales, zero_point=1 << (bits - 1)
        )
    assert isinstance(encoding, GroupedEncoding)
    if stored_columns % UNIT or not _has_integer_values(encoding):
        return None
    return describe(encoding, columns, stored_columns) if integer_builds.find_module() else None


@dataclass(frozen=True)
class WithIntegerKernel(InPlace):
    _for_integers: str | None = field(init=False, compare=False, repr=False)
    _other_keys: tuple[str, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        description = _describe(self.encoding, self.columns, self._canonical.columns)
        object.__setattr__(self, "_for_integers", description)
        object.__setattr__(self, "_other_keys", tuple(self.specs())[1:])

    @property
    def inference_dtype(self) -> torch.dtype | None:
        return None if self._for_integers is None else torch.int8

    def inference_linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        if self._for_integers is None or inputs.dtype not in DTYPE_CODES:
            return None
        others = [stored[key] for key in self._other_keys]
        return _OPERATOR(inputs, stored["packed"], others, self._for_integers)

    def grouped_linear(
        self,
        stored: Fields,
        inputs: torch.Tensor,
        ends: torch.Tensor,
        transposed: bool,
        may_round: bool,
    ) -> torch.Tensor | None:
        takes_weight = self._for_integers is not None and self.is_canonical
        if not (takes_weight and transposed and may_round and inputs.dtype in DTYPE_CODES):
            return None
        others = [stored[key] for key in self._other_keys]
        return stacked_linear(inputs, stored["packed"], others, self._for_integers, ends)


_OPERATOR = described_operator("integer_linear", integer_builds.find_module)
