"""Rounding to encodings with minimums and outer scales."""

import math

import pytest
import torch

from loadstone import GroupedEncoding, Scales
from loadstone.lowbit.fitted_rounding import round_by_fitting
from loadstone.lowbit.grouped import fitted_form
from tests.lowbit.encodings import ENCODINGS, reference_values

NAMES = ["minimum", "q2_k", "q4_k", "q6_k"]
pytestmark = pytest.mark.parametrize("name", NAMES)


def normal(rows, columns):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)) / 20


def rounded(name, weight):
    encoding = ENCODINGS[name](weight.shape[1])
    return reference_values(encoding, encoding.encode(weight))


def by_extremes(name, weight):
    """The textbook's rounding, with scales and minimums that are exact."""
    encoding = ENCODINGS[name](weight.shape[1])
    parts = []
    for group in weight.double().split(encoding.group_size, 1):
        high, low = group.amax(1, keepdim=True), group.amin(1, keepdim=True)
        if encoding.minimums is None:
            high = torch.maximum(high, -low)
            low = -high
        step = (high - low) / ((1 << encoding.bits) - 1)
        parts.append(((group - low) / step).round() * step + low)
    return torch.cat(parts, 1)


@pytest.mark.parametrize("columns", [512, 300, 10])
def test_it_beats_exact_scales_from_the_extremes(name, columns):
    weight = normal(64, columns)
    before = weight.clone()
    assert (rounded(name, weight) - weight).norm() < (by_extremes(name, weight) - weight).norm()
    assert torch.equal(weight, before)


def test_the_fields_fit_their_packing(name):
    encoding, weight = ENCODINGS[name](300), normal(8, 300)
    fields, packing = encoding.encode(weight), encoding.canonical(8, 300)
    stored = {key: torch.empty(size, dtype=kind) for key, (size, kind) in packing.specs().items()}
    packing.write(stored, 0, fields)
    torch.testing.assert_close(packing.read(stored, 0, 8), fields, rtol=0, atol=0)
    if name == "q4_k":
        assert fields["scales"].max() == fields["minimums"].max() == 63


def test_the_fields_do_not_depend_on_threads_rows_or_strides(name):
    encoding, weight, threads = ENCODINGS[name](1024), normal(300, 1024), torch.get_num_threads()
    weight[5, ::2], weight[5, 1::2] = 0.0, -0.0
    whole = encoding.encode(weight)
    torch.set_num_threads(1 if threads > 1 else 2)
    try:
        parts = [encoding.encode(rows) for rows in weight.T.contiguous().T.split([1, 6, 293])]
    finally:
        torch.set_num_threads(threads)
    for key, field in whole.items():
        assert torch.equal(torch.cat([part[key] for part in parts]), field), key


@pytest.mark.parametrize(("start", "stop"), [(0, 384), (384, 768), (288, 320)])
def test_a_shard_has_the_values_of_the_whole(name, start, stop):
    encoding, weight = ENCODINGS[name](768), normal(8, 768)
    first, last = encoding.columns_to_read(start, stop, 768)
    kept = encoding.cut(encoding.encode(weight[:, first:last]), start - first, stop - first)
    values = encoding.starting_at(start).decode(kept)
    assert torch.equal(values, rounded(name, weight)[:, start:stop])


def test_zeros_stay_and_constants_are_close(name):
    weight = normal(5, 512)
    weight[0], weight[1, 64:128], weight[2], weight[3] = 0, 0, 0.3, -0.3
    weight[4, :128], weight[4, 128:256] = 0.3, -0.3
    values = rounded(name, weight)
    assert not values[0].any() and not values[1, 64:128].any()
    torch.testing.assert_close(values[2:4], weight[2:4], rtol=2**-10, atol=0)
    # Groups of opposite signs share an outer scale, and an int8 code reaches -128 but not 128.
    torch.testing.assert_close(values[4, :256], weight[4, :256], rtol=2**-7 + 2**-10, atol=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_values_of_one_sign_use_all_codes(name, sign):
    weight = sign * (normal(16, 512) + 0.3).abs()
    error, expected = ((f(name, weight) - weight).norm() for f in (rounded, by_extremes))
    assert error < expected


@pytest.mark.parametrize("factor", [2.0**-9, 2.0**20])
def test_small_and_large_values_lose_no_more(name, factor):
    weight = normal(16, 512) * factor / (8 if factor > 1 else 1)
    error, expected = ((f(name, weight) - weight).norm() for f in (rounded, by_extremes))
    assert error < expected


@pytest.mark.parametrize("factor", [1e-6, 1e-20, 1e-40])
def test_values_below_the_scales_range_do_not_grow(name, factor):
    weight = normal(16, 512) * factor
    assert (rounded(name, weight) - weight).double().norm() <= weight.double().norm()


@pytest.mark.parametrize(
    ("value", "message"),
    [(math.nan, "NaN"), (-math.inf, "infinity"), (1e12, "too large"), (-3e38, "too large")],
)
def test_what_cannot_be_held_is_refused(name, value, message):
    weight = normal(4, 512)
    weight[-1, -1] = value
    with pytest.raises(ValueError, match=message):
        rounded(name, weight)


def test_important_columns_lose_less(name):
    encoding, weight = ENCODINGS[name](512), normal(32, 512)
    importance = torch.ones(512).index_fill_(0, torch.arange(0, 512, 8), 100)
    fields = round_by_fitting(fitted_form(encoding), weight, importance)
    weighted = reference_values(encoding, fields)
    errors = [(each - weight)[:, ::8].norm() for each in (weighted, rounded(name, weight))]
    assert errors[0] < 0.9 * errors[1]


def test_float32_scales_serve_any_magnitude(name):
    bits, kind = ENCODINGS[name](64).bits, Scales(torch.float32)
    encoding, weight = GroupedEncoding("x", bits, None, kind, minimums=kind), normal(8, 75)
    for factor in (2.0**-90, 2.0**90):
        assert torch.equal(*(encoding.encode(w)["codes"] for w in (weight, weight * factor)))
