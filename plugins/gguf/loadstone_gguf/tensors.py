"""A tensor of a GGUF file as a lazy tensor."""

from __future__ import annotations

import functools

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from loadstone import CheckpointError, LazyTensor, SymmetricInt, decode_blocks
from loadstone_gguf.header import TensorInfo

_DENSE_DTYPES = {
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F64: torch.float64,
    GGMLQuantizationType.I8: torch.int8,
    GGMLQuantizationType.I16: torch.int16,
    GGMLQuantizationType.I32: torch.int32,
    GGMLQuantizationType.I64: torch.int64,
}
_Q4_0 = SymmetricInt(4, 32, torch.float16)
# The library makes several working copies, which at this size stay in the cache.
_CHUNK_VALUES = 1 << 18


def make_lazy_tensor(info: TensorInfo) -> LazyTensor:
    file, name, kind = info.file, info.name, info.kind
    if kind in _DENSE_DTYPES:
        return LazyTensor.from_file(file, info.offset, info.shape, _DENSE_DTYPES[kind], name=name)
    blocks = LazyTensor.from_file(file, info.offset, info.blocks_shape, torch.uint8, name=name)
    if kind == GGMLQuantizationType.Q4_0 and len(info.shape) > 1:
        codes, scales = decode_blocks(blocks, _unpack_q4_0, kind=kind.name)
        fields = {"codes": codes, "scales": scales}
        return LazyTensor.from_encoded(_Q4_0, fields, info.shape, torch.float32)
    try:
        return decode_blocks(blocks, functools.partial(_dequantize_blocks, kind), kind=kind.name)[0]
    except NotImplementedError:
        raise CheckpointError(
            f"{file.name}: tensor {name!r} is {kind.name}, which the installed gguf library cannot "
            "dequantize. Upgrade it, or use a file of another quantization."
        ) from None


def _unpack_q4_0(blocks: torch.Tensor) -> list[torch.Tensor]:
    """Split Q4_0 blocks into codes and scales.

    After its float16 scale, a block has codes 0 to 15 in the low nibbles and 16 to 31 in the high.
    """
    scales = blocks[:, :2].clone(memory_format=torch.contiguous_format).view(torch.float16)
    pairs = blocks[:, 2:].clone(memory_format=torch.contiguous_format).view(torch.int64)
    # This works on eight bytes at a time, since torch is slow over so short a last dim.
    codes = torch.cat([pairs, pairs >> 4], 1).bitwise_and_(0x0F0F0F0F0F0F0F0F)
    return [codes.view(torch.int8).sub_(8), scales]


def _dequantize_blocks(kind: GGMLQuantizationType, blocks: torch.Tensor) -> list[torch.Tensor]:
    size = GGML_QUANT_SIZES[kind][0]
    values = torch.empty(len(blocks), size, dtype=torch.float32, device="cpu")
    source, target, step = blocks.contiguous().numpy(), values.numpy(), _CHUNK_VALUES // size
    with np.errstate(all="ignore"):  # `loadstone verify` is what reports NaNs.
        for start in range(0, len(blocks), step):
            # The blocks go in as one row, because the library loops in Python over every 16 rows.
            row = source[start : start + step].reshape(1, -1)
            target[start : start + step] = dequantize(row, kind).reshape(-1, size)
    return [values]
