"""Keeping the ranks of one model in step: the same inputs, and the same random numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves

from loadstone import OptionError, RankError
from loadstone_tp.running.collectives import Ranks

_MULTIPLIER, _MODULUS = 6364136223846793005, 1 << 63


def _generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cpu":
        return [torch.default_generator]
    runtime = torch.get_device_module(device)
    index = runtime.current_device() if device.index is None else device.index
    return [torch.default_generator, runtime.default_generators[index]]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def realign_randomness(device: torch.device) -> None:
    """After dropout on parts of different sizes, bring the ranks' generators together again.

    The new seed comes from the old one, which all ranks share and checkpointing replays.
    """
    generator = _generators(device)[-1]
    generator.manual_seed((generator.initial_seed() * _MULTIPLIER + 1) % _MODULUS)


def _share_randomness(ranks: Ranks) -> None:
    for generator in _generators(ranks.device):
        state = generator.get_state().to(ranks.device)
        dist.broadcast(state, group=ranks.group, group_src=0)
        generator.set_state(state.cpu())


def _check_inputs(inputs: Any, ranks: Ranks) -> None:
    """Ranks with different batches would add up parts of different sentences, and say nothing."""
    facts: list[object] = []
    for leaf in tree_leaves(inputs):
        if isinstance(leaf, torch.Tensor):
            facts.append(tuple(leaf.shape))
            if not (leaf.is_floating_point() or leaf.is_complex()):
                places = torch.arange(1, leaf.numel() + 1, device=leaf.device)
                facts.append(int((leaf.flatten() * places).sum()))
            else:
                facts.append(float(leaf.detach().abs().nan_to_num().float().sum()))
    own = sum(map(hash, facts)) % (1 << 62)
    extremes = ranks.reduce_(torch.tensor([own, -own], device=ranks.device), dist.ReduceOp.MAX)
    if int(extremes.sum()):
        raise RankError(
            "The ranks of a tensor-parallel model were given different inputs. Each must get the "
            "same batch: seed their samplers alike, and do not divide the data among them."
        )


def keep_in_step(model: Any, ranks: Ranks, check_unchanged: Callable[[], None]) -> None:
    """Checks cost a collective, so in inference only the first pass and `generate` make them."""
    forward, checked = model.forward, False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def synchronise(inputs: Any, random: bool) -> None:
        nonlocal checked
        check_unchanged()
        _check_inputs(inputs, ranks)
        if random:
            _share_randomness(ranks)
        checked = True

    # Not hooks: peft calls `forward` directly.
    @functools.wraps(forward)
    def checked_forward(*args: Any, **kwargs: Any) -> Any:
        if model.training or not (checked or torch.compiler.is_compiling()):
            synchronise((args, kwargs), model.training)
        return forward(*args, **kwargs)

    vars(model)["forward"] = checked_forward
    if (generate := getattr(model, "generate", None)) is None or isinstance(generate, nn.Module):
        return

    @functools.wraps(generate)
    def checked_generate(*args: Any, **kwargs: Any) -> Any:
        settings = kwargs.get("generation_config") or getattr(model, "generation_config", None)
        if kwargs.get("max_time", getattr(settings, "max_time", None)) is not None:
            raise OptionError(
                "With max_time, ranks would stop at different tokens. Use max_new_tokens."
            )
        synchronise((args, kwargs), random=True)
        return generate(*args, **kwargs)

    vars(model)["generate"] = checked_generate
