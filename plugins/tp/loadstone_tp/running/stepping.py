"""Keeping the ranks of one model in step: the same inputs, and the same random numbers."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import GenerationConfig, MaxTimeCriteria, PreTrainedModel

from loadstone import OptionError, RankError
from loadstone_tp.arguments import argument_names
from loadstone_tp.inference.examples import CACHES
from loadstone_tp.running.alterations import Alterations, OwnCaches
from loadstone_tp.running.collectives import Ranks

_MULTIPLIER, _MODULUS = 6364136223846793005, 1 << 63
_BLOCK = 1 << 20
_COMPLAINTS = (
    "were given different inputs. Each must get the same batch and the same options: seed their "
    "samplers alike, and do not divide the data among them.",
    "have different values in a parameter that was added after the split. Seed them alike before "
    "making it, or add it first and call loadstone.distribute.",
    "are not all in training mode. Call train() or eval() on every rank.",
    "do not all compute gradients. Use torch.no_grad() on every rank, or on none.",
)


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


def _fingerprint(values: Any) -> int:
    facts: list[object] = []
    for leaf in tree_leaves(values):
        if isinstance(leaf, torch.Tensor):
            facts.append((*leaf.shape, _checksum(leaf)))
        elif isinstance(leaf, int | float | str):
            facts.append(leaf)
    return zlib.crc32(repr(facts).encode())


def _checksum(tensor: torch.Tensor) -> int:
    """Of the bits, in whole numbers, so that the order of adding does not matter."""
    if tensor.layout != torch.strided or not tensor.numel():
        return 0
    values = tensor.detach().flatten()
    if values.is_floating_point() or values.is_complex():
        values = values.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for block in values.split(_BLOCK):
        places = torch.arange(1, len(block) + 1, device=block.device)
        total = total * _BLOCK + total + (block * places).sum()
    return int(total)


def _refuse_drifting(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """The options of `generate` with which ranks would come to different ends."""
    given = [*args, *kwargs.values()]
    configs = [each for each in given if isinstance(each, GenerationConfig)]
    configs.append(getattr(model, "generation_config", None))  # type: ignore[arg-type]

    def option(name: str) -> Any:
        values = (getattr(config, name, None) for config in configs)
        return kwargs.get(name, next((value for value in values if value is not None), None))

    criteria = (each for value in given if isinstance(value, list) for each in value)
    if option("max_time") is not None or any(isinstance(c, MaxTimeCriteria) for c in criteria):
        raise OptionError(
            "With max_time, ranks would stop at different tokens. Use max_new_tokens."
        )
    if option("return_token_timestamps"):
        raise OptionError(
            "return_token_timestamps needs the attention of all heads, and each rank has only its "
            "own. Use return_timestamps, or load the model without tensor parallel."
        )


class Stepper:
    """Checks each call of the model or of its backbone, but for those that the model makes."""

    def __init__(self, model: Any, ranks: Ranks, caches: OwnCaches | None):
        self._ranks, self._caches, self._generating = ranks, caches, False
        self._in_forward = False
        self.alterations: Alterations | None = None
        self._check_forward(model)
        # Code that computes its own loss calls only this part, and then uses the head's weight.
        if isinstance(model, PreTrainedModel) and model.base_model is not model:
            self._check_forward(model.base_model)
        generate = getattr(model, "generate", None)
        if generate is None or isinstance(generate, nn.Module):
            return

        @functools.wraps(generate)
        def checked_generate(*args: Any, **kwargs: Any) -> Any:
            _refuse_drifting(model, args, kwargs)
            with torch.no_grad():
                self._synchronise({"": args, **kwargs}, random=True)
            before, self._generating = self._generating, True
            try:
                return generate(*args, **kwargs)
            finally:
                self._generating = before

        vars(model)["generate"] = checked_generate

    def _check_forward(self, module: nn.Module) -> None:
        forward, names = module.forward, argument_names(module)

        # Not hooks: peft calls `forward` directly.
        @functools.wraps(forward)
        def checked_forward(*args: Any, **kwargs: Any) -> Any:
            skips = not module.training and (torch.compiler.is_compiling() or self._generating)
            if skips or self._in_forward:
                return forward(*args, **kwargs)
            self._synchronise(dict(zip(names, args, strict=False)) | kwargs, module.training)
            self._in_forward = True
            try:
                output = forward(*args, **kwargs)
            finally:
                self._in_forward = False
            if self._caches is not None and torch.is_grad_enabled():
                self._caches.note(output)
            return output

        vars(module)["forward"] = checked_forward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _synchronise(self, inputs: Mapping[str, Any], random: bool) -> None:
        """Ranks with different batches would add up parts of different sentences, unawares."""
        ranks = self._ranks
        if ranks.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        if self._caches is not None and torch.is_grad_enabled():
            for name in CACHES:
                self._caches.check(inputs.get(name))
        # A step of decoding is too short to look through the model again.
        decoding = not torch.is_grad_enabled() and any(inputs.get(n) is not None for n in CACHES)
        new = [] if decoding or self.alterations is None else self.alterations.check()
        named = [inputs[name] for name in sorted(inputs) if name not in CACHES]
        own = [_fingerprint(named), _fingerprint(new), int(random), int(torch.is_grad_enabled())]
        told = ranks.joined(torch.tensor(own, device=ranks.device), [len(own)] * ranks.size)
        same = (told.view(ranks.size, -1) == told[: len(own)]).all(0).tolist()
        for agreed, complaint in zip(same, _COMPLAINTS, strict=True):
            if not agreed:
                raise RankError(f"The ranks of a tensor-parallel model {complaint}")
        if self.alterations is not None:
            self.alterations.accept(new)
        if random:
            _share_randomness(ranks)
