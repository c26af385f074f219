"""The block types that stay packed: the members of each block, and the encoding that it is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from loadstone import Encoding, GroupedEncoding, Scales, SymmetricInt
from loadstone_gguf.block_scales import Q2K, Q4K, BlockScales, Nvfp4, Offset, Renamed
from loadstone_gguf.planes import Plane, from_stream, repack


@dataclass(frozen=True)
class BlockType:
    """One of ggml's block structs.

    Attributes:
        members: the name and the size in bytes of each member, in order. ``d`` is the scale and
            ``m`` the minimum, both float16.
        codes: where the bits of the codes are, lowest first.
        scales: how the other members hold the canonical packing's other tensors.
        signed: whether the codes are int8. The canonical packing adds 128 to those.
    """

    encoding: Encoding
    members: Mapping[str, int]
    codes: tuple[Plane, ...]
    scales: BlockScales
    signed: bool = False

    @property
    def _struct(self) -> np.dtype[np.void]:
        return np.dtype([(name, f"V{size}") for name, size in self.members.items()])

    def to_canonical(self, blocks: torch.Tensor) -> dict[str, torch.Tensor]:
        """From ``[n, bytes]`` to the canonical packing's tensors, with a row for each block."""
        records = blocks.contiguous().numpy().reshape(-1).view(self._struct)
        members = {name: records[name].copy().view(np.uint8) for name in self.members}
        codes = repack(members, self.codes)
        if self.signed:
            codes ^= 0x80
        parts: dict[str, np.ndarray] = {"packed": codes.view(np.int32)}
        parts |= self.scales.to_canonical(members)
        return {key: torch.from_numpy(part.reshape(len(blocks), -1)) for key, part in parts.items()}

    def from_canonical(self, stored: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """From the canonical packing's tensors for some rows to the bytes of those rows."""
        flat = {k: t.contiguous().view(torch.uint8).numpy().reshape(-1) for k, t in stored.items()}
        stream = flat["packed"] ^ np.uint8(0x80) if self.signed else flat["packed"]
        members = from_stream(stream, self.codes) | dict(self.scales.from_canonical(flat))
        records = np.empty(len(members["qs"]) // self.members["qs"], self._struct)
        for name, size in self.members.items():
            records[name] = members[name].view(f"V{size}")
        return torch.from_numpy(records.view(np.uint8).reshape(len(stored["packed"]), -1))


_SCALE, _SCALE_AND_MINIMUM = Renamed(scale="d"), Renamed(scale="d", minimum="m")
_HALF = Scales(torch.float16)
_SIGNED = Scales(torch.int8, outer=torch.float16)
_UNSIGNED = Scales(torch.uint8, outer=torch.float16)
_NIBBLES = Scales(torch.uint8, outer=torch.float16, bits=4)
_IQ4 = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))
_FOUR_BITS = (Plane("qs", 4, 16),)
_FIVE_BITS = (*_FOUR_BITS, Plane("qh", 1, 1))

BLOCK_TYPES = {
    Type.Q4_0: BlockType(
        SymmetricInt(4, 32, torch.float16), {"d": 2, "qs": 16}, _FOUR_BITS, _SCALE
    ),
    Type.Q4_1: BlockType(
        GroupedEncoding("q4_1", 4, 32, _HALF, minimums=_HALF),
        {"d": 2, "m": 2, "qs": 16},
        _FOUR_BITS,
        _SCALE_AND_MINIMUM,
    ),
    Type.Q5_0: BlockType(
        GroupedEncoding.integer(5, 32, torch.float16),
        {"d": 2, "qh": 4, "qs": 16},
        _FIVE_BITS,
        _SCALE,
    ),
    Type.Q5_1: BlockType(
        GroupedEncoding("q5_1", 5, 32, _HALF, minimums=_HALF),
        {"d": 2, "m": 2, "qh": 4, "qs": 16},
        _FIVE_BITS,
        _SCALE_AND_MINIMUM,
    ),
    Type.Q8_0: BlockType(
        SymmetricInt(8, 32, torch.float16),
        {"d": 2, "qs": 32},
        (Plane("qs", 8, 32),),
        _SCALE,
        signed=True,
    ),
    Type.Q2_K: BlockType(
        GroupedEncoding("q2_k", 2, 16, _NIBBLES, minimums=_NIBBLES, outer_size=256),
        {"scales": 16, "qs": 64, "d": 2, "m": 2},
        (Plane("qs", 2, 32),),
        Q2K(),
    ),
    Type.Q3_K: BlockType(
        GroupedEncoding("q3_k", 3, 16, _SIGNED, zero_point=4, outer_size=256),
        {"qh": 32, "qs": 64, "scales_l": 8, "scales_h": 4, "d": 2},
        (Plane("qs", 2, 32), Plane("qh", 1, 32)),
        Offset(Plane("scales_l", 4, 8), Plane("scales_h", 2, 4)),
    ),
    Type.Q4_K: BlockType(
        GroupedEncoding("q4_k", 4, 32, _UNSIGNED, minimums=_UNSIGNED, outer_size=256),
        {"d": 2, "m": 2, "scales": 12, "qs": 128},
        (Plane("qs", 4, 32),),
        Q4K(),
    ),
    Type.Q5_K: BlockType(
        GroupedEncoding("q5_k", 5, 32, _UNSIGNED, minimums=_UNSIGNED, outer_size=256),
        {"d": 2, "m": 2, "scales": 12, "qh": 32, "qs": 128},
        (Plane("qs", 4, 32), Plane("qh", 1, 32)),
        Q4K(),
    ),
    Type.Q6_K: BlockType(
        GroupedEncoding("q6_k", 6, 16, _SIGNED, zero_point=32, outer_size=256),
        {"qs": 128, "qh": 64, "scales": 16, "d": 2},
        (Plane("qs", 4, 64), Plane("qh", 2, 32)),
        Renamed(scale="scales", outer_scale="d"),
    ),
    Type.IQ4_NL: BlockType(
        GroupedEncoding("iq4_nl", 4, 32, _HALF, codebook=_IQ4),
        {"d": 2, "qs": 16},
        _FOUR_BITS,
        _SCALE,
    ),
    Type.IQ4_XS: BlockType(
        GroupedEncoding("iq4_xs", 4, 32, _SIGNED, codebook=_IQ4, outer_size=256),
        {"d": 2, "scales_h": 2, "scales_l": 4, "qs": 128},
        _FOUR_BITS,
        Offset(Plane("scales_l", 4, 1), Plane("scales_h", 2, 1)),
    ),
    Type.MXFP4: BlockType(
        GroupedEncoding.mxfp4(), {"e": 1, "qs": 16}, _FOUR_BITS, Renamed(scale="e")
    ),
    # Its outer scale is a tensor of its own.
    Type.NVFP4: BlockType(
        GroupedEncoding.nvfp4(divides=False),
        {"scales": 4, "qs": 32},
        (Plane("qs", 4, 8),),
        Nvfp4(scale="scales"),
    ),
}
