"""The Triton kernels for one matrix, and the products that launch them."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from loadstone.triton_kernels.description import TILE_COLUMNS, Format, Weight
from loadstone.triton_kernels.tiles import decode_tile

#: The fused kernels decode the weight again for each tile of tokens. With more tokens than this,
#: it is dequantized once instead.
MAX_MATVEC_BATCH, MAX_MATMUL_BATCH = 4, 64
#: At most about this many values are dequantized at a time.
BLOCK_ELEMENTS = 1 << 24

# Few tokens are bound by memory, and narrow tiles keep every multiprocessor reading.
_MATVEC_ROWS, _TILE_ROWS, _TILE_BATCH = 8, 32, 32


@triton.jit
def matvec_kernel(
    inputs, outputs, weight, FORMAT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    """One token times some rows, in float32 and without tensor cores."""
    row, token = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    total = tl.zeros((ROWS, COLUMNS), dtype=tl.float32)
    for start in range(0, weight.columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        left = tl.load(inputs + token * weight.columns + column, column < weight.columns, 0.0)
        total += decode_tile(weight, row, start, FORMAT, COLUMNS) * left.to(tl.float32)[None, :]
    sums = tl.sum(total, axis=1).to(outputs.dtype.element_ty)
    tl.store(outputs + token * weight.rows + row, sums, row < weight.rows)


@triton.jit(do_not_specialize=["batch"])
def matmul_kernel(
    inputs,
    outputs,
    batch,
    weight,
    FORMAT: tl.constexpr,
    BATCH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Some tokens in half precision times some rows, on tensor cores that sum in float32."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    token = tl.program_id(1) * BATCH + tl.arange(0, BATCH)[None, :]
    total = tl.zeros((ROWS, BATCH), dtype=tl.float32)
    for start in range(0, weight.columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[:, None]
        mask = (token < batch) & (column < weight.columns)
        right = tl.load(inputs + token * weight.columns + column, mask, 0.0)
        total = tl.dot(
            decode_tile(weight, row, start, FORMAT, COLUMNS).to(right.dtype), right, total
        )
    mask = (token < batch) & (row[:, None] < weight.rows)
    tl.store(outputs + token * weight.rows + row[:, None], total.to(outputs.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["first_row", "first_tile", "rows"])
def dequantize_kernel(
    block,
    first_row,
    first_tile,
    rows,
    columns,
    weight,
    FORMAT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Fill a block of `rows` by `columns`, which starts at a row and at a tile of columns."""
    row, tile = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1)
    values = decode_tile(weight, first_row + row, (first_tile + tile) * COLUMNS, FORMAT, COLUMNS)
    column = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    targets = block + row[:, None].to(tl.int64) * columns + column
    tl.store(targets, values.to(block.dtype.element_ty), (row[:, None] < rows) & (column < columns))


def linear(
    inputs: torch.Tensor, weight: Weight, constants: Format, tensor_cores: bool
) -> torch.Tensor:
    """``inputs @ weight.T``."""
    batch, inputs = len(inputs), inputs.contiguous()
    outputs = inputs.new_empty(batch, weight.rows)
    if tensor_cores and inputs.dtype != torch.float32 and 1 < batch <= MAX_MATMUL_BATCH:
        grid = triton.cdiv(weight.rows, _TILE_ROWS), triton.cdiv(batch, _TILE_BATCH)
        tile = _TILE_BATCH, _TILE_ROWS, TILE_COLUMNS
        matmul_kernel[grid](inputs, outputs, batch, weight, constants, *tile, num_stages=2)
    elif batch <= MAX_MATVEC_BATCH:
        grid = triton.cdiv(weight.rows, _MATVEC_ROWS), batch
        matvec_kernel[grid](inputs, outputs, weight, constants, _MATVEC_ROWS, TILE_COLUMNS)
    else:
        for rows in _blocks(weight.rows, weight.columns):
            block = dequantize(weight, constants, rows, slice(0, weight.columns), inputs.dtype)
            # Autocast leaves a call with out= alone.
            torch.mm(inputs, block.T, out=outputs[:, rows])
            del block
    return outputs


def transposed_linear(inputs: torch.Tensor, weight: Weight, constants: Format) -> torch.Tensor:
    """``inputs @ weight``, in blocks of columns, so that no partial sum is stored or rounded."""
    outputs = inputs.new_empty(len(inputs), weight.columns)
    for columns in _blocks(weight.columns, weight.rows):
        block = dequantize(weight, constants, slice(0, weight.rows), columns, inputs.dtype)
        torch.mm(inputs, block, out=outputs[:, columns])
        del block
    return outputs


def _blocks(length: int, width: int) -> Iterator[slice]:
    step = max(1, BLOCK_ELEMENTS // (width * TILE_COLUMNS)) * TILE_COLUMNS
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def dequantize(
    weight: Weight, constants: Format, rows: slice, columns: slice, dtype: torch.dtype
) -> torch.Tensor:
    """A block of the weight, whose first column is a multiple of `TILE_COLUMNS`."""
    shape = rows.stop - rows.start, columns.stop - columns.start
    block = weight.packed.new_empty(shape, dtype=dtype)
    grid = triton.cdiv(shape[0], _TILE_ROWS), triton.cdiv(shape[1], TILE_COLUMNS)
    corner = rows.start, columns.start // TILE_COLUMNS
    dequantize_kernel[grid](block, *corner, *shape, weight, constants, _TILE_ROWS, TILE_COLUMNS)
    return block
