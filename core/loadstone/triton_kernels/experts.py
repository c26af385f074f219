"""The Triton kernels for a stack of matrices, whose inputs are sorted by matrix.

They read the stack as one tall weight. The host never learns how the tokens are divided: it
launches as many programs as any division could need, and each finds its own matrix and tokens.
"""

import torch
import triton
import triton.language as tl

from loadstone.triton_kernels.description import TILE_COLUMNS, Format, Weight
from loadstone.triton_kernels.tiles import decode_tile

# The tokens and the rows of a tile: with about a token a matrix, on tensor cores, and without them.
_MATVEC_TILE, _TENSOR_CORE_TILE, _FLOAT_TILE = (1, 8), (64, 32), (16, 16)


@triton.jit
def _start_of(ends, matrix):
    return tl.maximum(tl.load(ends + matrix - 1, matrix > 0, 0).to(tl.int32), 0)


@triton.jit
def _first_program(start, matrix, BATCH: tl.constexpr):
    """Each earlier matrix may have left one tile partly filled, unless a tile is one token."""
    return start // BATCH + matrix * (BATCH > 1)


@triton.jit
def _find_tokens(ends, matrices, batch, BATCH: tl.constexpr):
    """This program's matrix, its first token, and the end of that matrix's tokens.

    A program that is not needed starts at or after that end. Whatever `ends` holds, the matrix is
    in the stack, and the tokens are in the batch.
    """
    program = tl.program_id(0)
    low = program * 0
    high = low + matrices
    while high - low > 1:
        middle = (low + high) // 2
        is_before = _first_program(_start_of(ends, middle), middle, BATCH) <= program
        low, high = tl.where(is_before, middle, low), tl.where(is_before, high, middle)
    start = _start_of(ends, low)
    first = start + (program - _first_program(start, low, BATCH)) * BATCH
    return low, first, tl.minimum(tl.load(ends + low).to(tl.int32), batch)


@triton.jit
def _decode_rows(weight, matrix, row, rows, start, FORMAT: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile of one matrix, with zeros in place of the next one's rows."""
    in_stack = tl.where(row < rows, matrix * rows + row, weight.rows)
    return decode_tile(weight, in_stack, start, FORMAT, COLUMNS)


@triton.jit
def _dot(left, right, total, DTYPE: tl.constexpr):
    return tl.dot(left.to(DTYPE), right.to(DTYPE), total, input_precision="ieee")


@triton.jit(do_not_specialize=["matrices", "batch"])
def experts_kernel(
    inputs,
    outputs,
    ends,
    matrices,
    batch,
    rows,
    weight,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
    BATCH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Some tokens times some rows of their matrix. Tiles are multiplied in `DTYPE`."""
    matrix, first, end = _find_tokens(ends, matrices, batch, BATCH)
    if first < end:
        row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        token = (first + tl.arange(0, BATCH)[None, :]).to(tl.int64)
        total = tl.zeros((ROWS, COLUMNS if BATCH == 1 else BATCH), dtype=tl.float32)
        for start in range(0, weight.columns, COLUMNS):
            tile = _decode_rows(weight, matrix, row, rows, start, FORMAT, COLUMNS)
            if BATCH == 1:
                column = start + tl.arange(0, COLUMNS)[None, :]
            else:
                column = start + tl.arange(0, COLUMNS)[:, None]
            has_input = (token < end) & (column < weight.columns)
            right = tl.load(inputs + token * weight.columns + column, has_input, 0.0)
            if BATCH == 1:
                total += tile * right.to(tl.float32)
            else:
                total = _dot(tile, right, total, DTYPE)
        sums = tl.sum(total, axis=1, keep_dims=True) if BATCH == 1 else total
        mask = (token < end) & (row[:, None] < rows)
        tl.store(outputs + token * rows + row[:, None], sums.to(outputs.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["matrices", "batch"])
def experts_backward_kernel(
    inputs,
    outputs,
    ends,
    matrices,
    batch,
    rows,
    weight,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
    BATCH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Some tokens times some columns of their matrix."""
    matrix, first, end = _find_tokens(ends, matrices, batch, BATCH)
    if first < end:
        start = tl.program_id(1) * COLUMNS
        token = (first + tl.arange(0, BATCH)[:, None]).to(tl.int64)
        total = tl.zeros((BATCH, COLUMNS), dtype=tl.float32)
        for first_row in range(0, rows, ROWS):
            row = first_row + tl.arange(0, ROWS)
            has_input = (token < end) & (row[None, :] < rows)
            left = tl.load(inputs + token * rows + row[None, :], has_input, 0.0)
            tile = _decode_rows(weight, matrix, row, rows, start, FORMAT, COLUMNS)
            total = _dot(left, tile, total, DTYPE)
        column = start + tl.arange(0, COLUMNS)[None, :]
        mask = (token < end) & (column < weight.columns)
        tl.store(
            outputs + token * weight.columns + column, total.to(outputs.dtype.element_ty), mask
        )


def grouped_linear(
    inputs: torch.Tensor,
    ends: torch.Tensor,
    weight: Weight,
    constants: Format,
    transposed: bool,
    tensor_cores: bool,
) -> torch.Tensor:
    """`Packing.grouped_linear` in one launch. `weight` has the rows of every matrix."""
    batch, matrices = len(inputs), len(ends)
    rows = weight.rows // matrices
    halves = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16} if tensor_cores else {}
    dtype = halves.get(inputs.dtype, tl.float32)
    if transposed and batch <= matrices:
        tokens, tile_rows = _MATVEC_TILE
    else:
        tokens, tile_rows = _FLOAT_TILE if dtype == tl.float32 else _TENSOR_CORE_TILE
    width, step = (rows, tile_rows) if transposed else (weight.columns, TILE_COLUMNS)
    outputs = inputs.new_zeros(batch, width)
    grid = batch if tokens == 1 else batch // tokens + matrices, triton.cdiv(width, step)
    kernel = experts_kernel if transposed else experts_backward_kernel
    tensors = inputs.contiguous(), outputs, ends.contiguous()
    tile = dtype, tokens, tile_rows, TILE_COLUMNS
    kernel[grid](*tensors, matrices, batch, rows, weight, constants, *tile, num_stages=2)
    return outputs
