"""Between the bit planes of ggml's blocks and one stream of codes, lowest bits first.

Array operators are slow over a short last dim. So all arithmetic here runs over flat arrays of wide
integers, and a run of bytes moves as a single item of NumPy's opaque type.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from loadstone import unpack_bits

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Plane:
    """`bits` bits of each code, in the block's member `name`.

    Its bytes come in runs of `run`. A run gives the lowest field of each of its bytes, then the
    next field of each, and so on.
    """

    name: str
    bits: int
    run: int


def unpack(members: Mapping[str, Bytes], planes: Sequence[Plane]) -> Bytes:
    """A byte for each code, from flat members. The first plane has the lowest bits."""
    codes, shift = _spread(members[planes[0].name], planes[0], 0), planes[0].bits
    for plane in planes[1:]:
        codes |= _spread(members[plane.name], plane, shift)
        shift += plane.bits
    return codes


def repack(members: Mapping[str, Bytes], planes: Sequence[Plane]) -> Bytes:
    """The codes as the canonical packing has them. This may overwrite the members."""
    data, bits = members[planes[0].name], sum(plane.bits for plane in planes)
    if bits == 8:
        return data
    if len(planes) == 1 and bits == 4:
        return _repack_nibbles(data, planes[0].run)
    return _pack(unpack(members, planes), bits)


def to_planes(codes: Bytes, planes: Sequence[Plane]) -> dict[str, Bytes]:
    """The inverse of `unpack`."""
    shifts = itertools.accumulate((plane.bits for plane in planes), initial=0)
    return {p.name: _gather(codes, p, shift) for p, shift in zip(planes, shifts, strict=False)}


def from_stream(stream: Bytes, planes: Sequence[Plane]) -> dict[str, Bytes]:
    """The inverse of `repack`."""
    first, bits = planes[0], sum(plane.bits for plane in planes)
    if bits == 8:
        return {first.name: stream}
    if len(planes) > 1 or bits != 4:
        return to_planes(unpack_bits(torch.from_numpy(stream), bits).numpy(), planes)
    low, high = (
        half.copy().view(np.uint8).astype("<u2")
        for half in stream.view(f"V{first.run // 2}").reshape(-1, 2).T
    )
    high <<= 8
    high |= low
    _trade_inner_nibbles(high)
    return {first.name: high.view(np.uint8)}


def _gather(codes: Bytes, plane: Plane, shift: int) -> Bytes:
    """The inverse of `_spread`."""
    if (plane.bits, plane.run) == (1, 1):
        return np.packbits(codes & np.uint8(1 << shift), bitorder="little")
    width = min(plane.run, 8)
    mask = int.from_bytes(bytes([(1 << plane.bits) - 1] * width), "little")
    runs = codes.view(f"V{plane.run}").reshape(-1, 8 // plane.bits)
    words = np.zeros(len(runs) * plane.run // width, f"<u{width}")
    for index in range(runs.shape[1]):
        words |= ((runs[:, index].copy().view(words.dtype) >> shift) & mask) << index * plane.bits
    return words.view(np.uint8)


def _spread(data: Bytes, plane: Plane, shift: int) -> Bytes:
    """A byte for each field of a plane, moved up by `shift` bits."""
    if (plane.bits, plane.run) == (1, 1):
        return np.unpackbits(data, bitorder="little") * np.uint8(1 << shift)
    width = min(plane.run, 8)
    words = data.view(f"<u{width}")
    mask = int.from_bytes(bytes([((1 << plane.bits) - 1) << shift] * width), "little")
    runs = np.empty((len(data) // plane.run, 8 // plane.bits), f"V{plane.run}")
    field = np.empty_like(words)
    for index in range(runs.shape[1]):
        distance = index * plane.bits - shift
        move = np.right_shift if distance > 0 else np.left_shift
        np.bitwise_and(
            move(words, abs(distance), out=field) if distance else words, mask, out=field
        )
        runs[:, index] = field.view(runs.dtype)
    return runs.reshape(-1).view(np.uint8)


def _trade_inner_nibbles(pairs: NDArray[np.uint16]) -> None:
    traded = pairs >> 4
    traded ^= pairs
    traded &= 0x00F0
    traded *= 0x11
    pairs ^= traded


def _repack_nibbles(data: Bytes, run: int) -> Bytes:
    """Two neighbouring bytes trade their inner nibbles. One is then a byte of the run's first
    half of codes, and the other a byte of its second half."""
    pairs, stream = data.view("<u2"), np.empty_like(data)
    _trade_inner_nibbles(pairs)
    halves = stream.view(f"V{run // 2}").reshape(-1, 2)
    halves[:, 0] = pairs.astype(np.uint8).view(halves.dtype)
    pairs >>= 8
    halves[:, 1] = pairs.astype(np.uint8).view(halves.dtype)
    return stream


def _pack(codes: Bytes, bits: int) -> Bytes:
    """Overwrites `codes`. Each stage closes the gap between the halves of ever wider lanes, until
    a lane's codes fill whole bytes."""
    scratch, size = np.empty_like(codes), 1
    while bits % 8:
        lanes, high = codes.view(f"<u{2 * size}"), scratch.view(f"<u{2 * size}")
        np.right_shift(lanes, 8 * size, out=high)
        high *= (1 << 8 * size) - (1 << bits)
        lanes -= high
        size, bits = 2 * size, 2 * bits
    source, used = codes.reshape(-1, size), bits // 8
    target = scratch[: len(source) * used].reshape(-1, used)
    # A wider item would be unaligned, and NumPy copies such items several times more slowly.
    for byte in range(used):
        target[:, byte] = source[:, byte]
    return target.reshape(-1)
