"""The kernel for inference, which rounds its inputs to int8 and takes integer dot products."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from loadstone import Encoding, GroupedEncoding, Scales, SymmetricInt
from loadstone.builtin.cpu import backward, integer_builds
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


def _as_grouped(encoding: Encoding) -> GroupedEncoding:
    if isinstance(encoding, SymmetricInt):
        bits, scales = encoding.bits, Scales(encoding.scale_dtype)
        return GroupedEncoding(
            f"int{bits}", bits, encoding.group_size, scales, zero_point=1 << (bits - 1)
        )
    assert isinstance(encoding, GroupedEncoding)
    return encoding


@dataclass(frozen=True)
class WithIntegerKernel(InPlace):
    """A packing that also has the integer kernel, if that takes it, and the backward product."""

    _description: str = field(init=False, compare=False, repr=False)
    _takes_integers: bool = field(init=False, compare=False, repr=False)
    _other_keys: tuple[str, ...] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        encoding, stored_columns = _as_grouped(self.encoding), self._canonical.columns
        takes = stored_columns % UNIT == 0 and _has_integer_values(encoding)
        vars(self).update(
            _description=describe(encoding, self.columns, stored_columns),
            _takes_integers=takes and integer_builds.find_module() is not None,
            _other_keys=tuple(self.specs())[1:],
        )

    @property
    def inference_dtype(self) -> torch.dtype | None:
        return torch.int8 if self._takes_integers else None

    def inference_linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        if not self._takes_integers or inputs.dtype not in DTYPE_CODES:
            return None
        others = [stored[key] for key in self._other_keys]
        return _OPERATOR(inputs, stored["packed"], others, self._description)

    def transposed_linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        tensors = [stored[key] for key in ("packed", *self._other_keys)]
        return backward.transposed_linear(inputs, tensors, self._description)

    def grouped_linear(
        self,
        stored: Fields,
        inputs: torch.Tensor,
        ends: torch.Tensor,
        transposed: bool,
        may_round: bool,
    ) -> torch.Tensor | None:
        takes_weight = self._takes_integers and self.is_canonical
        if not (takes_weight and transposed and may_round and inputs.dtype in DTYPE_CODES):
            return None
        others = [stored[key] for key in self._other_keys]
        return stacked_linear(inputs, stored["packed"], others, self._description, ends)


_OPERATOR = described_operator("integer_linear", integer_builds.find_module)
