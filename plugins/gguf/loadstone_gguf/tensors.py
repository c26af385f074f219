"""The tensors of a GGUF file as lazy tensors."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize

from loadstone import CheckpointError, LazyTensor, decode_blocks
from loadstone_gguf.blocks import BLOCK_TYPES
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
# The library makes several working copies, which at this size stay in the cache.
_CHUNK_VALUES = 1 << 18


def make_lazy_tensors(infos: Mapping[str, TensorInfo]) -> dict[str, LazyTensor]:
    """An NVFP4 weight takes in the tensor that scales it as a whole."""
    tensors = {}
    used = set()
    for name, info in infos.items():
        stem, scale = name.removesuffix(".weight"), None
        if info.kind == GGMLQuantizationType.NVFP4 and len(info.shape) > 1:
            scale = infos.get(f"{stem}.scale")
        if scale is not None:
            used.add(scale.name)
        tensors[name] = make_lazy_tensor(info, scale)
    return {name: tensor for name, tensor in tensors.items() if name not in used}


def make_lazy_tensor(info: TensorInfo, scale: TensorInfo | None = None) -> LazyTensor:
    file, name, kind = info.file, info.name, info.kind
    if kind in _DENSE_DTYPES:
        return LazyTensor.from_file(file, info.offset, info.shape, _DENSE_DTYPES[kind], name=name)
    blocks = LazyTensor.from_file(file, info.offset, info.blocks_shape, torch.uint8, name=name)
    if kind in BLOCK_TYPES and len(info.shape) > 1:
        return _keep_packed(info, blocks, scale)
    try:
        return decode_blocks(blocks, functools.partial(_dequantize_blocks, kind), kind=kind.name)[0]
    except NotImplementedError:
        raise CheckpointError(
            f"{file.name}: tensor {name!r} is {kind.name}, which the installed gguf library cannot "
            "dequantize. Upgrade it, or use a file of another quantization."
        ) from None


def _keep_packed(info: TensorInfo, blocks: LazyTensor, scale: TensorInfo | None) -> LazyTensor:
    block_type = BLOCK_TYPES[info.kind]
    stored: dict[str, torch.Tensor] = {}
    if info.kind == GGMLQuantizationType.NVFP4:
        stored["outer_scale"] = _outer_scales(info, scale)
    keys = [key for key in block_type.encoding.canonical(1, 1).specs() if key not in stored]

    def decode(data: torch.Tensor) -> list[torch.Tensor]:
        parts = block_type.to_canonical(data)
        return [parts[key] for key in keys]

    stored.update(zip(keys, decode_blocks(blocks, decode, kind=info.kind.name), strict=True))
    return LazyTensor.from_canonical(block_type.encoding, stored, info.shape, torch.float32)


def _outer_scales(info: TensorInfo, scale: TensorInfo | None) -> torch.Tensor:
    """The bytes of a weight's scale, or of each expert's, repeated for every row."""
    *stack, rows, _ = info.shape
    if scale is None:
        values = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    elif scale.shape == (tuple(stack) or (1,)) and scale.kind == GGMLQuantizationType.F32:
        values = make_lazy_tensor(scale).reshape(*stack, 1, 1)
    else:
        raise CheckpointError(
            f"{info.file.name} is damaged: {scale.name} should hold one F32 number for each matrix "
            f"of {info.name}, and is {scale.kind.name} of the shape {list(scale.shape)}."
        )
    return values.view(torch.uint8).expand(*stack, rows, 4)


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
