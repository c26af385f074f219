"""The Triton function that decodes a tile of the canonical packing, which every kernel shares.

Triton reads a function's annotations, so only its constants have any.
"""

import triton
import triton.language as tl


@triton.jit
def _load_bits(starts, place, mask, BITS: tl.constexpr, WIDTH: tl.constexpr):
    """Fields of `BITS` bits, lowest bits first, in rows of `WIDTH`-bit integers."""
    word, shift = place * BITS // WIDTH, (place * BITS % WIDTH).to(tl.uint32)
    values = tl.load(starts + word, mask=mask, other=0).to(tl.uint32) >> shift
    if WIDTH % BITS != 0:
        rest = tl.load(starts + word + 1, mask=mask & (shift + BITS > WIDTH), other=0)
        # A shift by the whole width is undefined. Where it would occur, `rest` is zero.
        values |= rest.to(tl.uint32) << ((WIDTH - shift) % WIDTH)
    return (values & ((1 << BITS) - 1)).to(tl.int32)


@triton.jit
def _load_codes(
    starts, has_row, start, columns, row_words, BITS: tl.constexpr, COLUMNS: tl.constexpr
):
    if 32 % BITS == 0:
        # No code crosses a word, so each word is loaded once and taken apart in registers.
        word = start // COLUMNS * (COLUMNS * BITS // 32) + tl.arange(0, COLUMNS * BITS // 32)
        mask = has_row & (word[None, :] < row_words)
        words = tl.load(starts + word[None, :], mask=mask, other=0)
        shifts = tl.arange(0, 32 // BITS) * BITS
        parts = (words[:, :, None] >> shifts[None, None, :]) & ((1 << BITS) - 1)
        codes = tl.reshape(parts, (starts.shape[0], COLUMNS))
    else:
        column = start + tl.arange(0, COLUMNS)[None, :]
        codes = _load_bits(starts, column, has_row & (column < columns), BITS, 32)
    return codes


@triton.jit
def _load_scales(
    inner,
    table,
    outer,
    row,
    group,
    mask,
    groups,
    outer_groups,
    SPAN: tl.constexpr,
    BITS: tl.constexpr,
    DIVIDES: tl.constexpr,
):
    """The scales, or the minimums, of some groups in float32."""
    if BITS == 8:
        stored = tl.load(inner + row * groups + group, mask=mask, other=0)
    else:
        stored = _load_bits(inner + row * ((groups * BITS + 7) // 8), group, mask, BITS, 8)
    if table is not None:
        values = tl.load(table + stored.to(tl.int32))
    else:
        values = stored.to(tl.float32)
    if outer is not None:
        if SPAN == 0:
            place = tl.zeros_like(group)
        else:
            place = group // SPAN
        factors = tl.load(outer + row * outer_groups + place, mask=mask, other=0).to(tl.float32)
        if DIVIDES:
            # Rows of padding are zero bytes throughout, and must decode to zero.
            values = tl.div_rn(values, tl.where(factors == 0, 1.0, factors))
        else:
            values *= factors
    return values


@triton.jit
def decode_tile(weight, row, start, FORMAT: tl.constexpr, COLUMNS: tl.constexpr):
    """The float32 values of some rows in `COLUMNS` columns. They are zero outside the weight.

    `start` is the first column, and a multiple of `COLUMNS`. The columns come in runs that lie
    within one group, so that a scale is loaded once for each run.
    """
    RUN: tl.constexpr = FORMAT.RUN
    has_row, row = row[:, None] < weight.rows, row[:, None].to(tl.int64)
    starts = weight.packed + row * weight.words
    codes = _load_codes(starts, has_row, start, weight.columns, weight.words, FORMAT.BITS, COLUMNS)
    if weight.codebook is not None:
        values = tl.load(weight.codebook + codes)
    else:
        values = codes.to(tl.float32)
    values = tl.reshape(values, (row.shape[0], COLUMNS // RUN, RUN))

    first = start + tl.arange(0, COLUMNS // RUN)[None, :] * RUN
    mask = has_row & (first < weight.columns)
    if weight.group_index is not None:
        group = tl.load(weight.group_index + first, mask=first < weight.columns, other=0)
    elif FORMAT.GROUP == 0:
        group = tl.zeros_like(first)
    else:
        group = (first + weight.offset) // FORMAT.GROUP

    if weight.zero_point is not None:
        zeros = tl.load(weight.zero_point + row * weight.groups + group, mask=mask, other=0)
        values -= zeros.to(tl.float32)[:, :, None]
    elif FORMAT.ZERO != 0:
        values -= FORMAT.ZERO
    values *= _load_scales(
        weight.scale,
        weight.scale_table,
        weight.outer_scale,
        row,
        group,
        mask,
        weight.groups,
        weight.outer_groups,
        FORMAT.SPAN,
        FORMAT.SCALE_BITS,
        FORMAT.SCALE_DIVIDES,
    )[:, :, None]
    if weight.minimum is not None:
        values += _load_scales(
            weight.minimum,
            weight.minimum_table,
            weight.outer_minimum,
            row,
            group,
            mask,
            weight.groups,
            weight.outer_groups,
            FORMAT.SPAN,
            FORMAT.MINIMUM_BITS,
            FORMAT.MINIMUM_DIVIDES,
        )[:, :, None]
    has_column = start + tl.arange(0, COLUMNS)[None, :] < weight.columns
    return tl.where(has_row & has_column, tl.reshape(values, (row.shape[0], COLUMNS)), 0.0)
