"""The block type that holds a low-bit weight's values, and the way from its encoding to that."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Mapping

import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from loadstone import (
    CheckpointError,
    Encoding,
    GroupedEncoding,
    OptionError,
    PackedRows,
    Scales,
    SymmetricInt,
    pack_bits,
    unpack_bits,
)
from loadstone_gguf.blocks import BLOCK_TYPES

Stored = Mapping[str, torch.Tensor]

_GROUP = 32
_HALVES = (Scales(torch.float16), Scales(torch.bfloat16))
# By their bits. llama.cpp applies the tensor scale of NVFP4 only in some layers of some families.
_SYMMETRIC = {4: Type.Q4_0, 5: Type.Q5_0, 8: Type.Q8_0}
_WITH_MINIMUM = {4: Type.Q4_1, 5: Type.Q5_1}
_WRITTEN = [kind for kind in BLOCK_TYPES if kind != Type.NVFP4]
# How far float16 may move a scale, as a share of the largest one in its tensor.
_LARGEST_CHANGE = 2**-8
_HELD = (
    "GGUF holds integers in groups of a multiple of 32 with 16-bit scales (symmetric up to 8 bits, "
    "asymmetric up to 7), MXFP4, and llama.cpp's own types. Use quantize= with 'int4', 'int8', "
    "'q4_k_m', 'q5_k_m', 'q6_k' or 'q8_0', or dequantize=True."
)


def _as_grouped(encoding: Encoding) -> GroupedEncoding | None:
    """Without its scheme's name. A subclass counts if it only rounds in its own way."""
    for base in (SymmetricInt, GroupedEncoding):
        kind = type(encoding)
        if (kind.decode, kind.canonical) != (base.decode, base.canonical):
            continue
        if isinstance(encoding, SymmetricInt):
            scales, zero = Scales(encoding.scale_dtype), 1 << (encoding.bits - 1)
            return GroupedEncoding("", encoding.bits, encoding.group_size, scales, zero_point=zero)
        fields = {each.name: getattr(encoding, each.name) for each in dataclasses.fields(base)}
        return dataclasses.replace(GroupedEncoding(**fields), scheme="")
    return None


def _choose_type(encoding: GroupedEncoding) -> Type | None:
    """The same type if there is one, and otherwise the smallest whose codes have the range."""
    for kind in _WRITTEN:
        if _as_grouped(BLOCK_TYPES[kind].encoding) == encoding:
            return kind
    bits, zero = encoding.bits, encoding.zero_point
    is_plain = encoding.codebook is None and encoding.group_index is None
    if not is_plain or (encoding.group_size or 0) % _GROUP or encoding.scales not in _HALVES:
        return None
    if encoding.minimums is not None:
        kinds = _WITH_MINIMUM if encoding.minimums in _HALVES and zero == 0 else {}
        return next((kind for width, kind in kinds.items() if width >= bits), None)
    reach = 1 << bits if isinstance(zero, str) else max(zero, (1 << bits) - zero)
    return next((kind for width, kind in _SYMMETRIC.items() if 1 << (width - 1) >= reach), None)


class BlockWriter:
    """Turns the rows of one weight into blocks.

    Attributes:
        rounded: how many scales were too small for float16 to hold exactly.
    """

    def __init__(self, name: str, weight: torch.Tensor, encoding: Encoding):
        own, self._columns = _as_grouped(encoding), weight.shape[-1]
        kind = None if own is None else _choose_type(own)
        if own is None or kind is None:
            scales = f" with {own.scales.dtype} scales" if own else ""
            raise OptionError(f"{name} is {encoding.name}{scales}, which GGUF cannot hold. {_HELD}")
        values, size = GGML_QUANT_SIZES[kind]
        if self._columns % values:
            raise OptionError(
                f"{name} has rows of {self._columns} values, and {kind.name} has blocks of "
                f"{values}. Leave it dense with Quantization(skip=...) or dequantize=."
            )
        self.kind, self._own, self._type = kind, own, BLOCK_TYPES[kind]
        self._target = _as_grouped(self._type.encoding) or own
        self.part = PackedRows(name, weight, self._columns // values * size, self._pack)
        self.rounded, self._change, self._largest, self._lock = 0, 0.0, 0.0, threading.Lock()

    def check(self) -> None:
        """Call it once all rows are written."""
        if self._change > _LARGEST_CHANGE * self._largest:
            raise CheckpointError(
                f"The scales of {self.part.name} are at most {self._largest:.1e}, which is too "
                "small for GGUF's float16. Leave it dense with Quantization(skip=...)."
            )

    def _pack(self, stored: Stored) -> torch.Tensor:
        if self._own == self._target:
            return self._type.from_canonical(stored)
        typed = self._own.canonical(len(stored["packed"]), self._columns).exported(stored)
        floats = {key: self._to_half(typed[key]) for key in ("scale", "minimum") if key in typed}
        parts = {key: self._repeated(values, _GROUP) for key, values in floats.items()}
        return self._type.from_canonical({"packed": self._codes(typed), **parts})

    def _repeated(self, numbers: torch.Tensor, unit: int) -> torch.Tensor:
        """From a number for each group to one for every `unit` columns."""
        count = min(self._own.group_size or self._columns, self._columns) // unit
        if count == 1:
            return numbers
        return numbers.repeat_interleave(count, 1)[:, : self._columns // unit]

    def _codes(self, typed: Stored) -> torch.Tensor:
        own, target = self._own, self._target
        if (own.bits, own.zero_point) == (target.bits, target.zero_point):
            return typed["packed"]
        codes = unpack_bits(typed["packed"].view(torch.uint8), own.bits).short()
        zero = own.zero_point
        codes -= self._repeated(typed["zero_point"], 1) if isinstance(zero, str) else zero
        codes += int(target.zero_point)
        if codes.min() < 0:
            raise ValueError(f"it has a zero point of more than {own.bits} bits")
        return pack_bits(codes.to(torch.uint8), target.bits)

    def _to_half(self, numbers: torch.Tensor) -> torch.Tensor:
        """float16 holds every bfloat16 from 2**-17 to 65,280."""
        halves, exact = numbers.half(), numbers.float()
        largest, rounded, change = max(map(abs, map(float, exact.aminmax()))), 0, 0.0
        if not largest <= torch.finfo(torch.float16).max:
            raise ValueError(f"it has a scale of {largest:g}, which overflows GGUF's float16")
        if not torch.equal(back := halves.float(), exact):
            changes = back.sub_(exact).abs_()
            rounded, change = int(changes.count_nonzero()), float(changes.max())
        with self._lock:
            self.rounded += rounded
            self._change, self._largest = max(self._change, change), max(self._largest, largest)
        return halves
