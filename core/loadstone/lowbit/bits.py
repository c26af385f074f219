"""Codes of 1 to 8 bits as one stream along the last dim, lowest bits first.

Both directions work on eight bytes at a time. Each stage joins or parts the two halves of a lane,
which takes torch two passes, where indexing every code would take it dozens.
"""

import torch
import torch.nn.functional as F

_LANES = (torch.int16, torch.int32, torch.int64)


def _stages(bits: int) -> int:
    """After this many doublings, a lane's codes fill whole bytes."""
    return next(count for count in range(4) if (bits << count) % 8 == 0)


def _padded_copy(data: torch.Tensor, unit: int) -> torch.Tensor:
    if padding := -data.shape[-1] % unit:
        return F.pad(data, (0, padding)).contiguous()
    return data.clone(memory_format=torch.contiguous_format)


def pack_bits(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """``[..., n]`` uint8 codes below ``2**bits`` as ``[..., ceil(n * bits / 8)]`` bytes."""
    count, stages = codes.shape[-1], _stages(bits)
    if not stages or not codes.numel():
        return codes[..., : -(-count * bits // 8)]
    lanes = _padded_copy(codes, 1 << stages).flatten()
    for stage in range(stages):
        lanes, half = lanes.view(_LANES[stage]), 8 << stage
        lanes.add_(lanes >> half, alpha=(1 << (bits << stage)) - (1 << half))
    used = (bits << stages) // 8
    data = lanes.to(torch.uint8) if used == 1 else lanes[:, None].view(torch.uint8)[:, :used]
    return data.reshape(*codes.shape[:-1], -1)[..., : -(-count * bits // 8)]


def unpack_bits(data: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `pack_bits`: every whole code in ``[..., n]`` bytes, as uint8."""
    count, stages = data.shape[-1] * 8 // bits, _stages(bits)
    if not stages or not data.numel():
        return data.new_empty(*data.shape[:-1], count) if stages else data
    used, widest = (bits << stages) // 8, _LANES[stages - 1]
    if used == 1:
        lanes = data.flatten().to(widest)
    else:
        pieces = _padded_copy(data, used).view(-1, used)
        lanes = F.pad(pieces, (0, widest.itemsize - used)).flatten()
    for stage in reversed(range(stages)):
        lanes, filled = lanes.view(_LANES[stage]), bits << stage
        lanes.add_(lanes >> filled, alpha=(1 << (8 << stage)) - (1 << filled))
    return lanes.view(torch.uint8).view(*data.shape[:-1], -1)[..., :count]
