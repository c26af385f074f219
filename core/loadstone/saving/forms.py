"""The tensors in which a folder stores a low-bit weight, for each format that is written."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from loadstone.lazy.encoded import Encoded
from loadstone.lowbit.bits import pack_bits
from loadstone.lowbit.encoding import Encoding, Fields, Packing
from loadstone.lowbit.grouped import GroupedEncoding
from loadstone.lowbit.symmetric import SymmetricInt

#: compressed-tensors forbids fields that it does not know, so its readers fail at this one.
REFUSAL = "only_loadstone_reads_this"

#: By the suffix of its name, the first row that a block fills in a tensor, and the values.
Pieces = dict[str, tuple[int, torch.Tensor]]

# This many codes of any width fill whole words.
_WORD_BITS = 32
_DYNAMIC_FP8 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": True}


@dataclass(frozen=True)
class Form:
    """The canonical tensors as they are, which serves any encoding and only Loadstone reads.

    Attributes:
        encoding: without its ``group_index``, which each weight stores as a tensor.
        act_order: whether the weights have a ``group_index``.
        scale_dtype: what the scales are widened to, if they are.
    """

    format: ClassVar[str] = "loadstone"
    has_shape: ClassVar[bool] = True

    encoding: Encoding
    act_order: bool = False
    scale_dtype: torch.dtype | None = None

    @property
    def row_unit(self) -> int:
        """`arrange` must start at a multiple of this."""
        return 1

    def arguments(self) -> dict[str, Any]:
        """The ``weights`` of its config group, which vLLM and SGLang validate too."""
        return {REFUSAL: True}

    def activations(self) -> dict[str, Any] | None:
        """The ``input_activations`` of its config group."""
        return None

    def arrange(self, parts: Fields, start: int, columns: int) -> Pieces:
        """From the exported canonical tensors of a matrix's rows from `start` on."""
        return {f"_{key}": (start, part) for key, part in parts.items()}

    def constants(self, weight: Encoded) -> dict[str, torch.Tensor]:
        """The tensors that do not depend on the weight's values."""
        found = {"_shape": torch.tensor(weight.shape, device="cpu")} if self.has_shape else {}
        if self.act_order and isinstance(weight.encoding, GroupedEncoding):
            found["_g_idx"] = weight.encoding.column_groups(weight.shape[-1])
        return found

    def obstacle(self, columns: int, is_expert: bool) -> str | None:
        """Why transformers cannot read such a weight, as the rest of a sentence about it."""
        return f"is {self.encoding.name}, which compressed-tensors cannot express"

    def widened(self) -> Form:
        return dataclasses.replace(self, scale_dtype=torch.float32)


@dataclass(frozen=True)
class _LibraryForm(Form):
    """One of the formats of compressed-tensors."""

    kind: ClassVar[str] = "float"
    has_shape: ClassVar[bool] = False

    encoding: GroupedEncoding | SymmetricInt

    @property
    def opens_as_expert(self) -> bool:
        """transformers unpacks an expert from its codes and one tensor of scales alone."""
        return True

    def arguments(self) -> dict[str, Any]:
        return {
            "type": self.kind,
            "num_bits": self.encoding.bits,
            "symmetric": True,
            "strategy": "group" if self.encoding.group_size else "channel",
            "group_size": self.encoding.group_size,
        }

    def obstacle(self, columns: int, is_expert: bool) -> str | None:
        if self.act_order:
            return "is in act-order, which compressed-tensors no longer reads"
        if columns % (self.encoding.group_size or 1):
            return f"has {columns} inputs, which are not whole groups"
        if is_expert and not self.opens_as_expert:
            return f"is an expert, and it cannot unpack those from {self.encoding.name}"
        return None


@dataclass(frozen=True)
class PackQuantized(_LibraryForm):
    format = "pack-quantized"
    kind = "int"
    has_shape = True

    @property
    def is_symmetric(self) -> bool:
        return isinstance(self.encoding, SymmetricInt) or self.encoding.zero_point != "stored"

    @property
    def opens_as_expert(self) -> bool:
        return self.is_symmetric

    @property
    def row_unit(self) -> int:
        return 1 if self.is_symmetric else _WORD_BITS

    def arguments(self) -> dict[str, Any]:
        order = {"actorder": "group"} if self.act_order else {}
        return {**super().arguments(), "symmetric": self.is_symmetric, **order}

    def arrange(self, parts: Fields, start: int, columns: int) -> Pieces:
        pieces, bits = super().arrange(parts, start, columns), self.encoding.bits
        if not self.is_symmetric:
            data = pack_bits(parts["zero_point"].T, bits)
            data = Packing.pad(data, len(data), Packing.round_up(data.shape[1], 4))
            words = data.flatten().view(torch.int32).view(len(data), -1)
            pieces["_zero_point"] = start * bits // _WORD_BITS, words.T
        return pieces


@dataclass(frozen=True)
class FloatQuantized(_LibraryForm):
    """FP8, with scales for each row."""

    format = "float-quantized"

    @property
    def opens_as_expert(self) -> bool:
        return self.encoding.group_size is None

    def activations(self) -> dict[str, Any] | None:
        """Without these, the engines use no FP8 matmul, and refuse FP8 experts."""
        return None if self.encoding.group_size else {**_DYNAMIC_FP8, "strategy": "token"}

    def arrange(self, parts: Fields, start: int, columns: int) -> Pieces:
        codes = parts["packed"].view(torch.float8_e4m3fn)[:, :columns]
        return {"": (start, codes), "_scale": (start, parts["scale"])}


@dataclass(frozen=True)
class BlockFloatQuantized(FloatQuantized):
    """FP8, with one scale for each square block."""

    def arguments(self) -> dict[str, Any]:
        block = {"group_size": None, "block_structure": [self.encoding.group_size] * 2}
        return {**super().arguments(), "strategy": "block", **block}

    def activations(self) -> dict[str, Any] | None:
        return {**_DYNAMIC_FP8, "strategy": "group", "group_size": self.encoding.group_size}

    def arrange(self, parts: Fields, start: int, columns: int) -> Pieces:
        size = self.encoding.group_size or 1
        scales = -(-start // size), parts["scale"][-start % size :: size]
        return {**super().arrange(parts, start, columns), "_scale": scales}


@dataclass(frozen=True)
class Mxfp4(_LibraryForm):
    format = "mxfp4-pack-quantized"

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "scale_dtype": str(torch.uint8)}

    def arrange(self, parts: Fields, start: int, columns: int) -> Pieces:
        codes = parts["packed"].view(torch.uint8)
        return {"_packed": (start, codes), "_scale": (start, parts["scale"])}


@dataclass(frozen=True)
class Nvfp4(_LibraryForm):
    format = "nvfp4-pack-quantized"

    @property
    def opens_as_expert(self) -> bool:
        return False

    def arguments(self) -> dict[str, Any]:
        scales = {"strategy": "tensor_group", "scale_dtype": str(torch.float8_e4m3fn)}
        return {**super().arguments(), **scales}

    def arrange(self, parts: Fields, start: int, columns: int) -> Pieces:
        pieces = {
            "_packed": (start, parts["packed"].view(torch.uint8)),
            "_scale": (start, parts["scale"].view(torch.float8_e4m3fn)),
        }
        return pieces if start else {**pieces, "_global_scale": (0, parts["outer_scale"][0])}
