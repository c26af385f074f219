"""Undoing what a tool did when it replaced a model's layers with linear layers of its own."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import loadstone
from loadstone import CheckpointError, Step, StepContext
from loadstone.builtin.quantized.parts import read_small

if TYPE_CHECKING:
    import torch

_EXPERT = re.compile(r"(.*\.experts)\.\d+\.down_proj\.weight")


def restore_layers(method: str, *markers: str) -> Step:
    """A step for the layers that have a tensor whose name ends in one of the `markers`."""
    apply = functools.partial(_restore, markers)
    return Step("restore-layers", apply, stage="final", decodes=method)


def _restore(
    markers: tuple[str, ...], tensors: Mapping[str, torch.Tensor], context: StepContext
) -> Mapping[str, torch.Tensor]:
    if (model := context.model) is None:
        return tensors
    names, result = context.checkpoint, dict(tensors)
    layers = {name.removesuffix(end) for name in names for end in markers if name.endswith(end)}
    _transpose_conv1d(result, model, layers)
    _drop_zero_biases(result, model, layers)
    stack_experts(result, model)
    return result


def _transpose_conv1d(
    tensors: dict[str, torch.Tensor], model: torch.nn.Module, layers: set[str]
) -> None:
    """The tools store one row for each output, and a Conv1D has one for each input."""
    from transformers.pytorch_utils import Conv1D

    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    for path, module in model.named_modules():
        if isinstance(module, Conv1D) and (name := f"{path}.weight") in tensors:
            # The checkpoint's names may lack the base model's prefix, or have a wrapper's.
            ending = f".{path.removeprefix(prefix)}"
            if any(f".{layer}".endswith(ending) for layer in layers):
                tensors[name] = tensors[name].mT


def _drop_zero_biases(
    tensors: dict[str, torch.Tensor], model: torch.nn.Module, layers: set[str]
) -> None:
    """AutoGPTQ gives every layer a bias, which is zero if the layer had none."""
    spare = {f"{layer}.bias" for layer in layers} - model.state_dict(keep_vars=True).keys()
    for name, bias in read_small({name: tensors[name] for name in spare & tensors.keys()}).items():
        if not bias.any():
            del tensors[name]


def stack_experts(tensors: dict[str, torch.Tensor], model: torch.nn.Module) -> None:
    """auto-round and llm-compressor split stacked experts under these names, in any family."""
    import torch

    stacks = [module for module in model.modules() if hasattr(module, "is_concatenated")]
    # Llama 4's stacks are [experts, inputs, outputs], and have no attribute that says so.
    transposed = any(type(module).__name__ == "Llama4TextExperts" for module in model.modules())
    is_plain = all(each.is_concatenated and not each.is_transposed for each in stacks)
    if not transposed and not (stacks and is_plain):
        return
    counts = Counter(found[1] for name in tensors if (found := _EXPERT.fullmatch(name)))
    stacked = {}
    for path, count in counts.items():
        for key, kinds in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            names = [f"{path}.{at}.{kind}_proj.weight" for at in range(count) for kind in kinds]
            shapes = {tensors[name].shape if name in tensors else None for name in names}
            if len(shapes) == 1 and None not in shapes:
                rows = torch.cat([tensors.pop(name) for name in names])
                stack = rows.unflatten(0, (count, -1))
                stacked[f"{path}.{key}"] = stack.mT if transposed else stack
    if not stacked:
        return
    for name, tensor in loadstone.apply_transformers_conversions(stacked, model).items():
        if tensors.setdefault(name, tensor) is not tensor:
            raise CheckpointError(f"The checkpoint has {name} both stacked and expert by expert.")
