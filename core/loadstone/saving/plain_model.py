"""Views of a model as it was before it was wrapped, sharded or quantized.

A view shares its tensors with the model, which is left as it is.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.lora.keys import WRAPPER_ATTRIBUTES
from loadstone.lowbit.module import LowBit
from loadstone.model.holding import recorded_holding
from loadstone.model.slots import tied_slots


def is_fsdp_module(module: nn.Module) -> bool:
    """Whether ``fully_shard`` gave it a subclass. Comparing the name spares a slow import."""
    return type(module).__bases__[0].__name__ == "FSDPModule"


def unwrap_model(model: nn.Module) -> nn.Module:
    """The model without the wrappers that compile it, replicate it or checkpoint activations."""
    inner = None if isinstance(model, PreTrainedModel) else model._modules.get("module")
    if inner is not None and len(tied_slots(model)) == len(tied_slots(inner)):
        return unwrap_model(inner)
    return _unwrap_modules(model)


def _unwrap_modules(module: nn.Module) -> nn.Module:
    replicates = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for name in ("module",) if replicates else WRAPPER_ATTRIBUTES:
        if (inner := module._modules.get(name)) is not None:
            return _unwrap_modules(inner)
    children = {n: c if c is None else _unwrap_modules(c) for n, c in module._modules.items()}
    if all(child is module._modules[name] for name, child in children.items()):
        return module
    return _shallow_copy(module, type(module), _modules=children)


def dense_view(module: nn.Module) -> nn.Module:
    """The model with a full, dense parameter on the meta device for each low-bit or sharded one.

    transformers' conversions look parameters up by their dense names.
    """
    children = {n: c if c is None else dense_view(c) for n, c in module._modules.items()}
    parameters = dict(module._parameters)
    low_bit_shapes = {}
    if isinstance(module, LowBit):
        parameters = {n: p for n, p in parameters.items() if module.weight_of(n) is None}
        low_bit_shapes = {name: tuple(getattr(module, name).shape) for name in module._held}
    shapes = {name: tuple(p.shape) for name, p in parameters.items() if p is not None}
    for name, shape in (shapes | low_bit_shapes).items():
        full_shape = recorded_holding(module, name, shape).shape
        if full_shape != shape or name in low_bit_shapes:
            empty = torch.empty(full_shape, dtype=getattr(module, name).dtype, device="meta")
            parameters[name] = nn.Parameter(empty, requires_grad=False)
    return _shallow_copy(module, original_class(module), _modules=children, _parameters=parameters)


def original_class(module: nn.Module) -> type[nn.Module]:
    """The name of the subclass that ``fully_shard`` makes must not reach a saved config."""
    if isinstance(module, LowBit):
        return module._dense_class
    return type(module).__bases__[1] if is_fsdp_module(module) else type(module)


def _shallow_copy(module: nn.Module, cls: type[nn.Module], **attributes: Any) -> nn.Module:
    copy = object.__new__(cls)
    vars(copy).update(vars(module), **attributes)
    return copy
