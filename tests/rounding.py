"""The rounding rules, written plainly, as the reference for low-bit weights."""

import re

import torch
from transformers.pytorch_utils import Conv1D


def rounded(weight, bits, group_size):
    groups = []
    for group in weight.detach().float().split(group_size or weight.shape[-1], dim=-1):
        if bits == 4:
            ordered = group.sort(-1).values  # Of x and -x, the negative one counts as the larger.
            scale = ordered.gather(-1, ordered.abs().argmax(-1, keepdim=True)) / -8
        else:
            scale = group.abs().amax(-1, keepdim=True) / 127
        scale = scale.bfloat16().float()
        codes = (group / scale).nan_to_num().round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        groups.append(codes * scale)
    return torch.cat(groups, dim=-1)


def dequantized(dense, plan):
    """A dense model, with the weights that a plan encodes rounded in place."""
    encoded = [entry for entry in plan.entries if entry.encoding]
    assert encoded
    for entry in encoded:
        bits, group = re.fullmatch(r"int(\d)/(?:g(\d+)|row)", entry.encoding).groups()
        module = dense.get_submodule(entry.name.rpartition(".")[0])
        weight = dense.get_parameter(entry.name).data
        if isinstance(module, Conv1D) or getattr(module, "is_transposed", False):
            weight = weight.mT
        weight.copy_(rounded(weight, int(bits), group and int(group)))
    return dense


def assert_close(actual, expected):
    """Equal up to bfloat16 activations, whose error is well below that of int4 itself."""
    assert (actual - expected).norm() <= 0.02 * expected.norm()
