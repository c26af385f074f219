"""Hooks with which ``load_state_dict`` takes the tensors of a saved folder.

``Trainer`` puts a checkpoint back that way, with ``strict=False``. Pickled models name
`_convert_names`, which must keep its name and stay in this module.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.lowbit.module import LowBit
from loadstone.model import bridge
from loadstone.model.conversions import apply_transformers_conversions
from loadstone.model.holding import Holding, holding, is_dtensor, is_sharded, local_shard


def accept_saved_tensors(model: nn.Module) -> None:
    """Let a model take full tensors if it is sharded, and the names that it is saved under."""
    if isinstance(model, PreTrainedModel):
        _register_once(model, _convert_names)
    for module in model.modules():
        if is_sharded(module) or any(map(is_dtensor, module._parameters.values())):
            _register_once(module, _cut_full_tensors)


def _register_once(module: nn.Module, hook: Callable[..., None]) -> None:
    registered = module._load_state_dict_pre_hooks.values()
    if not any(getattr(each, "hook", None) is hook for each in registered):
        module.register_load_state_dict_pre_hook(hook)


def _convert_names(model: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """Stacked experts, for example, are saved one by one, and would be skipped as unexpected."""
    if prefix or any(isinstance(module, LowBit) for module in model.modules()):
        return
    tensors = itertools.chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    own = {name for name, _ in tensors}
    unknown = {k: v for k, v in state_dict.items() if k not in own and torch.is_tensor(v)}
    missing = own - state_dict.keys()
    routes = bridge.route_names(unknown, model) if unknown and missing else {}
    wanted = {name: state_dict.pop(name) for name in routes if routes[name].target in missing}
    if wanted:
        state_dict.update(apply_transformers_conversions(wanted, model))


def _cut_full_tensors(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, tensor in itertools.chain(module._parameters.items(), module._buffers.items()):
        given = state_dict.get(prefix + name)
        if tensor is None or not torch.is_tensor(given) or is_dtensor(given):
            continue
        held = holding(module, name)
        if given.shape == held.shape and (is_dtensor(tensor) or held != Holding.of(held.shape)):
            state_dict[prefix + name] = _cut(given, held, tensor)


@torch.no_grad()
def _cut(full: torch.Tensor, held: Holding, like: torch.Tensor) -> torch.Tensor:
    shard = torch.zeros_like(like)  # Padding is in no piece.
    values, _ = local_shard(shard)
    for local, region in held.pieces:
        values[local.slices] = full[region.slices]
    return shard
