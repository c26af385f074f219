"""Signed 4-bit codes, two to a byte, as both OpenVINO and Ascend's CANN hold them.

Along the last dim, the even code is in the low half of its byte, in two's complement.
"""

import torch


def pack(codes: torch.Tensor) -> torch.Tensor:
    """int8 codes from -8 to 7, as half as many int8 bytes."""
    return torch.add(codes[..., 0::2] & 0xF, codes[..., 1::2], alpha=16)


def unpack(packed: torch.Tensor) -> torch.Tensor:
    low, high = ((packed & 0xF) ^ 8) - 8, packed >> 4
    return torch.stack([low, high], dim=-1).flatten(-2)
