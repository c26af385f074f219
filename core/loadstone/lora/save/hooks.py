"""Hooks that complete what peft saves of an adapter with its record and the tensors its base lacks.

A caller may wrap a loaded model and save it with peft alone, as ``Trainer`` does. peft then gets
the model's state dict, writes the weights, and asks the adapter's config to write itself. So a
state dict hook gives each config a ``save_pretrained`` that completes the folder.
"""

from __future__ import annotations

import copy
import dataclasses
import itertools
import json
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import nn

from loadstone.base.errors import OptionError, without_secrets
from loadstone.lora import record
from loadstone.lora.active_adapters import get_status
from loadstone.lora.initialisers import rewrites_base
from loadstone.lora.keys import BASE_LAYER, key_prefix, strip_wrappers
from loadstone.lora.record import ADAPTER_WEIGHTS, EXTRA_WEIGHTS, BaseRecord
from loadstone.lora.save.loaded_base import LoadedBase
from loadstone.lora.tensor_samples import has_changed, sample_model
from loadstone.lowbit.module import LowBit
from loadstone.model import bridge
from loadstone.model.holding import is_dtensor, is_sharded
from loadstone.model.slots import Slot, tied_slots
from loadstone.sources.pending import ADAPTER_CONFIG

_LOADED_BASE = "_loadstone_base"
_BACKUPS = "_loadstone_backups"
_BATCH_NORM_BUFFERS = ("running_mean", "running_var")

#: Gives the full tensor of a slot, or None if this process does not have it.
SlotReader = Callable[[Slot], torch.Tensor | None]


def remember_base(model: nn.Module, loaded: LoadedBase, slots: Iterable[Slot]) -> None:
    """Keep with a filled model what an adapter that is trained on it needs to be saved."""
    is_rewritten = bridge.rewritten_in_forward(model)
    samples = sample_model(slot for slot in slots if not is_rewritten(slot.name))
    if _LOADED_BASE not in vars(model):
        model.register_state_dict_pre_hook(_before_state_dict)
    vars(model)[_LOADED_BASE] = dataclasses.replace(loaded, model_samples=samples)


def loaded_base_of(model: nn.Module) -> LoadedBase:
    return _unwrap(model)[1]


def carry_with_adapters(model: nn.Module, names: Iterable[str]) -> None:
    """Note that these tensors of a loaded base no longer have the values of its source."""
    if loaded := vars(model).get(_LOADED_BASE):
        carried = tuple(dict.fromkeys((*loaded.record.carried, *names)))
        changed = dataclasses.replace(loaded.record, carried=carried)
        vars(model)[_LOADED_BASE] = dataclasses.replace(loaded, record=changed)


def record_dequantized(model: nn.Module, names: Iterable[str]) -> None:
    """These weights were low-bit and are now dense, so a later adapter must carry them."""
    if (loaded := vars(model).get(_LOADED_BASE)) is not None:
        carried = (*loaded.record.carried, *names)
        base = dataclasses.replace(loaded.record, quantize=None, dequantize=True, carried=carried)
        vars(model)[_LOADED_BASE] = dataclasses.replace(loaded, record=base)


def _before_state_dict(model: nn.Module, prefix: str, keep_vars: bool) -> None:
    if configs := vars(model).get("peft_config"):
        hook_configs(model, configs)
        loaded = vars(model)[_LOADED_BASE]
        # peft may be about to write over a merged adapter, which the samples must read first.
        if loaded.record.merged:
            _read_backups(model, loaded.sampled_record())


def hook_configs(model: nn.Module, configs: Mapping[str, Any]) -> None:
    for config in configs.values():
        # Adapters may share a config, as the reference and the policy do in TRL.
        names = tuple(name for name, each in configs.items() if each is config)
        hook = _SavePretrained(config, weakref.ref(model), names, config.base_model_name_or_path)
        vars(config)["save_pretrained"] = hook


def unhook_config(config: Any) -> Any:
    vars(config).pop("save_pretrained", None)
    return config


@dataclasses.dataclass(eq=False, repr=False)
class _SavePretrained:
    """A config's ``save_pretrained``. It keeps no model alive, and pickles none."""

    config: Any
    model: Callable[[], Any] | None
    names: Sequence[str]
    base_name: str | None

    def __call__(self, save_directory: str | os.PathLike[str], **options: Any) -> None:
        config, model = self.config, self.model and self.model()
        if model is not None and any(map(is_sharded, model.modules())):
            (Path(save_directory) / ADAPTER_WEIGHTS[0]).unlink(missing_ok=True)
            raise OptionError(
                "This rank holds only a part of the adapter, which is all that save_pretrained "
                "wrote, so that file was removed. Call loadstone.save(model, folder) on every rank."
            )
        type(config).save_pretrained(config, save_directory, **options)
        # The caller may have gone on to use the config for another model.
        is_same_model = self.base_name in (None, config.base_model_name_or_path)
        folder = Path(save_directory)
        name = next((n for n in (folder.name, "default") if n in self.names), self.names[0])
        if model is not None and is_same_model and name in getattr(model, "peft_config", ()):
            _write_backups(_unwrap(model)[0], folder)
            complete_adapter_files(folder, model, name, _read_if_unsharded)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SavePretrained, (self.config, None, self.names, self.base_name)

    def __deepcopy__(self, memo: dict[int, Any]) -> _SavePretrained:
        model = self.model and self.model()
        copied = model and weakref.ref(memo.get(id(model), model))
        return dataclasses.replace(self, config=copy.deepcopy(self.config, memo), model=copied)


def _read_if_unsharded(slot: Slot) -> torch.Tensor | None:
    tensor: torch.Tensor = getattr(slot.module, slot.attribute)
    is_shard = is_dtensor(tensor) or is_sharded(slot.module) or tensor.is_meta or not tensor.numel()
    return None if is_shard else tensor.detach().clone().cpu()


def _unwrap(model: Any) -> tuple[nn.Module, LoadedBase]:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    inner = getattr(inner, "_orig_mod", inner)
    return inner, vars(inner).get(_LOADED_BASE) or LoadedBase()


def _read_backups(model: nn.Module, base: BaseRecord) -> None:
    """Hold the files of the adapters that are merged into the base, in case peft saves over one.

    ``Trainer`` does that if two stages of training share an output folder. peft does not say where
    it is about to write, so they are read before every save.
    """
    backups = vars(model).setdefault(_BACKUPS, {})
    for ref in itertools.chain(*base.merged):
        if ref not in backups and ref.digest and (ref.folder / ADAPTER_CONFIG).is_file():
            paths = (path for path in ref.folder.iterdir() if _is_adapter_file(path.name))
            backups[ref] = {path.name: path.read_bytes() for path in paths}


def _is_adapter_file(name: str) -> bool:
    return name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) or bool(EXTRA_WEIGHTS.fullmatch(name))


def _write_backups(model: nn.Module, written: Path) -> None:
    """If peft has just saved over a merged adapter, put its files in a subfolder of `written`."""
    for ref, files in vars(model).get(_BACKUPS, {}).items():
        if ref.folder == written.resolve() and not ref.backup_folder.exists():
            ref.backup_folder.mkdir(parents=True)
            for name, data in files.items():
                (ref.backup_folder / name).write_bytes(data)
                if EXTRA_WEIGHTS.fullmatch(name):
                    (written / name).unlink(missing_ok=True)


def refuse_overwriting_merged(model: Any, folder: Path) -> None:
    targets = {os.path.realpath(record.adapter_folder(folder, name)) for name in model.peft_config}
    for merged in itertools.chain(*_unwrap(model)[1].record.merged):
        if str(merged.folder) in targets and not merged.backup_folder.exists():
            raise OptionError(
                f"{merged.source} is merged into the base of this adapter, which could not be "
                "loaded again without it. Save to another folder."
            )


def complete_adapter_files(folder: Path, model: Any, name: str, read: SlotReader) -> None:
    """Add to the files that peft has written of one adapter. `model` has its ``peft_config``."""
    raw = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    inner, loaded = _unwrap(model)
    slots = _find_carried(inner, loaded, name)
    prefix = key_prefix(model.peft_config[name])
    _edit_tensors(folder, {prefix + key: slot for key, slot in slots.items()}, read, inner)
    carried = tuple(BASE_LAYER.sub("", key) for key in slots)
    base = dataclasses.replace(
        _make_record(raw, inner, loaded), carried=carried, packed_targets=_packed_targets(inner)
    )
    result = record.with_record(raw, name, base, get_status(model))
    _replace_file(folder / ADAPTER_CONFIG, json.dumps(result, indent=2).encode())


def _packed_targets(model: nn.Module) -> tuple[str, ...]:
    """``lora=`` keeps a matrix dense if it is a target, and ``get_peft_model`` comes too late."""
    from peft.tuners.lora import ParamWrapper

    return tuple(
        strip_wrappers(BASE_LAYER.sub("", f"{path}.{layer.parameter_name}"))
        for path, layer in model.named_modules()
        if isinstance(layer, ParamWrapper) and isinstance(base := layer.get_base_layer(), LowBit)
        if (held := base._held.get(layer.parameter_name)) is not None and not held.stack
    )


def _make_record(raw: Mapping[str, Any], model: nn.Module, loaded: LoadedBase) -> BaseRecord:
    base, base_name = loaded.current_record(model), raw.get("base_model_name_or_path")
    if base.source is not None and base_name in (None, vars(model).get("name_or_path")):
        return base
    # The caller has named the base, as for publishing.
    source = base_name and without_secrets(base_name)
    return dataclasses.replace(base, source=source, revision=raw.get("revision"), subfolder=None)


def _find_carried(model: nn.Module, loaded: LoadedBase, adapter: str) -> dict[str, Slot]:
    """The base's tensors that differ from its source's, under the keys that this adapter gives."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    layers: dict[str, Any] = {
        path: module
        for path, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
    }
    missing, found = set(loaded.record.carried), {}
    # peft itself has changed the weights of these layers, and does so again as it loads them.
    rewrites = any(map(rewrites_base, vars(model).get("peft_config", {}).values()))
    changed_by_peft = {
        layer.get_base_layer()
        for layer in layers.values()
        if isinstance(layer, BaseTunerLayer) and (rewrites or layer.merged)
    }
    merged = {id(p) for module in changed_by_peft for p in module.parameters(recurse=False)}
    for slots in tied_slots(model):
        keys = {key: slot for slot in slots if (key := _saved_key(slot.name, layers, adapter))}
        for key, slot in keys.items():
            weight = isinstance(slot.module, LowBit) and slot.module.weight_of(slot.attribute)
            if weight:
                key = key.removesuffix(slot.attribute) + weight
                slot = Slot(slot.name.removesuffix(slot.attribute) + weight, slot.module, weight)
            name, tensor = BASE_LAYER.sub("", key), getattr(slot.module, slot.attribute)
            has_row_count = not is_sharded(slot.module) and name in loaded.rows and tensor.numel()
            if (
                name in missing
                or tensor.requires_grad
                or (has_row_count and loaded.rows[name] != len(tensor))
                or slot.attribute in _BATCH_NORM_BUFFERS
                or (id(tensor) not in merged and has_changed(slot, loaded.model_samples.get(name)))
            ):
                found[key] = slot
                break
    return found


def _saved_key(name: str, layers: Mapping[str, nn.Module], adapter: str) -> str | None:
    """The name that a tensor of the base would have if this were the model's only adapter.

    It is None for an adapter's own tensor, and for one that this adapter replaces with a copy.
    """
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
    return strip_wrappers(".".join(kept))


def _edit_tensors(
    folder: Path, slots: Mapping[str, Slot], read: SlotReader, model: nn.Module
) -> None:
    """Add tensors to the adapter's own file, so that peft loads them too.

    peft saves an embedding or a head that it targets. The parts of a packed one are taken out,
    since they cannot have changed, and fit no other form of the base.
    """
    path = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)
    modules = model.named_modules(remove_duplicate=False)
    packed = tuple(f"{strip_wrappers(n)}.weight" for n, m in modules if isinstance(m, LowBit))
    if path is None or not (slots or packed):
        return
    is_safetensors = path.name == ADAPTER_WEIGHTS[0]
    saved = load(path.read_bytes()) if is_safetensors else torch.load(path, weights_only=True)
    tensors = {key: t for key, t in saved.items() if not _is_part_of(key, packed)}
    present = {BASE_LAYER.sub("", strip_wrappers(key)) for key in tensors}
    absent = (key for key in slots if BASE_LAYER.sub("", key) not in present)
    added = {key: values.contiguous() for key in absent if (values := read(slots[key])) is not None}
    if not added and len(tensors) == len(saved):
        return
    if is_safetensors:
        _replace_file(path, save(tensors | added, {"format": "pt"}))
    else:
        torch.save(tensors | added, path)


def _is_part_of(key: str, weights: tuple[str, ...]) -> bool:
    stem, found, _ = strip_wrappers(key).rpartition(".weight_")
    return bool(found) and f"{stem}.weight".endswith(weights)


def _replace_file(path: Path, data: bytes) -> None:
    temporary = path.with_name(f".{path.name}.new")
    temporary.write_bytes(data)
    temporary.replace(path)
