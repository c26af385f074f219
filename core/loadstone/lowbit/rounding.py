"""Rounding groups of values to the nearest codes, with scales from each group's extremes.

Each function takes float32 values ``[rows, groups, group]``, which it may overwrite. Scales are
rounded to their dtype before the codes are found.
"""

from __future__ import annotations

import math

import torch

from loadstone.lowbit.encoding import Fields
from loadstone.lowbit.finite import check_finite
from loadstone.lowbit.scales import FLOATS, Scales, Table, look_up

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
#: The 4-bit floats of MXFP4 and NVFP4.
E2M1 = (*_E2M1_MAGNITUDES, *(-value for value in _E2M1_MAGNITUDES))
#: The quantiles of a normal distribution that QLoRA defines, as float32 holds them.
NF4 = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


def _divide(numbers: torch.Tensor, constant: float) -> torch.Tensor:
    """A device may multiply by the reciprocal of a Python number, which rounds differently."""
    return numbers / numbers.new_full((), constant)


def _divisor(scales: torch.Tensor) -> torch.Tensor:
    return scales.float().masked_fill(scales == 0, 1).unsqueeze(-1)


def to_integers(values: torch.Tensor, bits: int, zero_point: int | str, kind: Scales) -> Fields:
    if kind.dtype not in FLOATS or kind.outer or not zero_point:
        raise ValueError("integer codes are rounded only around a zero point, with float scales")
    high, low, largest = values.amax(-1), values.amin(-1), (1 << bits) - 1
    if isinstance(zero_point, str):
        low = low.clamp_(max=0)
        scales = _divide(high.clamp_(min=0) - low, largest).to(kind.dtype)
    else:
        # The value of largest magnitude takes the lowest code, so that all codes are used.
        scales = _divide(torch.where(high > -low, high, low), -zero_point).to(kind.dtype)
    check_finite(scales)
    # The sign of a zero scale would depend on the order of a device's reductions.
    fields = {"scales": scales.masked_fill_(scales == 0, 0)}
    values.div_(divisor := _divisor(scales)).round_()
    if isinstance(zero_point, str):
        zeros = (-low.unsqueeze(-1) / divisor).round_().clamp_(0, largest)
        fields["zero_points"] = zeros.squeeze(-1).to(torch.uint8)
        values += zeros
    else:
        values += zero_point
    return {"codes": values.clamp_(0, largest).to(torch.uint8), **fields}


def to_codebook(
    values: torch.Tensor, codebook: Table, kind: Scales, peak: torch.Tensor | None
) -> Fields:
    """`peak` is the largest magnitude in the whole weight, if `kind` has an outer scale."""
    largest = max(map(abs, codebook)) if isinstance(codebook, tuple) else torch.finfo(codebook).max
    peaks = torch.maximum(values.amax(-1), -values.amin(-1)).abs_()
    check_finite(peaks)
    fields = _choose_scales(peaks, largest, kind, peak)
    divisor = _divisor(kind.decode(fields["scales"], fields.get("outer_scales"), values.shape[1]))
    if codebook == E2M1:
        codes = _nearest_e2m1(values.div_(divisor))
    elif isinstance(codebook, tuple):
        # bitsandbytes multiplies by the reciprocal, and this gives its codes.
        codes = _nearest(values.mul_(divisor.reciprocal().clamp_(max=1e38)), codebook)
    else:
        codes = values.div_(divisor).clamp_(-largest, largest).to(codebook).view(torch.uint8)
    return {"codes": codes, **fields}


def _choose_scales(
    peaks: torch.Tensor, largest: float, kind: Scales, peak: torch.Tensor | None
) -> Fields:
    if kind.dtype in FLOATS and kind.outer is None:
        return {"scales": _divide(peaks, largest).to(kind.dtype)}
    if kind.dtype == torch.float8_e8m0fnu and kind.outer is None:
        # A peak counts as the next power of two from 1.75 on, so little is lost to clipping.
        # With a scale above 2**125, a code could overflow float32.
        exponents = (peaks.view(torch.int32) + (1 << 21)) >> 23
        return {"scales": (exponents - int(math.log2(largest))).clamp_(0, 252).to(torch.uint8)}
    if kind.dtype not in FP8 or kind.outer is None or not kind.divides or peak is None:
        raise ValueError(f"there is no rule for rounding to {kind}")
    check_finite(peak, "it, or a weight that shares its outer scale, holds NaN or infinity")
    limit = torch.finfo(kind.dtype).max
    outer = peaks.new_full((), limit * largest) / peak.float().expand(len(peaks), 1)
    outer = outer.nan_to_num(posinf=1.0).to(kind.outer)
    scales = (_divide(peaks, largest) * outer).clamp_(max=limit).to(kind.dtype)
    return {"scales": scales.view(torch.uint8), "outer_scales": outer}


def _nearest(values: torch.Tensor, codebook: tuple[float, ...]) -> torch.Tensor:
    table, order = torch.tensor(codebook, dtype=values.dtype, device="cpu").sort(stable=True)
    ranks = torch.zeros_like(values, dtype=torch.uint8)
    # torch.bucketize searches for each value alone, and is several times slower for so few.
    for midpoint in ((table[:-1] + table[1:]) / 2).tolist():
        ranks += (values > midpoint).view(torch.uint8)
    if list(codebook) == sorted(codebook):
        return ranks
    return look_up(tuple(order.tolist()), ranks).to(torch.uint8)


def _nearest_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Steps are 0.5 up to 2, then 1 up to 4, then 2. A tie goes to the even code."""
    signs = (values < 0).view(torch.uint8) << 3
    sizes = values.abs_()
    coarse = torch.where(sizes < 4, sizes.round() + 2, (sizes / 2).round_() + 4)
    codes = torch.where(sizes < 2, (sizes * 2).round_(), coarse)
    return codes.clamp_(max=7).to(torch.uint8) | signs
