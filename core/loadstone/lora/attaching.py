"""Attaching adapters to a loaded model with peft. Pickled models name `_refuse_merge`."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from loadstone.base.errors import CheckpointError, LoadstoneError, OptionError, join_names
from loadstone.base.request import LoadRequest
from loadstone.lazy.tensor import as_lazy
from loadstone.lora.active_adapters import keep_status_on_resume, set_status
from loadstone.lora.adapter import Adapter
from loadstone.lora.keys import base_name, key_prefix
from loadstone.lora.match.targets import MatchedAdapter
from loadstone.lora.record import AdapterStatus
from loadstone.lora.residual import must_be_plain, to_plain
from loadstone.lora.save.hooks import hook_configs, unhook_config
from loadstone.lowbit.module import LowBit
from loadstone.model.build import seeded
from loadstone.model.slots import Slot, slots_of
from loadstone.offload.resident import make_resident


def attach(model: Any, matches: Sequence[MatchedAdapter], request: LoadRequest) -> nn.Module:
    """Wrap a model in a ``PeftModel``."""
    import peft

    base, name_or_path = model, getattr(model, "name_or_path", None)
    slots, base_parameters = {slot.name: slot for slot in slots_of(base)}, set(base.parameters())
    with seeded(request.seed):
        adapters = [to_plain(m, base) if must_be_plain(m, matches) else m.adapter for m in matches]
    for index, (matched, adapter) in enumerate(zip(matches, adapters, strict=True)):
        config = unhook_config(copy.deepcopy(adapter.config))
        config.inference_mode, config.base_model_name_or_path = not adapter.trains, name_or_path
        if adapter.weight != 1:
            # The weight goes in the config, and not in each layer's scale, so that it is saved.
            config.lora_alpha *= adapter.weight
            config.alpha_pattern = {k: v * adapter.weight for k, v in config.alpha_pattern.items()}
        try:
            with seeded(request.seed + index), _hide_8bit_flag(base, adapter):
                if isinstance(model, peft.PeftModel):
                    model.add_adapter(adapter.name, config)
                else:
                    model = peft.get_peft_model(model, config, adapter.name)
            # peft's copy of an offloaded module, as for `modules_to_save`, is offloaded too.
            make_resident(model, set(model.parameters()) - base_parameters)
            if adapter.tensors:
                replaced = {name: slots[name] for name in matched.replacements}
                make_resident(model, (slot.get() for slot in replaced.values()))
                base_parameters |= {slot.get() for slot in replaced.values()}
                values = {key: _read(t, request) for key, t in adapter.tensors.items()}
                _load_state_dict(model, adapter, values, replaced, base_parameters)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            kind = CheckpointError if adapter.checkpoint else OptionError
            raise kind(f"peft cannot attach {adapter.label}: {error!r}") from error
    _activate(model, adapters)
    keep_status_on_resume(model)
    hook_configs(model, model.peft_config)
    if any(isinstance(getattr(module, "base_layer", None), LowBit) for module in model.modules()):
        _guard_merging(model.base_model)
    wrapped: nn.Module = model
    return wrapped


@contextmanager
def _hide_8bit_flag(base: nn.Module, adapter: Adapter) -> Iterator[None]:
    """IA3 and AdaLoRA take a low-bit model's flag to mean that its layers are bitsandbytes'."""
    flag = "is_loaded_in_8bit"
    hidden = {flag: vars(base).pop(flag)} if adapter.method != "LORA" and flag in vars(base) else {}
    try:
        yield
    finally:
        vars(base).update(hidden)


def _read(tensor: torch.Tensor, request: LoadRequest) -> torch.Tensor:
    """A plan attaches among shape tensors, so that it meets a load's refusals and reads nothing."""
    if request.headers_only:
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return as_lazy(tensor).read()


def _load_state_dict(
    model: Any,
    adapter: Adapter,
    values: dict[str, torch.Tensor],
    replaced: Mapping[str, Slot],
    base_parameters: set[torch.Tensor],
) -> None:
    """Load an adapter strictly. `replaced` has the slots of the base that it overwrites."""
    import peft

    result: Any = peft.set_peft_model_state_dict(model, values, adapter.name)
    unused = []
    for key in (key for key in result.unexpected_keys if not _is_consumed_by_peft(key, model)):
        # peft knows a tensor of the base by another key once any adapter has wrapped its module.
        slot = replaced.get(base_name(key.removeprefix(key_prefix(adapter.config))))
        if slot is None or key not in values:
            unused.append(key)
        else:
            slot.get().detach().copy_(values[key])
    # Some methods share a parameter between layers, and save it under only one of its names.
    absent = set(result.missing_keys)
    parameters = list(model.named_parameters(remove_duplicate=False))
    loaded = base_parameters | {parameter for name, parameter in parameters if name not in absent}
    if missing := [
        name
        for name, parameter in parameters
        if parameter not in loaded and adapter.name in name.split(".")
        if not name.startswith("prompt_encoder.") and ".ranknum." not in name  # peft saves neither.
    ]:
        raise CheckpointError(f"There is no {join_names(missing, 4)} in {adapter.label}.")
    if unused:
        raise CheckpointError(f"{join_names(unused, 4)} of {adapter.label} match no module.")


def _is_consumed_by_peft(key: str, model: Any) -> bool:
    """Whether peft uses a key that it calls unexpected: a prompt's, or a copy's second name."""
    if model.active_peft_config.is_prompt_learning and key.startswith(("prompt_", "prefix_task_")):
        return True
    layer, is_tokens, _ = key.partition(".trainable_tokens_delta")
    if is_tokens:
        return bool(getattr(dict(model.named_modules()).get(layer), "tied_adapter", None))
    return ".modules_to_save." in key


def _activate(model: Any, adapters: Sequence[Adapter]) -> None:
    if len(adapters) == 1:
        return
    status = AdapterStatus(
        names=tuple(each.name for each in adapters),
        active=tuple(each.name for each in adapters if each.active),
        trainable=tuple(each.name for each in adapters if each.trains),
    )
    try:
        set_status(model, status)
    except (ValueError, AttributeError) as error:
        reason = str(error).partition("\n")[0]
        raise OptionError(f"peft cannot run these adapters together: {reason}") from error


def _guard_merging(tuner: Any) -> None:
    """peft merges by writing to each weight, which a low-bit one does not allow."""
    from peft import LoraModel

    from loadstone.lora.unloading import LowBitLoraModel

    tuner.merge_adapter = _refuse_merge
    if type(tuner) is LoraModel:
        tuner.__class__ = LowBitLoraModel
    else:
        tuner.merge_and_unload = _refuse_merge


def _refuse_merge(*args: object, **options: object) -> NoReturn:
    raise LoadstoneError(
        "An adapter cannot be merged into low-bit weights, whose rounding would swallow it. Save "
        "the adapter, and write a dense model: `loadstone convert ADAPTER FOLDER --dequantize`."
    )
