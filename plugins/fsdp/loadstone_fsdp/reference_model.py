"""The reference model of DPO and GRPO, which computes exactly as the policy did at the start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback

from loadstone_fsdp.sharding import reshard, to_local


class InitialPolicy(nn.Module):
    """Runs the policy itself, with the first values of its trainable parameters swapped in.

    It so has the policy's quantization, merged adapters, config and strategy, none of which a model
    that is loaded again by name would have. It holds only this rank's shards of what trains.
    """

    def __init__(self, policy: Any):
        super().__init__()
        self.config = policy.config
        vars(self)["_policy"] = policy  # As a submodule, TRL would prepare the policy again.
        self._values: dict[str, torch.Tensor] = {}

    def capture(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Keep each parameter that trains and is not kept yet. Return the live and kept values."""
        policy = vars(self)["_policy"]
        reshard(policy)
        pairs = []
        for name, param in policy.named_parameters():
            if param.requires_grad and name not in self._values:
                self._values[name] = to_local(param).clone()
            if name in self._values:
                # Writing to `data` keeps the version that a pending backward pass will check.
                pairs.append((to_local(param).data, self._values[name]))
        return pairs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """TRL replaces `forward` with one that reads a head, which this module does not have."""
        policy, pairs = vars(self)["_policy"], self.capture()
        modes = {module: module.training for module in policy.modules()}
        _swap(pairs)
        try:
            with torch.no_grad(), exact_activations(policy.eval()):
                return policy(*args, **kwargs)
        finally:
            reshard(policy)
            _swap(pairs)
            for module, training in modes.items():
                module.training = training


def _swap(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    for live, kept in pairs:
        before = live.clone()
        live.copy_(kept)
        kept.copy_(before)


class SyncInitialPolicy(TrainerCallback):
    """TRL's ``sync_ref_model``: moves the reference towards the policy every few steps."""

    def __init__(self, reference: InitialPolicy):
        self._reference = reference

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % args.ref_model_sync_steps == 0:
            alpha = args.ref_model_mixup_alpha
            for live, kept in self._reference.capture():
                kept.mul_(1 - alpha).add_(live, alpha=alpha)


def holds_low_bit(module: nn.Module) -> bool:
    """A low-bit module stores its weights as integer parameters."""
    params = module.parameters(recurse=False)
    return any(not (param.is_floating_point() or param.is_complex()) for param in params)


@contextmanager
def exact_activations(*models: nn.Module | None) -> Iterator[None]:
    """Keep low-bit layers from rounding their inputs, which they do only outside training mode."""
    modules = (module for model in models if model is not None for module in model.modules())
    layers = [module for module in modules if not module.training and holds_low_bit(module)]
    for layer in layers:
        layer.training = True
    try:
        yield
    finally:
        for layer in layers:
            layer.training = False
