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
from loadstone.lora.initialisers import FROM_WEIGHTS, rewrites_base
from loadstone.lora.match.targets import LoraTarget, MatchedAdapter


def must_be_plain(matched: MatchedAdapter, matches: Sequence[MatchedAdapter]) -> bool:
    adapter = matched.adapter
    return rewrites_base(adapter.config) and (len(matches) > 1 or adapter.weight != 1)


def can_be_plain(matched: MatchedAdapter) -> bool:
    """An adapter that trains cannot be, since the half that stands for the base would train too."""
    adapter = matched.adapter
    return (
        str(adapter.config.init_lora_weights).lower().startswith(FROM_WEIGHTS)
        and not (adapter.trains or matched.target_parameters)
        and all({"A", "B"} <= set(matched.deltas.get(name, ())) for name in matched.targets)
    )


def to_plain(matched: MatchedAdapter, model: nn.Module) -> Adapter:
    """The equivalent LoRA of twice the rank. `model` must have its weights, and no adapter yet."""
    adapter, doubled = matched.adapter, {}
    for name, target in matched.targets.items():
        assert target is not None
        parts, layer = matched.deltas[name], model.get_submodule(name)
        down, up = (as_lazy(parts[part]).read().float() for part in "AB")
        if isinstance(layer, nn.Embedding):  # peft gives it the ordinary initial values.
            initial_down, initial_up = torch.zeros_like(down), torch.zeros_like(up)
        else:
            initial_down, initial_up = _initial_factors(layer, adapter.config, target)
        doubled[id(parts["A"])] = torch.cat([down, initial_down])
        doubled[id(parts["B"])] = torch.cat([up, -initial_up], dim=1)
    config = copy.deepcopy(adapter.config)
    factor = 2**0.5 if config.use_rslora else 2
    config.init_lora_weights, config.r = True, 2 * config.r
    config.lora_alpha *= factor
    config.rank_pattern = {key: 2 * rank for key, rank in config.rank_pattern.items()}
    config.alpha_pattern = {key: factor * alpha for key, alpha in config.alpha_pattern.items()}
    tensors = {key: doubled.get(id(tensor), tensor) for key, tensor in adapter.tensors.items()}
    return dataclasses.replace(adapter, config=config, tensors=tensors)


def _initial_factors(
    layer: nn.Module, config: Any, target: LoraTarget
) -> tuple[torch.Tensor, torch.Tensor]:
    """peft's own initial values, from a copy of one layer."""
    import peft

    layer_config = peft.LoraConfig(
        r=target.rank,
        lora_alpha=target.scaling * target.rank,  # type: ignore[arg-type]
        target_modules=["0"],
        init_lora_weights=config.init_lora_weights,
        fan_in_fan_out=config.fan_in_fan_out,
    )
    model: Any = peft.inject_adapter_in_model(layer_config, nn.Sequential(copy.deepcopy(layer)))
    down, up = (each["default"].weight.detach() for each in (model[0].lora_A, model[0].lora_B))
    return down.float().cpu(), up.float().cpu()
