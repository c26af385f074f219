"""Wrapping a loaded model in a real ``PeftModel``."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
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
    base, of_base = model, set(model.parameters())
    for adapter, tensors in adapters:
        config = copy.deepcopy(adapter.config)
        config.inference_mode, config.base_model_name_or_path = not adapter.trainable, base_name
        if adapter.weight != 1:
            # In the config, unlike in a layer's scale, the weight is saved with the adapter.
            config.lora_alpha *= adapter.weight
            config.alpha_pattern = {k: v * adapter.weight for k, v in config.alpha_pattern.items()}
        try:
            with seeded(seed), _not_bitsandbytes(base, adapter):
                if isinstance(model, peft.PeftModel):
                    model.add_adapter(adapter.name, config)
                else:
                    model = peft.get_peft_model(model, config, adapter.name)
            if tensors:
                _fill(model, adapter, tensors, of_base)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            kind = CheckpointError if adapter.checkpoint else OptionError
            raise kind(f"peft cannot attach {adapter.label}: {error!r}") from error
    _activate(model, [adapter for adapter, _ in adapters])
    if any(isinstance(getattr(module, "base_layer", None), LowBit) for module in model.modules()):
        model.base_model.merge_and_unload = model.base_model.merge_adapter = _refuse_merge
    wrapped: nn.Module = model
    return wrapped


@contextmanager
def _not_bitsandbytes(base: nn.Module, adapter: Adapter) -> Iterator[None]:
    """IA3 and AdaLoRA take a low-bit model's flag to mean that its layers are bitsandbytes'."""
    flag = "is_loaded_in_8bit"
    hidden = {flag: vars(base).pop(flag)} if adapter.method != "LORA" and flag in vars(base) else {}
    try:
        yield
    finally:
        vars(base).update(hidden)


def _fill(model: Any, adapter: Adapter, tensors: Tensors, of_base: set[nn.Parameter]) -> None:
    import peft

    values = {key: as_lazy(tensor).read() for key, tensor in tensors.items()}
    result: Any = peft.set_peft_model_state_dict(model, values, adapter.name)
    unused = [key for key in result.unexpected_keys if not _is_read_elsewhere(key, model)]
    own = {
        name
        for name, parameter in model.named_parameters()
        if parameter not in of_base and adapter.name in name.split(".")
        if not name.startswith("prompt_encoder.") and ".ranknum." not in name  # Never saved.
    }
    if missing := [key for key in result.missing_keys if key in own]:
        raise CheckpointError(f"There is no {listing(missing, 4)} in {adapter.label}.")
    if unused:
        raise CheckpointError(f"{listing(unused, 4)} of {adapter.label} match no module.")


def _is_read_elsewhere(key: str, model: Any) -> bool:
    """Whether peft saves a key that is no tensor's name: a prompt's, or a second one for a copy."""
    if model.active_peft_config.is_prompt_learning and key.startswith(("prompt_", "prefix_task_")):
        return True
    layer, is_tokens, _ = key.partition(".trainable_tokens_delta")
    if is_tokens:
        return bool(getattr(dict(model.named_modules()).get(layer), "tied_adapter", None))
    return ".modules_to_save." in key


def _activate(model: Any, adapters: Sequence[Adapter]) -> None:
    if len(adapters) > 1:
        try:
            model.base_model.set_adapter([adapter.name for adapter in adapters])
        except (ValueError, AttributeError) as error:
            reason = str(error).partition("\n")[0]
            raise OptionError(f"peft cannot run these adapters together: {reason}") from error
        for adapter in adapters:
            model.set_requires_grad(adapter.name, adapter.trainable)


def _refuse_merge(*args: object, **options: object) -> NoReturn:
    raise LoadstoneError(
        "An adapter cannot be merged into low-bit weights, whose rounding would swallow it. Save "
        "the adapter, and merge it into the original: `loadstone convert BASE FOLDER --lora "
        "ADAPTER --quantize int4`."
    )
