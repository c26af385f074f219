"""The block types that stay packed: the members of each block, and the encoding that it is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from loadstone import Encoding, GroupedEncoding, Scales, SymmetricInt
from loadstone_gguf.planes import Bytes, Plane, repack, unpack

#: For each member of a block, its bytes in all the blocks, one after another.
Members = Mapping[str, Bytes]


@dataclass(frozen=True)
class BlockType:
    """One of ggml's block structs.

    Attributes:
        members: the name and the size in bytes of each member, in order. ``d`` is the scale and
            ``m`` the minimum, both float16.
        codes: where the bits of the codes are, lowest first.
        scales: from the members to the canonical packing's other tensors, as flat bytes.
        signed: whether the codes are int8. The canonical packing adds 128 to those.
    """

    encoding: Encoding
    members: Mapping[str, int]
    codes: tuple[Plane, ...]
    scales: Callable[[Members], Members]
    signed: bool = False

    def to_canonical(self, blocks: torch.Tensor) -> dict[str, torch.Tensor]:
        """From ``[n, bytes]`` to the canonical packing's tensors, with a row for each block."""
        struct = np.dtype([(name, f"V{size}") for name, size in self.members.items()])
        records = blocks.contiguous().numpy().reshape(-1).view(struct)
        members = {name: records[name].copy().view(np.uint8) for name in self.members}
        codes = repack(members, self.codes)
        if self.signed:
            codes ^= 0x80
        parts: dict[str, np.ndarray] = {"packed": codes.view(np.int32), **self.scales(members)}
        return {key: torch.from_numpy(part.reshape(len(blocks), -1)) for key, part in parts.items()}


def _scale(block: Members) -> Members:
    return {"scale": block["d"]}


def _scale_and_minimum(block: Members) -> Members:
    return {"scale": block["d"], "minimum": block["m"]}


def _with_outer(block: Members, scales: Bytes, minimums: Bytes) -> Members:
    """K-quants subtract their minimum, and the encoding adds it, so ``m`` changes its sign."""
    return {
        "scale": scales,
        "outer_scale": block["d"],
        "minimum": minimums,
        "outer_minimum": (block["m"].view("<u2") ^ np.uint16(0x8000)).view(np.uint8),
    }


def _q2_k_scales(block: Members) -> Members:
    """Each byte has a scale in its low nibble and a minimum in its high one."""
    both = repack(block, [Plane("scales", 4, 16)]).view("<u8")
    return _with_outer(block, both[::2].copy().view(np.uint8), both[1::2].copy().view(np.uint8))


def _q4_k_scales(block: Members) -> Members:
    """Eight scales and eight minimums of six bits each, in three words.

    The first word has scales 0 to 3 and the second minimums 0 to 3. The third has the low four
    bits of the others, whose top two bits fill what the first two words have to spare.
    """
    words = block["scales"].view("<u4").reshape(-1, 3).T.copy()
    both = np.empty((2, words.shape[1], 2), "<u4")
    both[..., 0] = words[:2] & 0x3F3F3F3F
    low = np.stack([words[2], words[2] >> 4]) & 0x0F0F0F0F
    both[..., 1] = low | ((words[:2] >> 2) & 0x30303030)
    return _with_outer(block, both[0].view(np.uint8), both[1].view(np.uint8))


def _offset_scales(*planes: Plane) -> Callable[[Members], Members]:
    """Scales of six bits, stored plus 32."""
    return lambda block: {"scale": unpack(block, planes) - np.uint8(32), "outer_scale": block["d"]}


def _q6_k_scales(block: Members) -> Members:
    return {"scale": block["scales"], "outer_scale": block["d"]}


def _mxfp4_scales(block: Members) -> Members:
    return {"scale": block["e"]}


def _nvfp4_scales(block: Members) -> Members:
    """These are E4M3 without a sign, and ggml reads that type's NaN as zero."""
    return {"scale": (block["scales"] & 0x7F) * (block["scales"] != 0x7F)}


_HALF = Scales(torch.float16)
_SIGNED = Scales(torch.int8, outer=torch.float16)
_UNSIGNED = Scales(torch.uint8, outer=torch.float16)
_NIBBLES = Scales(torch.uint8, outer=torch.float16, bits=4)
_IQ4 = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))
_FOUR_BITS = (Plane("qs", 4, 16),)
_FIVE_BITS = (*_FOUR_BITS, Plane("qh", 1, 1))

BLOCK_TYPES = {
    Type.Q4_0: BlockType(
        SymmetricInt(4, 32, torch.float16), {"d": 2, "qs": 16}, _FOUR_BITS, _scale
    ),
    Type.Q4_1: BlockType(
        GroupedEncoding("q4_1", 4, 32, _HALF, minimums=_HALF),
        {"d": 2, "m": 2, "qs": 16},
        _FOUR_BITS,
        _scale_and_minimum,
    ),
    Type.Q5_0: BlockType(
        GroupedEncoding.integer(5, 32, torch.float16),
        {"d": 2, "qh": 4, "qs": 16},
        _FIVE_BITS,
        _scale,
    ),
    Type.Q5_1: BlockType(
        GroupedEncoding("q5_1", 5, 32, _HALF, minimums=_HALF),
        {"d": 2, "m": 2, "qh": 4, "qs": 16},
        _FIVE_BITS,
        _scale_and_minimum,
    ),
    Type.Q8_0: BlockType(
        SymmetricInt(8, 32, torch.float16),
        {"d": 2, "qs": 32},
        (Plane("qs", 8, 32),),
        _scale,
        signed=True,
    ),
    Type.Q2_K: BlockType(
        GroupedEncoding("q2_k", 2, 16, _NIBBLES, minimums=_NIBBLES, outer_size=256),
        {"scales": 16, "qs": 64, "d": 2, "m": 2},
        (Plane("qs", 2, 32),),
        _q2_k_scales,
    ),
    Type.Q3_K: BlockType(
        GroupedEncoding("q3_k", 3, 16, _SIGNED, zero_point=4, outer_size=256),
        {"qh": 32, "qs": 64, "scales_l": 8, "scales_h": 4, "d": 2},
        (Plane("qs", 2, 32), Plane("qh", 1, 32)),
        _offset_scales(Plane("scales_l", 4, 8), Plane("scales_h", 2, 4)),
    ),
    Type.Q4_K: BlockType(
        GroupedEncoding("q4_k", 4, 32, _UNSIGNED, minimums=_UNSIGNED, outer_size=256),
        {"d": 2, "m": 2, "scales": 12, "qs": 128},
        (Plane("qs", 4, 32),),
        _q4_k_scales,
    ),
    Type.Q5_K: BlockType(
        GroupedEncoding("q5_k", 5, 32, _UNSIGNED, minimums=_UNSIGNED, outer_size=256),
        {"d": 2, "m": 2, "scales": 12, "qh": 32, "qs": 128},
        (Plane("qs", 4, 32), Plane("qh", 1, 32)),
        _q4_k_scales,
    ),
    Type.Q6_K: BlockType(
        GroupedEncoding("q6_k", 6, 16, _SIGNED, zero_point=32, outer_size=256),
        {"qs": 128, "qh": 64, "scales": 16, "d": 2},
        (Plane("qs", 4, 64), Plane("qh", 2, 32)),
        _q6_k_scales,
    ),
    Type.IQ4_NL: BlockType(
        GroupedEncoding("iq4_nl", 4, 32, _HALF, codebook=_IQ4),
        {"d": 2, "qs": 16},
        _FOUR_BITS,
        _scale,
    ),
    Type.IQ4_XS: BlockType(
        GroupedEncoding("iq4_xs", 4, 32, _SIGNED, codebook=_IQ4, outer_size=256),
        {"d": 2, "scales_h": 2, "scales_l": 4, "qs": 128},
        _FOUR_BITS,
        _offset_scales(Plane("scales_l", 4, 1), Plane("scales_h", 2, 1)),
    ),
    Type.MXFP4: BlockType(GroupedEncoding.mxfp4(), {"e": 1, "qs": 16}, _FOUR_BITS, _mxfp4_scales),
    # Its outer scale is a tensor of its own.
    Type.NVFP4: BlockType(
        GroupedEncoding.nvfp4(divides=False),
        {"scales": 4, "qs": 32},
        (Plane("qs", 4, 8),),
        _nvfp4_scales,
    ),
}
