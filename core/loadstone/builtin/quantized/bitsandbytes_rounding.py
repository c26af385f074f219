"""Quantizers that give the values which bitsandbytes gives for a dense checkpoint."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TYPE_CHECKING

import loadstone
from loadstone import Dense, OptionError, Quantizer
from loadstone.builtin.quantized.bitsandbytes import MIN_GROUP, repeat
from loadstone.builtin.quantized.parts import packed_weight

if TYPE_CHECKING:
    import torch

    from loadstone import Backend, Encoding, GroupedEncoding, Param, Quantization

_BLOCK, _NESTED_BLOCK = 64, 256
# The magnitudes of its FP4, by their three bits, before they are divided by the largest.
_FP4 = (0, 0.0625, 8, 12, 4, 6, 2, 3)


def quantizers() -> list[Quantizer]:
    four_bit = [
        Quantizer(
            f"bnb_{kind}{'_double' * double}",
            functools.partial(_four_bit, kind),
            round=functools.partial(_round_four_bit, double),
        )
        for kind in ("nf4", "fp4")
        for double in (False, True)
    ]
    return [*four_bit, Quantizer("bnb_int8", _eight_bit, round=_round_eight_bit)]


def _refuse_group_size(options: Quantization) -> None:
    if options.group_size is not None:
        raise OptionError(f"{options.scheme} has bitsandbytes' own blocks. Leave group_size out.")


def _four_bit(kind: str, param: Param, options: Quantization, backend: Backend) -> Encoding | Dense:
    """Blocks run on from row to row, so a group is the largest run that lies within both."""
    import torch

    _refuse_group_size(options)
    if (group := math.gcd(param.shape[param.column_dim], _BLOCK)) < MIN_GROUP:
        return Dense(f"rows are no multiple of {MIN_GROUP}")
    encoding = loadstone.GroupedEncoding.nf4(group)
    if kind == "nf4":
        return encoding
    values = torch.tensor([*_FP4, *(-each for each in _FP4)], dtype=torch.float32, device="cpu")
    return dataclasses.replace(encoding, scheme=kind, codebook=tuple((values / 12).tolist()))


def _eight_bit(param: Param, options: Quantization, backend: Backend) -> Encoding:
    import torch

    _refuse_group_size(options)
    return loadstone.GroupedEncoding.integer(8, None, torch.float32)


def _blocks(values: torch.Tensor, size: int) -> torch.Tensor:
    import torch.nn.functional as F

    flat = values.flatten()
    return (F.pad(flat, (0, -len(flat) % size)) if len(flat) % size else flat).view(-1, size)


def _round_four_bit(double: bool, weight: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    import torch

    assert isinstance(encoding, loadstone.GroupedEncoding) and encoding.group_size is not None
    if encoding.group_size == _BLOCK and not double:
        return weight
    if weight.ndim > 2:
        return torch.stack([_round_four_bit(double, matrix, encoding) for matrix in weight])
    by_block: GroupedEncoding = dataclasses.replace(encoding, group_size=_BLOCK)

    def encode(blocks: torch.Tensor) -> list[torch.Tensor]:
        fields = by_block.encode(blocks)
        return [fields["codes"], fields["scales"]]

    codes, peaks = loadstone.decode_blocks(_blocks(weight, _BLOCK), encode, kind=encoding.scheme)
    scales = _round_scales(peaks) if double else peaks
    groups = repeat(scales, _BLOCK // encoding.group_size, weight.numel() // encoding.group_size)
    fields = {
        "codes": codes[: weight.numel()].view(weight.shape),
        "scales": groups.view(len(weight), -1),
    }
    return loadstone.LazyTensor.from_encoded(encoding, fields, weight.shape, torch.float32)


def _round_scales(peaks: torch.Tensor) -> torch.Tensor:
    """Double quantization: each scale's distance from their mean is rounded to 8 bits."""
    import torch

    table = _dynamic_codebook()
    midpoints = (table[:-1] + table[1:]) / 2

    def round_trip(blocks: torch.Tensor) -> list[torch.Tensor]:
        largest = blocks.abs().amax(1, keepdim=True)
        scaled = blocks * largest.clamp(min=1e-38).reciprocal()
        return [table[torch.bucketize(scaled, midpoints)] * largest]

    mean = peaks.mean(0, keepdim=True)
    blocks = _blocks(peaks - mean, _NESTED_BLOCK)
    (rounded,) = loadstone.decode_blocks(blocks, round_trip, kind="nested absmax")
    return rounded[: len(peaks)] + mean


@functools.cache
def _dynamic_codebook() -> torch.Tensor:
    """Seven decades, each cut into twice as many even steps as the one below, and 0 and 1."""
    import torch

    sizes = []
    for decade in range(7):
        edges = torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu")
        sizes.append(10.0 ** (decade - 6) * ((edges[:-1] + edges[1:]) / 2))
    positive = torch.cat(sizes)
    return torch.cat([-positive, positive, positive.new_tensor([0, 1])]).sort().values


def _round_eight_bit(weight: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """LLM.int8 rounds the weight to float16 first, and leaves the code -128 unused."""
    import torch

    def encode(rows: torch.Tensor) -> list[torch.Tensor]:
        values = rows.half().float()
        peaks = values.abs().amax(1, keepdim=True)
        if not peaks.isfinite().all():
            raise loadstone.CheckpointError("bnb_int8 was given a weight beyond float16's range.")
        codes = (values * (127 / peaks)).nan_to_num_().round_()
        return [(codes + 128).to(torch.uint8), peaks / 127]

    packed, scale = loadstone.decode_blocks(weight.unsqueeze(-2), encode, kind="int8")
    return packed_weight("bnb_int8", encoding, weight.shape, {"packed": packed, "scale": scale})
