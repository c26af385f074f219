"""Which of a model's layers compute on the NPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import torch
from torch import nn

from loadstone import ModelChange, OptionError, Param, SymmetricInt
from loadstone_npu.intel import NPU_MARKER
from loadstone_npu.intel.dense import ELEMENT_TYPES, move_to_npu
from loadstone_npu.intel.training import refuse_backward


def plan_placement(
    model: nn.Module, params: Sequence[Param], simulated: bool, requested: bool
) -> ModelChange:
    """Low-bit layers get there through their packing; this moves the dense ones."""
    floating = [p.dtype for p in params if p.dtype.is_floating_point and not p.is_buffer]
    narrowest = min((dtype.itemsize for dtype in floating), default=0)
    low_bit = any(param.encoding for param in params)
    packed: list[nn.Module] = []
    dense: list[nn.Module] = []
    on_cpu = Counter[str]()
    for param in params:
        for module in _find_linear_layers(model, param):
            if reason := _find_cpu_reason(param, narrowest, low_bit):
                on_cpu[reason] += 1
            else:
                (packed if param.encoding else dense).append(module)
    notes = [f"Linear layers on the CPU: {count} {reason}." for reason, count in on_cpu.items()]
    if dense and not low_bit and torch.bfloat16 in floating:
        notes.append(
            "The NPU has no bfloat16, so each weight is converted on every call. "
            "dtype='float16' avoids that."
        )
    if not packed and not dense:
        message = f"{type(model).__name__} has no linear layer that the Intel NPU can run."
        if requested:
            raise OptionError(" ".join([message, *notes, "Pass device='cpu'."]))
        notes.insert(0, message)

    def apply(_: nn.Module) -> None:
        for module in dict.fromkeys(packed):
            module.register_forward_hook(refuse_backward)
            vars(module)[NPU_MARKER] = simulated
        for module in dense:
            move_to_npu(module, simulated)

    name = f"{len(packed) + len(dense)} linear layers in float16 on the Intel NPU"
    if simulated:
        name += " (simulated on the CPU)"
    return ModelChange(name, apply, stage="loaded", notes=notes)


def _find_linear_layers(model: nn.Module, param: Param) -> list[nn.Module]:
    """The layers that multiply by a parameter. A tied head goes under its embedding's name."""
    layers = [param.module] if param.input_dim is not None else []
    for name in param.tied:
        path, _, attribute = name.rpartition(".")
        module = model.get_submodule(path)
        if isinstance(module, nn.Linear) and attribute == "weight" and module not in layers:
            layers.append(module)
    return layers


def _find_cpu_reason(param: Param, narrowest: int, low_bit: bool) -> str | None:
    if param.encoding is not None:
        return None if isinstance(param.encoding, SymmetricInt) else f"in {param.encoding.name}"
    if len(param.shape) > 2:
        return "of stacked experts, which the NPU runs only in int4 or int8"
    if param.dtype.itemsize > narrowest or param.dtype not in ELEMENT_TYPES:
        return "that the model keeps in higher precision"
    if low_bit and param.dtype == torch.bfloat16:
        return "in bfloat16, which the NPU lacks. With dtype='float16' it runs them"
    return None
