"""Where the tools' checkpoints are, and how the weights that they decode are recorded."""

import hashlib
from pathlib import Path

import torch

CHECKPOINTS = Path(__file__).parent / "checkpoints"
TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5, 31, 8]])


def digests(tensors):
    """A short hash of each tensor's float32 values. Adding zero makes a negative zero positive."""
    return {
        name: hashlib.sha256((tensor.float() + 0.0).numpy().tobytes()).hexdigest()[:16]
        for name, tensor in tensors.items()
    }


def as_mixtral_was_published(name):
    for new, old in (("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")):
        name = name.replace(new, old)
    return name.replace(".mlp.", ".block_sparse_moe.")
