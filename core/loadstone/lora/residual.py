"""Adapters such as PiSSA, whose initial delta is taken out of the base.

Such an adapter computes ``W - B0 A0 + B A``. That is also a plain LoRA of twice the rank, which
leaves the base as it is for any other adapter.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from loadstone.lazy.tensor import as_lazy
from loadstone.lora.adapter import Adapter
from loadstone.lora.tensors import Read

_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
# These read the base's weights, and leave them as they are.
_READING_INITS = ("mica", "nora")
# These find the initial delta from the weights alone. The others need data, or round the base.
_FROM_WEIGHTS = ("pissa", "olora")


def _init(adapter: Adapter) -> Any:
    return getattr(adapter.config, "init_lora_weights", True)


def changes_base(adapter: Adapter) -> bool:
    """Whether peft needs to set the adapter up in a dense base that it may write to."""
    return _init(adapter) not in _PLAIN_INITS


def rewrites_base(config: Any) -> bool:
    """Whether peft does write to it."""
    init = getattr(config, "init_lora_weights", True)
    return init not in _PLAIN_INITS and str(init).lower() not in _READING_INITS


def must_be_plain(read: Read, reads: Sequence[Read]) -> bool:
    return rewrites_base(read.adapter.config) and (len(reads) > 1 or read.adapter.weight != 1)


def can_be_plain(read: Read) -> bool:
    """One that is to be trained cannot: the half that stands for the base would train too."""
    adapter = read.adapter
    return (
        str(_init(adapter)).lower().startswith(_FROM_WEIGHTS)
        and not (adapter.trainable or adapter.was_training or read.survey.parameters)
        and all({"A", "B"} <= set(read.found.deltas.get(name, ())) for name in read.survey.targets)
    )


def as_plain(read: Read, model: nn.Module) -> Adapter:
    """`model` has its weights, and no adapter yet."""
    adapter, halves = read.adapter, {}
    for name, target in read.survey.targets.items():
        assert target is not None
        parts, layer = read.found.deltas[name], model.get_submodule(name)
        down, up = (as_lazy(parts[part]).read().float() for part in "AB")
        if isinstance(layer, nn.Embedding):  # peft gives it the ordinary initial values.
            first_down, first_up = torch.zeros_like(down), torch.zeros_like(up)
        else:
            first_down, first_up = _initial(layer, adapter.config, target.rank, target.scaling)
        halves[id(parts["A"])] = torch.cat([down, first_down])
        halves[id(parts["B"])] = torch.cat([up, -first_up], dim=1)
    config = copy.deepcopy(adapter.config)
    factor = 2**0.5 if config.use_rslora else 2
    config.init_lora_weights, config.r = True, 2 * config.r
    config.lora_alpha *= factor
    config.rank_pattern = {key: 2 * rank for key, rank in config.rank_pattern.items()}
    config.alpha_pattern = {key: factor * alpha for key, alpha in config.alpha_pattern.items()}
    tensors = {key: halves.get(id(tensor), tensor) for key, tensor in adapter.tensors.items()}
    return dataclasses.replace(adapter, config=config, tensors=tensors)


def _initial(
    layer: nn.Module, config: Any, rank: int, scaling: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """peft's own initial values, from a copy of one layer."""
    import peft

    alone = peft.LoraConfig(
        r=rank,
        lora_alpha=scaling * rank,  # type: ignore[arg-type]
        target_modules=["0"],
        init_lora_weights=config.init_lora_weights,
        fan_in_fan_out=config.fan_in_fan_out,
    )
    twin: Any = peft.inject_adapter_in_model(alone, nn.Sequential(copy.deepcopy(layer)))
    down, up = (each["default"].weight.detach() for each in (twin[0].lora_A, twin[0].lora_B))
    return down.float().cpu(), up.float().cpu()
