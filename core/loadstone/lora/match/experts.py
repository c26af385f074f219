"""Adapters with a delta for each expert, as transformers 4 trained them, for stacked experts.

They are rewritten as the adapters on parameters that compute the same. peft has such a conversion
too, but it gives a fused gate and up projection one rank and one scale, whatever they had.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import CheckpointError, warn
from loadstone.lazy.tensor import lazy, node_of
from loadstone.lora.adapter import Adapter
from loadstone.lora.factors import Block, BlockStack
from loadstone.lora.initialisers import rewrites_base
from loadstone.lora.keys import DELTA_KEY, key_prefix
from loadstone.lora.match.config_names import TARGET_FILTERS
from loadstone.model import bridge
from loadstone.model.linear import input_dim

_EXPERT = re.compile(r"(?P<parent>.+)\.(?P<index>\d+)\.(?P<layer>[^.]+)")


class Factors(NamedTuple):
    """``A`` of shape (experts, rank, inputs), and ``B`` of shape (experts, outputs, rank)."""

    down: torch.Tensor
    up: torch.Tensor


@dataclass(frozen=True)
class _Delta:
    """The delta of one layer of one expert, whose outputs are part `place` of `fused` parts."""

    module: str
    expert: int
    place: int
    fused: int
    parts: Mapping[str, torch.Tensor]
    rank: int
    alpha: float


def stack_experts(
    adapter: Adapter, saved_config: Any, model: nn.Module
) -> tuple[Adapter, dict[str, Factors]]:
    """The adapter without its single experts and with their stacks as targets, and their factors.

    `saved_config` has the names of training, which single experts still have in `adapter`.
    """
    if adapter.method != "LORA" or not isinstance(model, PreTrainedModel):
        return adapter, {}
    prefix, present = key_prefix(adapter.config), dict(model.named_modules())
    keys: dict[str, dict[str, str]] = defaultdict(dict)
    for key in adapter.tensors:
        if delta := DELTA_KEY.fullmatch(key.removeprefix(prefix)):
            keys[delta["module"]]["bias" if delta["bias"] else delta["part"]] = key
    single = [f"{name}.weight" for name in keys if name not in present and _EXPERT.fullmatch(name)]
    stacks: dict[str, list[_Delta]] = defaultdict(list)
    shapes = {name: each.shape for name, each in model.named_parameters()}
    for name, route in (bridge.route_names(single, model) if single else {}).items():
        if route.converter is not None and len(shapes.get(route.target, ())) == 3:
            module, fused = name.removesuffix(".weight"), route.converter.source_patterns
            parts = {part: adapter.tensors[key] for part, key in keys[module].items()}
            rank = _setting(saved_config.rank_pattern, module, saved_config.r)
            alpha = _setting(saved_config.alpha_pattern, module, saved_config.lora_alpha)
            place = int(module.split(".")[-2]), fused.index(route.pattern), len(fused)
            stacks[route.target].append(_Delta(module, *place, parts, rank, alpha))
    if not stacks:
        return adapter, {}

    config = _for_parameters(adapter, set(stacks), set(keys), model)
    factors = {}
    for name, deltas in stacks.items():
        sizes = _sizes(model, name)
        _check(adapter, saved_config, deltas, sizes)
        rank, alpha, factors[name] = _stack(deltas, sizes, config.use_rslora)
        # The first key that matches counts. The parenthesis keeps this one first in a sorted file.
        key = f"({re.escape(name)})"
        config.rank_pattern = {key: rank} | config.rank_pattern
        config.alpha_pattern = {key: alpha} | config.alpha_pattern
    used = {key for each in stacks.values() for d in each for key in keys[d.module].values()}
    tensors = {key: tensor for key, tensor in adapter.tensors.items() if key not in used}
    return dataclasses.replace(adapter, config=config, tensors=tensors), factors


def _setting(patterns: Mapping[str, Any], module: str, default: Any) -> Any:
    from peft.utils.other import get_pattern_key

    return patterns.get(get_pattern_key(list(patterns), module), default)


def _sizes(model: nn.Module, name: str) -> tuple[int, int, int]:
    """The number of experts in a stack, and the outputs and inputs of each."""
    path, _, attribute = name.rpartition(".")
    count, rows, columns = model.get_parameter(name).shape
    is_transposed = input_dim(model.get_submodule(path), attribute) == 1
    return (count, columns, rows) if is_transposed else (count, rows, columns)


def _is_targeted(config: Any, module: str) -> bool:
    from peft.tuners.tuners_utils import check_target_module_exists

    found = config.target_modules and check_target_module_exists(config, module)
    return found is True or isinstance(found, re.Match)


def _check(
    adapter: Adapter, config: Any, deltas: Sequence[_Delta], sizes: tuple[int, int, int]
) -> None:
    count, outputs, inputs = sizes
    for each in deltas:
        needed = {"A": (each.rank, inputs), "B": (outputs // each.fused, each.rank)}
        found = {part: tuple(tensor.shape) for part, tensor in each.parts.items()}
        if found != needed or each.expert >= count:
            raise CheckpointError(
                f"{adapter.title} has {found} for {each.module}. This model and its config need "
                f"{needed}, for each of {count} experts."
            )
    modules = {each.module for each in deltas}
    for parent, _, layer in {tuple(module.rsplit(".", 2)) for module in modules}:
        for sibling in (f"{parent}.{index}.{layer}" for index in range(count)):
            if sibling not in modules and _is_targeted(config, sibling):
                raise CheckpointError(f"{adapter.title} lacks {sibling}.lora_A.")


def _stack(
    deltas: Sequence[_Delta], sizes: tuple[int, int, int], use_rslora: bool
) -> tuple[int, float, Factors]:
    """The rank, alpha and factors of a stack. Each fused part has ranks of its own.

    A stack has one scale, which is that of its first delta. ``B`` makes up for any other.
    """

    def divisor(rank: int) -> float:
        return math.sqrt(rank) if use_rslora else rank

    count, outputs, inputs = sizes
    scale = deltas[0].alpha / divisor(deltas[0].rank) or 1.0
    downs: list[list[Block]] = [[] for _ in range(count)]
    ups: list[list[Block]] = [[] for _ in range(count)]
    ranks = [0] * count
    for each in sorted(deltas, key=lambda each: each.place):
        start, row = ranks[each.expert], each.place * outputs // each.fused
        ratio = each.alpha / divisor(each.rank) / scale
        downs[each.expert].append(Block(node_of(each.parts["A"]), start, 0, 1.0))
        ups[each.expert].append(Block(node_of(each.parts["B"]), row, start, ratio))
        ranks[each.expert] += each.rank
    rank = max(ranks)
    down, up = BlockStack(downs, rank, inputs), BlockStack(ups, outputs, rank)
    return rank, scale * divisor(rank), Factors(lazy(down), lazy(up))


def _for_parameters(
    adapter: Adapter, stacks: set[str], with_tensors: set[str], model: nn.Module
) -> Any:
    """A config that names the stacks and routers as parameters, and each other target in full."""
    config = copy.deepcopy(adapter.config)
    for option, is_set in {
        "use_dora": config.use_dora,
        "lora_bias": config.lora_bias,
        f"init_lora_weights={config.init_lora_weights!r}": rewrites_base(config),
    }.items():
        if is_set:
            raise CheckpointError(
                f"{adapter.title} has {option} on single experts, which stacked experts cannot "
                "take. Merge it with peft under the transformers that it was trained with."
            )
    if config.lora_dropout and adapter.trains:
        warn(f"peft has no dropout on stacked experts, so {adapter.label} trains without it.")
    modules, parameters = set(), set(stacks)
    for name, module in model.named_modules():
        weight = module._parameters.get("weight")
        if weight is not None and (name in with_tensors or _is_targeted(config, name)):
            if isinstance(module, nn.Linear | nn.Embedding) or weight.ndim != 2:
                modules.add(name)
            else:  # A router was a linear layer.
                parameters.add(f"{name}.weight")
    config.target_modules, config.lora_dropout = modules, 0.0
    named = _shorten(parameters, model).union(config.target_parameters or ())
    config.target_parameters = sorted(named)
    for name in TARGET_FILTERS:
        setattr(config, name, None)
    config.rank_pattern = _keep_matching(config.rank_pattern, modules, parameters - stacks)
    config.alpha_pattern = _keep_matching(config.alpha_pattern, modules, parameters - stacks)
    return config


def _shorten(parameters: set[str], model: nn.Module) -> set[str]:
    """peft's own short names where they select the same, as it compares those of two adapters."""
    names = [name for name, _ in model.named_parameters()]
    short: dict[str, set[str]] = defaultdict(set)
    for name in parameters:
        short[".".join(name.split(".")[-2 if name.endswith(".weight") else -1 :])].add(name)
    return {
        each
        for suffix, full in short.items()
        for each in ([suffix] if full == {n for n in names if n.endswith(f".{suffix}")} else full)
    }


def _keep_matching(
    patterns: Mapping[str, Any], modules: set[str], routers: set[str]
) -> dict[str, Any]:
    """The same values under the full name of each target, so that none can match a stack."""
    names = {name: name for name in modules} | {n: n.removesuffix(".weight") for n in routers}
    found = {name: _setting(patterns, names[name], None) for name in sorted(names)}
    return {f"^{re.escape(name)}": value for name, value in found.items() if value is not None}
