"""Wrapping a loaded model in a real ``PeftModel``."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import nn

from loadstone.errors import CheckpointError, LoadstoneError, OptionError, listing
from loadstone.lazy.tensor import as_lazy
from loadstone.lora.opening import Adapter
from loadstone.lowbit.module import LowBit
from loadstone.model.build import seeded

Tensors = Mapping[str, torch.Tensor]


def attach(model: Any, adapters: Sequence[tuple[Adapter, Tensors]], seed: int) -> nn.Module:
    import peft

    base_name = getattr(model, "name_or_path", None)
    for adapter, tensors in adapters:
        config = copy.deepcopy(adapter.config)
        config.inference_mode, config.base_model_name_or_path = not adapter.trainable, base_name
        try:
            with seeded(seed):
                if isinstance(model, peft.PeftModel):
                    model.add_adapter(adapter.name, config)
                else:
                    model = peft.get_peft_model(model, config, adapter.name)
            if tensors:
                _fill(model, adapter, tensors)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            kind = CheckpointError if adapter.checkpoint else OptionError
            raise kind(f"peft cannot attach {adapter.label}: {error!r}") from error
    _activate(model, [adapter for adapter, _ in adapters])
    if any(isinstance(getattr(module, "base_layer", None), LowBit) for module in model.modules()):
        model.base_model.merge_and_unload = model.base_model.merge_adapter = _refuse_merge
    wrapped: nn.Module = model
    return wrapped


def _fill(model: Any, adapter: Adapter, tensors: Tensors) -> None:
    import peft

    values = {key: as_lazy(tensor).read() for key, tensor in tensors.items()}
    result: Any = peft.set_peft_model_state_dict(model, values, adapter.name)
    if adapter.config.is_prompt_learning:
        return
    # Beside a copy of a module, peft also saves that copy under its inner name, and never reads it.
    unused = [key for key in result.unexpected_keys if ".modules_to_save." not in key]
    own = {name for name, _ in model.named_parameters() if adapter.name in name.split(".")}
    if missing := [key for key in result.missing_keys if key in own]:
        raise CheckpointError(f"There is no {listing(missing, 4)} in {adapter.label}.")
    if unused:
        raise CheckpointError(f"{listing(unused, 4)} of {adapter.label} match no module.")


def _activate(model: Any, adapters: Sequence[Adapter]) -> None:
    from peft.tuners.lora import LoraLayer

    if len(adapters) > 1:
        try:
            model.base_model.set_adapter([adapter.name for adapter in adapters])
        except (ValueError, AttributeError) as error:
            raise OptionError(f"peft cannot run these adapters together: {error}") from error
        for adapter in adapters:
            model.set_requires_grad(adapter.name, adapter.trainable)
    for adapter in adapters:
        for layer in model.modules() if adapter.weight != 1 else ():
            if isinstance(layer, LoraLayer):
                layer.set_scale(adapter.name, adapter.weight)


def _refuse_merge(*args: object, **options: object) -> NoReturn:
    raise LoadstoneError(
        "An adapter cannot be merged into low-bit weights, whose rounding would swallow it. Save "
        "the adapter, and merge it into the original: `loadstone convert BASE FOLDER --lora "
        "ADAPTER --quantize int4`."
    )
