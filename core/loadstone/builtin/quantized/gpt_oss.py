"""The MXFP4 experts of gpt-oss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import loadstone
from loadstone import CheckpointError, Step, StepContext
from loadstone.builtin.quantized.parts import packed_weight

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]

_BLOCK_BYTES = 16


def _unpack(tensors: Tensors, context: StepContext) -> Tensors:
    import torch

    where, result = context.checkpoint.name, dict(tensors)
    parts = (name for name in tensors if name.endswith(("_blocks", "_scales")))
    for name in dict.fromkeys(part.rpartition("_")[0] for part in parts):
        for part in (f"{name}_blocks", f"{name}_scales"):
            if part not in tensors:
                raise CheckpointError(f"{where} lacks {part}, a part of a low-bit weight.")
        if name in tensors:
            raise CheckpointError(f"{where} has both {name} and {name}_blocks. Keep only one.")
        blocks, scales = result.pop(f"{name}_blocks"), result.pop(f"{name}_scales")
        are_bytes = blocks.dtype == torch.uint8 and scales.dtype in (
            torch.uint8,
            torch.float8_e8m0fnu,
        )
        if not are_bytes or scales.ndim != 3 or blocks.shape != (*scales.shape, _BLOCK_BYTES):
            raise CheckpointError(
                f"{where}: {name}_blocks is {blocks.dtype} {list(blocks.shape)} and {name}_scales "
                f"is {scales.dtype} {list(scales.shape)}. MXFP4 experts are the bytes [experts, "
                f"outputs, blocks, {_BLOCK_BYTES}], with one more byte for each block."
            )
        shape = *scales.shape[:2], scales.shape[2] * _BLOCK_BYTES * 2
        stored = {"packed": blocks.flatten(2), "scale": scales}
        weight = packed_weight(f"{where}: {name}", loadstone.GroupedEncoding.mxfp4(), shape, stored)
        result[name] = weight.mT  # The model's stack is [experts, inputs, outputs].
    return result


STEPS = [Step("unpack-mxfp4", _unpack, stage="decode", decodes="mxfp4")]
