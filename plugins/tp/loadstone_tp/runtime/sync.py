"""The synchronization that gives a model's ranks the same inputs and the same random numbers."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from loadstone import RankError
from loadstone_tp.arguments import argument_names
from loadstone_tp.hf_model import CACHE_NAMES
from loadstone_tp.runtime.collectives import TPGroup
from loadstone_tp.runtime.guards import CacheGuard, ModificationGuard, check_generate_options

# These step a seed as a linear congruential generator does.
_MULTIPLIER, _MODULUS = 6364136223846793005, 1 << 63
_CHUNK = 1 << 20
_MISMATCHES = (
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
def realign_rng(device: torch.device) -> None:
    """After dropout on shards of different sizes, give the ranks' generators the same state again.

    The new seed comes from the old one, which all ranks share and checkpointing replays.
    """
    generator = _generators(device)[-1]
    generator.manual_seed((generator.initial_seed() * _MULTIPLIER + 1) % _MODULUS)


def _broadcast_rng_state(tp: TPGroup) -> None:
    for generator in _generators(tp.device):
        state = generator.get_state().to(tp.device)
        dist.broadcast(state, group=tp.group, group_src=0)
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
    """Sum the bits as integers, so that the order of the additions does not matter."""
    if tensor.layout != torch.strided or not tensor.numel():
        return 0
    values = tensor.detach().flatten()
    if values.is_floating_point() or values.is_complex():
        values = values.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    for chunk in values.split(_CHUNK):
        weights = torch.arange(1, len(chunk) + 1, device=chunk.device)
        total = total * _CHUNK + total + (chunk * weights).sum()
    return int(total)


class CallSynchronizer:
    """Wraps the calls that a user makes of the model, of its backbone and of `generate`."""

    def __init__(self, model: Any, tp: TPGroup, cache_guard: CacheGuard | None):
        self._tp, self._cache_guard, self._generating = tp, cache_guard, False
        self._in_forward = False
        self.modification_guard: ModificationGuard | None = None
        self._wrap_forward(model)
        # Code that computes its own loss calls only the backbone, and then uses the head's weight.
        if isinstance(model, PreTrainedModel) and model.base_model is not model:
            self._wrap_forward(model.base_model)
        generate = getattr(model, "generate", None)
        if generate is None or isinstance(generate, nn.Module):
            return

        @functools.wraps(generate)
        def checked_generate(*args: Any, **kwargs: Any) -> Any:
            check_generate_options(model, args, kwargs)
            with torch.no_grad():
                self._synchronize({"": args, **kwargs}, random=True)
            was_generating, self._generating = self._generating, True
            try:
                return generate(*args, **kwargs)
            finally:
                self._generating = was_generating

        vars(model)["generate"] = checked_generate

    def _wrap_forward(self, module: nn.Module) -> None:
        forward, names = module.forward, argument_names(module)

        # A hook would not do, since peft calls `forward` directly.
        @functools.wraps(forward)
        def checked_forward(*args: Any, **kwargs: Any) -> Any:
            skip = not module.training and (torch.compiler.is_compiling() or self._generating)
            if skip or self._in_forward:
                return forward(*args, **kwargs)
            self._synchronize(dict(zip(names, args, strict=False)) | kwargs, module.training)
            self._in_forward = True
            try:
                output = forward(*args, **kwargs)
            finally:
                self._in_forward = False
            if self._cache_guard is not None and torch.is_grad_enabled():
                self._cache_guard.accept(output)
            return output

        vars(module)["forward"] = checked_forward

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _synchronize(self, inputs: Mapping[str, Any], random: bool) -> None:
        """Ranks with different batches would all-reduce unrelated values without any error."""
        tp, guard = self._tp, self.modification_guard
        if tp.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        caches = [inputs[name] for name in CACHE_NAMES if inputs.get(name) is not None]
        if self._cache_guard is not None and torch.is_grad_enabled():
            for cache in caches:
                self._cache_guard.check(cache)
        # A decode step is too short to afford a walk through the model.
        decoding = caches and not torch.is_grad_enabled()
        new = [] if decoding or guard is None else guard.check()
        named = [inputs[name] for name in sorted(inputs) if name not in CACHE_NAMES]
        local = [_fingerprint(named), _fingerprint(new), int(random), int(torch.is_grad_enabled())]
        gathered = tp.all_gather(torch.tensor(local, device=tp.device), [len(local)] * tp.size)
        same = (gathered.view(tp.size, -1) == gathered[: len(local)]).all(0).tolist()
        for agreed, message in zip(same, _MISMATCHES, strict=True):
            if not agreed:
                raise RankError(f"The ranks of a tensor-parallel model {message}")
        if guard is not None:
            guard.accept(new)
        if random:
            _broadcast_rng_state(tp)
