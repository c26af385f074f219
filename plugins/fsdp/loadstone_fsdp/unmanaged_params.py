"""Checks for parameters that were added after the strategy, whose gradients nothing all-reduces."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from loadstone import OptionError
from loadstone_fsdp.parallel_dims import MODEL_DIMS
from loadstone_fsdp.unit_assignment import walk_slots
from loadstone_fsdp.wrap_policy import has_forward, has_params

_MESSAGE = (
    "{} was added after the model got its strategy, so each rank would train its own. "
    "Pass lora= to load, or finish building the model and then call loadstone.distribute."
)


def forbid_unmanaged_params(model: nn.Module, replicated: Collection[nn.Parameter]) -> None:
    """Make each forward pass with gradients refuse a trainable parameter that is new."""
    # A sharded parameter is known by its slot, since an all-gather puts another object there.
    sharded = {
        slot
        for param, slot, _ in walk_slots(model)
        if isinstance(param, DTensor) and param not in replicated
    }

    def check(*_: object) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        for path, module in model.named_modules():
            for name, param in module._parameters.items():
                trains = isinstance(param, nn.Parameter) and param.requires_grad
                if trains and param not in replicated and (module, name) not in sharded:
                    raise OptionError(_MESSAGE.format(f"{path}.{name}".lstrip(".")))

    # peft calls the model's `forward` directly, which runs only the hooks of the modules inside.
    for module in {model, next(_find_callable_children(model), model)}:
        module.register_forward_pre_hook(check, prepend=True)


def check_no_outer_params(model: nn.Module) -> None:
    """Refuse a trainable head or prompt in a module around the one that has the strategy."""
    managed = {p for module in model.modules() if module in MODEL_DIMS for p in module.parameters()}
    for name, param in model.named_parameters():
        if param.requires_grad and param not in managed:
            raise OptionError(_MESSAGE.format(name))


def _find_callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in filter(has_params, module.children()):
        if has_forward(child):
            yield child
        else:
            yield from _find_callable_children(child)
