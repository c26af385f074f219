"""Completing what peft saves of an adapter: its record, and the tensors that its base lacks.

A caller may wrap a loaded model and save it with peft alone, as ``Trainer`` does. peft then asks
the model for its state, writes the weights, and asks the adapter's config to write itself. So a
hook on the model's state gives each of its configs a ``save_pretrained`` that completes the folder.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import json
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import nn

from loadstone.base.errors import OptionError, without_secrets
from loadstone.lora import beneath, samples
from loadstone.lora.loaded_base import LoadedBase
from loadstone.lora.record import CONFIG, WEIGHTS, Base, Record, with_record
from loadstone.lora.residual import rewrites_base
from loadstone.lora.selection import selection_of
from loadstone.lora.tensors import PEFT_WRAPPERS
from loadstone.lora.wrappers import without_wrappers
from loadstone.lowbit.module import LowBit
from loadstone.model.holding import is_dtensor, is_split
from loadstone.model.slots import Slot, tied_slots

_ORIGIN = "_loadstone_origin"
_STATISTICS = ("running_mean", "running_var")

#: The whole values of a slot, or None if this process does not have them.
Reader = Callable[[Slot], torch.Tensor | None]


def remember_base(model: nn.Module, origin: LoadedBase) -> None:
    if _ORIGIN not in vars(model):
        model.register_state_dict_pre_hook(_before_state_dict)
    vars(model)[_ORIGIN] = origin


def _before_state_dict(model: nn.Module, prefix: str, keep_vars: bool) -> None:
    if configs := vars(model).get("peft_config"):
        record_on_save(model, configs)
        if (origin := vars(model)[_ORIGIN]).base.merged:  # peft may be about to write over one.
            beneath.hold(model, origin.sampled_base)


def record_on_save(model: nn.Module, configs: Mapping[str, Any]) -> None:
    for config in configs.values():
        # Adapters may share a config, as the reference and the policy do in TRL.
        names = tuple(name for name, each in configs.items() if each is config)
        named = config.base_model_name_or_path
        vars(config)["save_pretrained"] = _Saver(config, weakref.ref(model), names, named)


def forget_model(config: Any) -> Any:
    vars(config).pop("save_pretrained", None)
    return config


class _Saver:
    """A config's ``save_pretrained``. It keeps no model alive, and pickles none."""

    def __init__(
        self, config: Any, model: Callable[[], Any] | None, names: Sequence[str], named: str | None
    ):
        self._config, self._model, self._names, self._named = config, model, names, named

    def __call__(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        config, model = self._config, self._model and self._model()
        type(config).save_pretrained(config, save_directory, **options)
        # The caller may have gone on to use the config for another model.
        same = self._named in (None, config.base_model_name_or_path)
        folder = Path(save_directory)
        name = next((n for n in (folder.name, "default") if n in self._names), self._names[0])
        if model is not None and same and name in getattr(model, "peft_config", ()):
            beneath.put_back(_base_model(model)[0], folder)
            complete_adapter_files(folder, model, name, _values_here)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Saver, (self._config, None, self._names, self._named)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Saver:
        model = self._model and self._model()
        twin = model and weakref.ref(memo.get(id(model), model))
        return _Saver(copy.deepcopy(self._config, memo), twin, self._names, self._named)


def _values_here(slot: Slot) -> torch.Tensor | None:
    tensor: torch.Tensor = getattr(slot.module, slot.attribute)
    is_part = is_dtensor(tensor) or is_split(slot.module) or tensor.is_meta or not tensor.numel()
    return None if is_part else tensor.detach().clone().cpu()


def _base_model(model: Any) -> tuple[nn.Module, LoadedBase]:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    inner = getattr(inner, "_orig_mod", inner)
    return inner, vars(inner).get(_ORIGIN) or LoadedBase()


def refuse_replacing_the_base(model: Any, folder: Path) -> None:
    homes = (folder if name == "default" else folder / name for name in model.peft_config)
    targets = {os.path.realpath(home) for home in homes}
    for merged in itertools.chain(*_base_model(model)[1].base.merged):
        if str(beneath.home_of(merged)) in targets and not beneath.kept_at(merged).exists():
            raise OptionError(
                f"{merged.source} is merged into the base of this adapter, which could not be "
                "loaded again without it. Save to another folder."
            )


def complete_adapter_files(folder: Path, model: Any, name: str, read: Reader) -> None:
    """Add to the files that peft has written of one adapter. `model` has its ``peft_config``."""
    raw = json.loads((folder / CONFIG).read_bytes())
    inner, origin = _base_model(model)
    config = model.peft_config[name]
    slots = _carried(inner, origin, name)
    prefix = "base_model." if config.is_prompt_learning else "base_model.model."
    _add_tensors(folder, {prefix + key: slot for key, slot in slots.items()}, read)
    carried = tuple(PEFT_WRAPPERS.sub("", key) for key in slots)
    base = dataclasses.replace(_base(raw, inner, origin), carried=carried)
    result = with_record(raw, Record(name, base, selection_of(model)))
    _replace(folder / CONFIG, json.dumps(result, indent=2).encode())


def _base(raw: Mapping[str, Any], model: nn.Module, origin: LoadedBase) -> Base:
    base, named = origin.base_now(model), raw.get("base_model_name_or_path")
    if base.source is not None and named in (None, vars(model).get("name_or_path")):
        return base
    # The caller has named the base, as for publishing.
    source = named and without_secrets(named)
    return dataclasses.replace(base, source=source, revision=raw.get("revision"), subfolder=None)


def _carried(model: nn.Module, origin: LoadedBase, adapter: str) -> dict[str, Slot]:
    """The base's tensors that differ from its source's, under the keys that this adapter gives."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    layers: dict[str, Any] = {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
    }
    lacked, found = set(origin.base.carried), {}
    # peft itself has changed the weights beneath these, and does so again as it loads them.
    rewrites = any(map(rewrites_base, vars(model).get("peft_config", {}).values()))
    by_peft = {
        layer.get_base_layer()
        for layer in layers.values()
        if isinstance(layer, BaseTunerLayer) and (rewrites or layer.merged)
    }
    merged = {id(p) for module in by_peft for p in module.parameters(recurse=False)}
    for slots in tied_slots(model):
        keys = {key: slot for slot in slots if (key := _key(slot.name, layers, adapter))}
        for key, slot in keys.items():
            weight = isinstance(slot.module, LowBit) and slot.module.weight_behind(slot.attribute)
            if weight:
                key = key.removesuffix(slot.attribute) + weight
                slot = Slot(slot.name.removesuffix(slot.attribute) + weight, slot.module, weight)
            name, tensor = PEFT_WRAPPERS.sub("", key), getattr(slot.module, slot.attribute)
            is_whole = not is_split(slot.module) and name in origin.rows and tensor.numel()
            if (
                name in lacked
                or tensor.requires_grad
                or (is_whole and origin.rows[name] != len(tensor))
                or slot.attribute in _STATISTICS
                or (id(tensor) not in merged and samples.has_changed(slot, origin.loaded.get(name)))
            ):
                found[key] = slot
                break
    return found


def _key(name: str, layers: Mapping[str, nn.Module], adapter: str) -> str | None:
    """The name that a tensor of the base has with this adapter alone. None for an adapter's own,
    and for one that this adapter replaces with a copy."""
    parts, kept = name.split("."), []
    for depth, part in enumerate(parts):
        layer = layers.get(".".join(parts[:depth]))
        if layer is not None:
            tables = [t for t in layer.modules() if isinstance(t, nn.ModuleDict | nn.ParameterDict)]
            is_own = any(adapter in table for table in tables)
            if part not in ("base_layer", "original_module", "token_adapter"):
                return None
            if is_own and part == "original_module":
                return None
            if not is_own:
                continue
        kept.append(part)
    return without_wrappers(".".join(kept))


def _add_tensors(folder: Path, slots: Mapping[str, Slot], read: Reader) -> None:
    """In the adapter's own file, from which peft loads them too."""
    path = next((folder / name for name in WEIGHTS if (folder / name).is_file()), None)
    if path is None or not slots:
        return
    is_safe = path.name == WEIGHTS[0]
    tensors = load(path.read_bytes()) if is_safe else torch.load(path, weights_only=True)
    present = {PEFT_WRAPPERS.sub("", without_wrappers(key)) for key in tensors}
    absent = (key for key in slots if PEFT_WRAPPERS.sub("", key) not in present)
    added = {key: values.contiguous() for key in absent if (values := read(slots[key])) is not None}
    if added and is_safe:
        _replace(path, save(tensors | added, {"format": "pt"}))
    elif added:
        torch.save(tensors | added, path)


def _replace(path: Path, data: bytes) -> None:
    aside = path.with_name(f".{path.name}.new")
    aside.write_bytes(data)
    aside.replace(path)
