"""The adapters of a live model: as a source, and as the place for other adapters' values."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from loadstone.base.errors import CheckpointError, OptionError, join_names
from loadstone.checkpoint import Checkpoint
from loadstone.lora.active_adapters import get_status
from loadstone.lora.adapter import Adapter, Tensors
from loadstone.lora.initialisers import rewrites_base
from loadstone.lora.keys import base_name, key_prefix
from loadstone.lora.match.names import rename_adapter
from loadstone.lora.match.targets import LoraTarget, MatchedAdapter, match_adapter
from loadstone.lora.merge import combine_replacements
from loadstone.lora.save.hooks import unhook_config
from loadstone.model.slots import Slot, group_tied, slots_of
from loadstone.pipeline.live_model import LiveModel, empty_like
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.resident import Resident

# These fields do not change what given tensors compute. The tensors' keys show what is targeted.
_INERT_FIELDS = frozenset(
    {
        *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
        *("inference_mode", "runtime_config", "fan_in_fan_out", "modules_to_save"),
        *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform"),
        *("layers_pattern", "loftq_config", "eva_config", "corda_config", "lora_ga_config"),
    }
)
_SCALE_FIELDS = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora")
_WAY_OUT = "A refresh changes only values: load the model again with lora=."


def refuse_merged(live: LiveModel, role: str) -> None:
    """peft would later take the new delta out of weights that hold the old one."""
    if live.adapters and any(vars(each).get("merged_adapters") for each in live.view.modules()):
        raise OptionError(f"The {role} has an adapter merged in. Call its unmerge_adapter() first.")


def _saved_slots(live: LiveModel, name: str) -> dict[str, Slot]:
    """The slot of each tensor that peft saves of an adapter, by its key in the file."""
    import peft

    config = live.adapters[name]
    if not config.is_prompt_learning:
        slots = slots_of(live.view)
        state = {slot.name: torch.empty(slot.get().shape, device="meta") for slot in slots}
        slot_of = {id(state[slot.name]): slot for slot in slots}
        saved = peft.get_peft_model_state_dict(
            live.view, dict(state), name, save_embedding_layers=False
        )
        if all(id(tensor) in slot_of for tensor in saved.values()):
            prefix = key_prefix(config)
            return {prefix + key.removeprefix(prefix): slot_of[id(t)] for key, t in saved.items()}
    raise OptionError(
        f"peft saves other tensors than a live {Adapter(name, config).method} adapter holds, so "
        f"load_into cannot take or give {name!r}. Save it, and load the model again with lora=."
    )


def adapters_of(source: LiveModel, tensors: Tensors, target: LiveModel) -> list[Adapter]:
    """A source's active adapters, and the others of which the target has one by the same name."""
    if not source.adapters:
        return []
    is_disabled = any(vars(each).get("_disable_adapters") for each in source.view.modules())
    active = () if is_disabled else get_status(source.view).active
    adapters = []
    for name in (name for name in source.adapters if name in active or name in target.adapters):
        own = {key: tensors[slot.name] for key, slot in _saved_slots(source, name).items()}
        checkpoint = Checkpoint(own, name=f"{name!r} of the source")
        config = unhook_config(copy.copy(source.adapters[name]))
        adapters.append(
            Adapter(name, config, checkpoint, trainable=False, active=name in active, tensors=own)
        )
    return adapters


def on_live_base(adapter: Adapter) -> Adapter:
    """For merging. An initialiser such as PiSSA has done its part to a live base already."""
    config = copy.copy(adapter.config)
    if hasattr(config, "init_lora_weights"):
        config.init_lora_weights = True
    return dataclasses.replace(adapter, config=config)


def _settings(config: Any, weight: float = 1.0) -> dict[str, Any]:
    fields = {
        key: value
        for key, value in config.to_dict().items()
        if key not in _INERT_FIELDS and not key.startswith("init_") and "dropout" not in key
    }
    if "lora_alpha" in fields:
        fields["lora_alpha"] *= weight
        patterns = fields.get("alpha_pattern") or {}
        fields["alpha_pattern"] = {key: alpha * weight for key, alpha in patterns.items()}
    elif weight != 1:
        fields["weight"] = weight
    return fields | {"init_lora_weights": rewrites_base(config) and config.init_lora_weights}


def _check_settings(adapter: Adapter, name: str, config: Any, skip: Collection[str] = ()) -> None:
    given, own = _settings(adapter.config, adapter.weight), _settings(config)
    for key in ("peft_type", *given):
        if key not in skip and (given[key] or None) != (own.get(key) or None):
            raise CheckpointError(
                f"{adapter.title} has {key}={given[key]!r}, and the model's adapter {name!r} has "
                f"{own.get(key)!r}. {_WAY_OUT}"
            )


def _scales(matched: MatchedAdapter) -> dict[str, tuple[int, float]]:
    targets: dict[str, LoraTarget | None] = {**matched.targets, **matched.target_parameters}
    weight = matched.adapter.weight
    return {name: (each.rank, each.scaling * weight) for name, each in targets.items() if each}


def _check_scales(given: MatchedAdapter, own: MatchedAdapter) -> None:
    def describe(scale: tuple[int, float] | None) -> str:
        return "no delta" if scale is None else f"rank {scale[0]} and scale {scale[1]:g}"

    theirs, ours = _scales(given), _scales(own)
    for name in sorted(theirs.keys() | ours.keys()):
        a, b = theirs.get(name), ours.get(name)
        if a is None or b is None or a[0] != b[0] or not math.isclose(a[1], b[1]):
            raise CheckpointError(
                f"{given.adapter.title} has {describe(a)} for {name}, and the model's adapter "
                f"{own.adapter.name!r} has {describe(b)}. {_WAY_OUT}"
            )


def _fitted(adapter: Adapter, name: str, target: LiveModel) -> Adapter:
    """An adapter under the keys of the target's adapter `name`, which must compute in the same way.

    The key of a delta on a parameter does not say which parameter, and a stack's scale has many
    spellings in a config. So such adapters are compared by what peft makes of their configs.
    """
    config = target.adapters[name]
    if adapter.method != "LORA" or not getattr(config, "target_parameters", None):
        adapter = rename_adapter(adapter, target.empty)
        _check_settings(adapter, name, config)
        return adapter
    _check_settings(adapter, name, config, skip=_SCALE_FIELDS)
    given = match_adapter(adapter, target.empty)
    own = Adapter(name, unhook_config(copy.copy(config)))
    _check_scales(given, match_adapter(own, target.empty))
    return given.adapter


def _receiving_names(adapters: Sequence[Adapter], target: LiveModel) -> list[str]:
    """Adapters go by name. A single one that leaves no doubt goes to the active adapter."""
    names, active = [each.name for each in adapters], get_status(target.view).active
    is_clear = names == ["default"] or len(names) == len(target.adapters) == 1
    if is_clear and len(active) == 1 and names[0] not in target.adapters:
        return list(active)
    if absent := [name for name in names if name not in target.adapters]:
        raise OptionError(
            f"The model has no adapter {absent[0]!r}, only {join_names(target.adapters)}. Choose "
            "one with lora=Lora(..., name=...), or pass merge_lora=True to merge it into the base."
        )
    return names


def with_copied_adapters(
    inputs: LoadInputs, adapters: Sequence[Adapter], target: LiveModel
) -> LoadInputs:
    """Add the slots of the target's adapters, and those of the base that `adapters` replace."""
    if not adapters:
        return inputs
    tensors, residents = dict(inputs.adapted.tensors), dict(inputs.resident)
    base = {slot.name: tied for tied in group_tied(slots_of(target.empty)) for slot in tied}
    in_base = {resident.identity for resident in target.residents.values()}
    slots, replacements = {slot.name: slot for slot in inputs.slots}, []
    empty: dict[int, torch.Tensor] = {}
    for adapter, name in zip(adapters, _receiving_names(adapters, target), strict=True):
        adapter = _fitted(adapter, name, target)
        saved = {k: s for k, s in _saved_slots(target, name).items() if id(s.get()) not in in_base}
        for key, live in saved.items():
            resident, slot = Resident.of(live), Slot(live.name, nn.Module(), "weight")
            stand_in: Any = empty.setdefault(resident.identity, empty_like(resident))
            slot.module._parameters[slot.attribute] = stand_in
            slots[slot.name], residents[slot.key] = slot, resident
            if key in adapter.tensors:
                tensors[slot.name] = adapter.tensors[key]
        others = {key: tensor for key, tensor in adapter.tensors.items() if key not in saved}
        replacements.append(_replacements(adapter, name, others, base))
    replaced = combine_replacements(replacements)
    for name, tensor in replaced.items():
        slots |= {slot.name: slot for slot in base[name]}
        tensors |= {slot.name: replaced.get(slot.name, tensor) for slot in base[name]}
    return dataclasses.replace(
        inputs,
        slots=list(slots.values()),
        adapted=dataclasses.replace(inputs.adapted, tensors=tensors),
        lora=dataclasses.replace(
            inputs.lora, adapters=(*inputs.lora.adapters, *adapters), carried=tuple(replaced)
        ),
        resident=residents,
    )


def _replacements(
    adapter: Adapter, name: str, tensors: Tensors, base: Mapping[str, object]
) -> dict[str, torch.Tensor]:
    """The tensors that are not the adapter's own, by their names in the base."""
    paths = {key: key.removeprefix(key_prefix(adapter.config)) for key in tensors}
    names = {key: base_name(path) for key, path in paths.items()}
    # `base_name` also gives the weight that a delta is for.
    is_delta = {key for key, path in paths.items() if ".lora_" in path or "_tokens_delta" in path}
    if strays := [key for key in tensors if key in is_delta or names[key] not in base]:
        raise CheckpointError(
            f"{adapter.title} has {join_names(strays, 4)}, for which the model's adapter {name!r} "
            f"has no place. {_WAY_OUT}"
        )
    return {names[key]: tensor for key, tensor in tensors.items()}
