"""The MXFP4 experts of gpt-oss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import loadstone
from loadstone import Step, StepContext
from loadstone.builtin.quantized.declared import Tensors
from loadstone.builtin.quantized.parts import packed_weight

if TYPE_CHECKING:
    import torch

_BLOCK_BYTES = 16


def _unpack(stored: Mapping[str, torch.Tensor], context: StepContext) -> Tensors:
    tensors, encoding = Tensors(stored, context), loadstone.GroupedEncoding.mxfp4()
    for name in tensors.stems("_blocks", "_scales"):
        blocks = tensors.take(f"{name}_blocks", ["uint8"], (None, None, None, _BLOCK_BYTES))
        scales = tensors.take(f"{name}_scales", ["uint8", "float8_e8m0fnu"], blocks.shape[:3])
        shape = *scales.shape[:2], scales.shape[2] * _BLOCK_BYTES * 2
        parts = {"packed": blocks.flatten(2), "scale": scales}
        weight = packed_weight(f"{tensors.where}: {name}", encoding, shape, parts)
        tensors.add(name, weight.mT)  # The model's stack is [experts, inputs, outputs].
    return tensors


STEPS = [Step("unpack-mxfp4", _unpack, stage="decode", decodes="mxfp4")]
