"""Wrapping a loaded model in a real ``PeftModel``."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import nn

from loadstone.base.errors import CheckpointError, LoadstoneError, OptionError, join_names
from loadstone.lazy.tensor import as_lazy
from loadstone.lora.adapter import Adapter
from loadstone.lora.record import Selection
from loadstone.lora.residual import as_plain, must_be_plain
from loadstone.lora.save_hooks import forget_model, record_on_save
from loadstone.lora.selection import keep_through_resume, select
from loadstone.lora.tensors import Read, plain_name, prefix_of
from loadstone.lowbit.module import LowBit
from loadstone.model.build import seeded
from loadstone.model.slots import Slot, slots_of


def attach(model: Any, reads: Sequence[Read], seed: int, fill: bool) -> nn.Module:
    """`fill` is false for a plan, which reads no values."""
    import peft

    base, base_name = model, getattr(model, "name_or_path", None)
    slots, of_base = {slot.name: slot for slot in slots_of(base)}, set(base.parameters())
    with seeded(seed):
        adapters = [as_plain(r, base) if must_be_plain(r, reads) else r.adapter for r in reads]
    for index, (read, adapter) in enumerate(zip(reads, adapters, strict=True)):
        config = forget_model(copy.deepcopy(adapter.config))
        config.inference_mode, config.base_model_name_or_path = not _trains(adapter), base_name
        if adapter.weight != 1:
            # In the config, unlike in a layer's scale, the weight is saved with the adapter.
            config.lora_alpha *= adapter.weight
            config.alpha_pattern = {k: v * adapter.weight for k, v in config.alpha_pattern.items()}
        try:
            with seeded(seed + index), _not_bitsandbytes(base, adapter):
                if isinstance(model, peft.PeftModel):
                    model.add_adapter(adapter.name, config)
                else:
                    model = peft.get_peft_model(model, config, adapter.name)
            if fill and adapter.tensors:
                _fill(model, adapter, {name: slots[name] for name in read.found.values}, of_base)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            kind = CheckpointError if adapter.checkpoint else OptionError
            raise kind(f"peft cannot attach {adapter.label}: {error!r}") from error
    _activate(model, adapters)
    keep_through_resume(model)
    record_on_save(model, model.peft_config)
    if any(isinstance(getattr(module, "base_layer", None), LowBit) for module in model.modules()):
        model.base_model.merge_and_unload = model.base_model.merge_adapter = _refuse_merge
    wrapped: nn.Module = model
    return wrapped


def _trains(adapter: Adapter) -> bool:
    return adapter.trainable or adapter.was_training


@contextmanager
def _not_bitsandbytes(base: nn.Module, adapter: Adapter) -> Iterator[None]:
    """IA3 and AdaLoRA take a low-bit model's flag to mean that its layers are bitsandbytes'."""
    flag = "is_loaded_in_8bit"
    hidden = {flag: vars(base).pop(flag)} if adapter.method != "LORA" and flag in vars(base) else {}
    try:
        yield
    finally:
        vars(base).update(hidden)


def _fill(
    model: Any, adapter: Adapter, replaced: Mapping[str, Slot], of_base: set[nn.Parameter]
) -> None:
    """`replaced` has the slots of the base for which the adapter brings values."""
    import peft

    values = {key: as_lazy(tensor).read() for key, tensor in adapter.tensors.items()}
    result: Any = peft.set_peft_model_state_dict(model, values, adapter.name)
    unused = []
    for key in (key for key in result.unexpected_keys if not _is_read_elsewhere(key, model)):
        # peft knows a tensor of the base by another key once any adapter has wrapped its module.
        slot = replaced.get(plain_name(key.removeprefix(prefix_of(adapter))))
        if slot is None or key not in values:
            unused.append(key)
        else:
            slot.get().detach().copy_(values[key])
    # Some methods share a parameter between layers, and save it under only one of its names.
    absent, everything = (
        set(result.missing_keys),
        list(model.named_parameters(remove_duplicate=False)),
    )
    settled = of_base | {parameter for name, parameter in everything if name not in absent}
    if missing := [
        name
        for name, parameter in everything
        if parameter not in settled and adapter.name in name.split(".")
        if not name.startswith("prompt_encoder.") and ".ranknum." not in name  # Never saved.
    ]:
        raise CheckpointError(f"There is no {join_names(missing, 4)} in {adapter.label}.")
    if unused:
        raise CheckpointError(f"{join_names(unused, 4)} of {adapter.label} match no module.")


def _is_read_elsewhere(key: str, model: Any) -> bool:
    """Whether peft saves a key that is no tensor's name: a prompt's, or a second one for a copy."""
    if model.active_peft_config.is_prompt_learning and key.startswith(("prompt_", "prefix_task_")):
        return True
    layer, is_tokens, _ = key.partition(".trainable_tokens_delta")
    if is_tokens:
        return bool(getattr(dict(model.named_modules()).get(layer), "tied_adapter", None))
    return ".modules_to_save." in key


def _activate(model: Any, adapters: Sequence[Adapter]) -> None:
    if len(adapters) == 1:
        return
    selection = Selection(
        names=tuple(each.name for each in adapters),
        active=tuple(each.name for each in adapters if each.active),
        trainable=tuple(each.name for each in adapters if _trains(each)),
    )
    try:
        select(model, selection)
    except (ValueError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise OptionError(f"peft cannot run these adapters together: {reason}") from error


def _refuse_merge(*args: object, **options: object) -> NoReturn:
    raise LoadstoneError(
        "An adapter cannot be merged into low-bit weights, whose rounding would swallow it. Save "
        "the adapter, and merge it into the original: `loadstone convert BASE FOLDER --lora "
        "ADAPTER --quantize int4`."
    )
