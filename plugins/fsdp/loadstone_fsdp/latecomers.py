"""Refusing to train parameters that came after the strategy, since nothing averages them."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from loadstone import OptionError


def refusal(name: str) -> OptionError:
    return OptionError(
        f"{name} was added after the model got its strategy, so each rank would train its own. "
        "Pass lora= to load, or finish building the model and then call loadstone.distribute."
    )


def _called_within(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if type(child).forward is nn.Module.forward:
            yield from _called_within(child)
        elif next(child.parameters(), None) is not None:
            yield child


def refuse_latecomers(model: nn.Module, averaged: Collection[nn.Parameter]) -> None:
    # A sharded parameter is known by its place, since another object is there once it is gathered.
    sharded = {
        (module, name)
        for module in model.modules()
        for name, each in module._parameters.items()
        if isinstance(each, DTensor) and each not in averaged
    }

    def check(*_: object) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        for path, module in model.named_modules():
            for name, each in module._parameters.items():
                trains = isinstance(each, nn.Parameter) and each.requires_grad
                if trains and each not in averaged and (module, name) not in sharded:
                    raise refusal(f"{path}.{name}".lstrip("."))

    # peft calls the model's `forward` directly, which runs only the hooks of what is inside.
    for entrance in {model, next(_called_within(model), model)}:
        entrance.register_forward_pre_hook(check, prepend=True)
