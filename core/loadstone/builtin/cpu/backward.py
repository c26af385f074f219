"""The product of a backward pass: native code dequantizes some rows, and torch multiplies them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType

import torch

from loadstone.builtin.cpu.described import stored_addresses
from loadstone.builtin.cpu.description import parse
from loadstone.builtin.cpu.extensions import import_extension, is_plain_call

# This many dequantized weights stay in the processor's cache.
_BLOCK_ELEMENTS = 1 << 20


@functools.cache
def _module() -> ModuleType | None:
    return import_extension("_grouped")


def transposed_linear(
    inputs: torch.Tensor, tensors: Sequence[torch.Tensor], description: str
) -> torch.Tensor | None:
    module, weight, rows = _module(), parse(description), len(tensors[0])
    is_plain = is_plain_call([inputs, *tensors]) and inputs.dtype != torch.float64
    if module is None or not is_plain or weight.table_bytes or not weight.columns:
        return None
    if inputs.requires_grad and torch.is_grad_enabled():  # Autograd would keep the reused block.
        return None
    tensors = [each.contiguous() for each in tensors]
    addresses = stored_addresses(tensors, description, rows, weight.columns)
    step = max(1, _BLOCK_ELEMENTS // weight.columns)
    block = inputs.new_empty((min(step, rows), weight.columns), dtype=torch.float32)
    outputs = block.new_zeros((len(inputs), weight.columns))
    for start in range(0, rows, step):
        count, threads = min(step, rows - start), torch.get_num_threads()
        module.dequantize_rows(
            weight.struct, rows, start, count, block.data_ptr(), threads, *addresses
        )
        outputs.addmm_(inputs[:, start : start + count].float(), block[:count])
    return outputs
