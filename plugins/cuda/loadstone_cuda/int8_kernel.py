"""The Triton kernel for ``inputs @ (codes * scales[:, None]).T``.

Codes are exact in every floating dtype, so they are cast in registers, multiplied on tensor cores
and summed in float32. Each row's scale is applied once, to the sum.
"""

import torch
import triton
import triton.language as tl

# This is the smallest dim that tl.dot takes.
_SMALL_BATCH = 16


# Triton reads a kernel's annotations, so only its constants have any.
@triton.jit(do_not_specialize=["batch"])  # type: ignore[untyped-decorator]
def _kernel(  # type: ignore[no-untyped-def]
    inputs,
    codes,
    scales,
    outputs,
    batch,
    rows,
    columns,
    TILE_BATCH: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
):
    # Programs that share codes are numbered together, so that they find them in the cache.
    tiles = tl.cdiv(batch, TILE_BATCH)
    token = (tl.program_id(0) % tiles) * TILE_BATCH + tl.arange(0, TILE_BATCH)
    row = (tl.program_id(0) // tiles) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = tl.arange(0, TILE_COLUMNS)
    has_token, has_row = token[:, None] < batch, row[None, :] < rows
    input_ptrs = inputs + token[:, None].to(tl.int64) * columns + column[None, :]
    code_ptrs = codes + row[None, :].to(tl.int64) * columns + column[:, None]

    total = tl.zeros((TILE_BATCH, TILE_ROWS), dtype=tl.float32)
    for start in range(0, columns, TILE_COLUMNS):
        has_column = column < columns - start
        left = tl.load(input_ptrs, mask=has_token & has_column[None, :], other=0.0)
        right = tl.load(code_ptrs, mask=has_row & has_column[:, None], other=0)
        # Without "ieee", float32 inputs would be rounded to TF32.
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
        input_ptrs += TILE_COLUMNS
        code_ptrs += TILE_COLUMNS

    total *= tl.load(scales + row[None, :], mask=has_row, other=0.0)
    output_ptrs = outputs + token[:, None].to(tl.int64) * rows + row[None, :]
    tl.store(output_ptrs, total.to(outputs.dtype.element_ty), mask=has_token & has_row)


def choose_tile(batch: int, itemsize: int) -> tuple[int, int, int]:
    """A tile's inputs, rows and columns. Three in flight fit in 64 KiB of shared memory."""
    if batch <= _SMALL_BATCH:
        # Decoding is bound by memory, and narrow tiles keep every multiprocessor reading.
        return _SMALL_BATCH, 32, 512 // itemsize
    return 64, 64, 128 // itemsize


def int8_matmul(inputs: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    (batch, columns), rows = inputs.shape, codes.shape[0]
    outputs = inputs.new_empty(batch, rows)
    tile = choose_tile(batch, inputs.dtype.itemsize)
    programs = triton.cdiv(batch, tile[0]) * triton.cdiv(rows, tile[1])
    tensors = inputs.contiguous(), codes.contiguous(), scales.contiguous(), outputs
    _kernel[(programs,)](*tensors, batch, rows, columns, *tile, num_warps=4, num_stages=3)
    return outputs
