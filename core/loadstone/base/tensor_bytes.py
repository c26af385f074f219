"""A tensor's memory as bytes."""

import torch


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat uint8 view of a contiguous tensor, on any device."""
    # view(-1) would not do, because a contiguous tensor of one element may have any stride.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
