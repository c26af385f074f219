"""How the scales in ggml's blocks become the canonical packing's tensors, and the reverse."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from loadstone_gguf.planes import Bytes, Plane, from_stream, repack, to_planes, unpack

#: For each member of a block, or each tensor of a packing, its bytes in all the blocks in order.
Members = Mapping[str, Bytes]


class BlockScales(Protocol):
    def to_canonical(self, block: Members) -> Members: ...

    def from_canonical(self, stored: Members) -> Members: ...


class Renamed:
    """Each tensor is the member that is given for it."""

    def __init__(self, **members: str):
        self._members = members

    def to_canonical(self, block: Members) -> Members:
        return {key: block[name] for key, name in self._members.items()}

    def from_canonical(self, stored: Members) -> Members:
        return {name: stored[key] for key, name in self._members.items()}


class Offset:
    """Scales of six bits, stored plus 32."""

    def __init__(self, *planes: Plane):
        self._planes = planes

    def to_canonical(self, block: Members) -> Members:
        return {"scale": unpack(block, self._planes) - np.uint8(32), "outer_scale": block["d"]}

    def from_canonical(self, stored: Members) -> Members:
        scales = _checked(stored["scale"] + np.uint8(32))
        return {**to_planes(scales, self._planes), "d": stored["outer_scale"]}


class Q2K:
    """Each byte has a scale in its low nibble and a minimum in its high one."""

    _PLANES = (Plane("scales", 4, 16),)

    def to_canonical(self, block: Members) -> Members:
        both = repack(block, self._PLANES).view("<u8")
        return _with_outer(block, both[::2].copy().view(np.uint8), both[1::2].copy().view(np.uint8))

    def from_canonical(self, stored: Members) -> Members:
        both = np.stack([stored[key].view("<u8") for key in ("scale", "minimum")], axis=1)
        return from_stream(both.reshape(-1).view(np.uint8), self._PLANES) | _outer(stored)


class Q4K:
    """Eight scales and eight minimums of six bits each, in three words.

    The first word has scales 0 to 3 and the second minimums 0 to 3. The third has the low four
    bits of the others, whose top two bits fill what the first two words have to spare.
    """

    def to_canonical(self, block: Members) -> Members:
        words = block["scales"].view("<u4").reshape(-1, 3).T.copy()
        both = np.empty((2, words.shape[1], 2), "<u4")
        both[..., 0] = words[:2] & 0x3F3F3F3F
        low = np.stack([words[2], words[2] >> 4]) & 0x0F0F0F0F
        both[..., 1] = low | ((words[:2] >> 2) & 0x30303030)
        return _with_outer(block, both[0].view(np.uint8), both[1].view(np.uint8))

    def from_canonical(self, stored: Members) -> Members:
        both = _checked(np.stack([stored["scale"], stored["minimum"]])).view("<u4")
        first, last = both[:, ::2], both[:, 1::2]
        low = last & 0x0F0F0F0F
        words = np.stack([*(first | ((last & 0x30303030) << 2)), low[0] | (low[1] << 4)], axis=1)
        return {"scales": words.reshape(-1).view(np.uint8), **_outer(stored)}


class Nvfp4(Renamed):
    """These are E4M3 without a sign, and ggml reads that type's NaN as zero."""

    def to_canonical(self, block: Members) -> Members:
        return {"scale": (block["scales"] & 0x7F) * (block["scales"] != 0x7F)}


def _checked(scales: Bytes) -> Bytes:
    """The canonical packing gives these a byte each."""
    if scales.max() > 0x3F:
        raise ValueError("it has a scale of more than six bits")
    return scales


def _negated(halves: Bytes) -> Bytes:
    """K-quants subtract their minimum, and the encoding adds it, so ``m`` changes its sign."""
    flipped: Bytes = (halves.view("<u2") ^ np.uint16(0x8000)).view(np.uint8)
    return flipped


def _with_outer(block: Members, scales: Bytes, minimums: Bytes) -> Members:
    return {
        "scale": scales,
        "outer_scale": block["d"],
        "minimum": minimums,
        "outer_minimum": _negated(block["m"]),
    }


def _outer(stored: Members) -> dict[str, Bytes]:
    return {"d": stored["outer_scale"], "m": _negated(stored["outer_minimum"])}
