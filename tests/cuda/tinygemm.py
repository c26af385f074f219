"""PyTorch's CUDA int4 operators on the CPU, from the layout that aten's int4mm.cu documents.

A warp of 32 threads holds 8 rows by 16 columns, as the B operand of mma.m16n8k16: thread t has row
t // 4, and the columns 2 * (t % 4) + (0, 1, 8, 9). A word holds two such tiles, with its values
0, 2, 4, 6, 1, 3, 5, 7 from the lowest nibble up.
"""

import functools

import torch


@functools.cache
def _places(shape):
    """The row and the column of each nibble of a packed tensor."""
    tile, span, thread, word, nibble = torch.meshgrid(
        *map(torch.arange, (*shape, 8)), indexing="ij"
    )
    value = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])[nibble]
    first = 16 * (span * 2 * shape[3] + 2 * word + value // 4)
    return 8 * tile + thread // 4, first + 2 * (thread % 4) + torch.tensor([0, 1, 8, 9])[value % 4]


def convert(pairs, inner_tiles):
    assert (pairs.dtype, pairs.ndim, pairs.is_contiguous()) == (torch.uint8, 2, True)
    assert inner_tiles in (2, 4, 8) and pairs.shape[1] * 2 % (16 * inner_tiles) == 0
    codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten(1).long()
    shape = len(codes) // 8, codes.shape[1] // (16 * inner_tiles), 32, inner_tiles // 2
    return (codes[_places(shape)] << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


def weight_of(packed, group_size, scales_and_zeros):
    rows, columns = 8 * len(packed), packed.shape[1] * packed.shape[3] * 32
    assert (packed.dtype, packed.shape[2], packed.is_contiguous()) == (torch.int32, 32, True)
    assert group_size in (32, 64, 128, 256) and columns % group_size == 0
    assert scales_and_zeros.shape == (columns // group_size, rows, 2)
    assert (scales_and_zeros.dtype, scales_and_zeros.is_contiguous()) == (torch.bfloat16, True)
    codes = torch.empty(rows, columns, dtype=torch.long)
    codes[_places(packed.shape)] = (packed[..., None] >> torch.arange(0, 32, 4)) & 15
    scale, zero = scales_and_zeros.float().repeat_interleave(group_size, 0).permute(2, 1, 0)
    return (codes - 8) * scale + zero


def matmul(inputs, *weight):
    assert (inputs.dtype, inputs.ndim, inputs.is_contiguous()) == (torch.bfloat16, 2, True)
    assert inputs.data_ptr() % 4 == 0
    return (inputs.float() @ weight_of(*weight).bfloat16().float().T).bfloat16()
