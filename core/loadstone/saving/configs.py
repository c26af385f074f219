"""A saved model's configs: the source's own fields, changed only where the model's differ.

transformers respells fields as it reads them, and other versions and engines do not know the new
spellings. Each result is read back as transformers would read it, and must equal the model's.
"""

from __future__ import annotations

import copy
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from loadstone.base.errors import LoadstoneError
from loadstone.base.units import dtype_name
from loadstone.model import bridge
from loadstone.model.config import config_class, drop_mlx_field
from loadstone.model.from_pretrained import generation_config_to_save
from loadstone.model.other_libraries import saved_settings
from loadstone.sources.pending import PENDING

Fields = dict[str, Any]
_Change = tuple[tuple[str, ...], Any, Any]

_ABSENT = object()
_DTYPES = ("dtype", "torch_dtype")
_FILE_FIELDS = ("quantization_config", "transformers_weights", PENDING)
_NOT_COMPARED = (*_DTYPES, *_FILE_FIELDS, "transformers_version", "_name_or_path", "architectures")
_ROPE = "rope_parameters"
_TOP_LEVEL_ROPE = ("rope_theta", "partial_rotary_factor")
_MAX_ROUNDS = 3


def model_config(
    model: nn.Module,
    source: Mapping[str, Any] | None,
    built: Sequence[PreTrainedConfig],
    dtype: torch.dtype | None,
) -> Fields:
    """`built` has the config before and after the class's constructor, if that is known."""
    if not isinstance(model, PreTrainedModel):
        return _without_mlx_field(_without_file_fields({**(source or {}), **saved_settings(model)}))
    config = copy.deepcopy(model.config)
    config.dtype = dtype or _main_dtype(model)
    cls = type(config)

    def read(raw: Fields) -> Fields:
        fields = {k: v for k, v in bridge.decode_config(raw).items() if k != "model_type"}
        return _comparable_fields(cls.from_dict(fields))

    raw = _find_source_fields(source, cls)
    wanted = _comparable_fields(config)
    # A constructor may edit its config, and would do so a second time to the edited one.
    edits = _diff(_comparable_fields(built[0]), _comparable_fields(built[1])) if built else ()
    for (*parents, key), before, after in edits:
        table = functools.reduce(lambda fields, name: fields.get(name, {}), parents, wanted)
        if before is not _ABSENT and table.get(key) == after:
            table[key] = before
    patched = raw and _patch(_without_file_fields(raw), read, wanted, cls.attribute_map)
    fields = patched or _without_file_fields(json.loads(config.to_json_string()))
    if type(model).__name__ not in (fields.get("architectures") or ()):
        fields["architectures"] = [type(model).__name__]
    fields.setdefault("model_type", cls.model_type)
    _set_dtype(fields, dtype_name(config.dtype))
    return _without_mlx_field(fields)


def generation_config(model: nn.Module, source: Mapping[str, Any] | None) -> Fields | None:
    if not isinstance(model, PreTrainedModel) or not model.can_generate():
        return None if source is None else dict(source)
    settings: Any = generation_config_to_save(model)

    def read(raw: Fields) -> Fields:
        return _comparable_fields(type(settings).from_dict(copy.deepcopy(raw)))

    raw = copy.deepcopy(dict(source or {}))
    patched = raw and _patch(raw, read, _comparable_fields(settings), {})
    fields: Fields = patched or json.loads(settings.to_json_string())
    return fields


def _comparable_fields(config: PreTrainedConfig | GenerationConfig) -> Fields:
    def kept(fields: Fields) -> Fields:
        return {
            key: kept(value) if isinstance(value, dict) and "model_type" in value else value
            for key, value in fields.items()
            if key not in _NOT_COMPARED
        }

    return kept(json.loads(config.to_json_string(use_diff=False)))


def _find_source_fields(
    source: Mapping[str, Any] | None, cls: type[PreTrainedConfig]
) -> Fields | None:
    """The source's fields for this class of config, which may be a sub-config of the source's."""
    if source is None:
        return None
    for part in (source, *(each for each in source.values() if isinstance(each, dict))):
        if part.get("model_type", cls.model_type if part is source else None) == cls.model_type:
            return dict(part)
    try:
        return dict(source) if config_class(source, "the source") is cls else None
    except LoadstoneError:
        return None


def _without_file_fields(raw: Mapping[str, Any]) -> Fields:
    return {
        key: _without_file_fields(value) if isinstance(value, dict) else copy.deepcopy(value)
        for key, value in raw.items()
        if key not in _FILE_FIELDS
    }


def _without_mlx_field(fields: Fields) -> Fields:
    for part in (fields, fields.get("text_config", {})):
        drop_mlx_field(part)
    return fields


def _patch(
    raw: Fields, read: Callable[[Fields], Fields], wanted: Fields, aliases: Mapping[str, str]
) -> Fields | None:
    """Change `raw` until transformers reads it as `wanted`. Returns None if that fails."""
    for attempt in range(_MAX_ROUNDS + 1):
        try:
            changes = list(_diff(read(raw), wanted))
        except Exception:  # A config class may raise anything at fields that it finds invalid.
            return None
        if not changes:
            return raw
        for path, old, new in changes:
            # One change may alter what a class derives, which the next round then has to state.
            _apply_change(raw, path, old, new, aliases, keep_spelling=attempt == 0)
    return None


def _diff(old: Fields, new: Fields, path: tuple[str, ...] = ()) -> Iterator[_Change]:
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
        if before == after or (path, key) == ((), "model_type"):
            continue
        if isinstance(before, dict) and isinstance(after, dict) and "model_type" in after:
            yield from _diff(before, after, (*path, key))
        else:
            yield (*path, key), before, after


def _apply_change(
    raw: Fields,
    path: tuple[str, ...],
    old: Any,
    new: Any,
    aliases: Mapping[str, str],
    keep_spelling: bool,
) -> None:
    *parents, key = path
    table = raw
    for parent in parents:
        # Some composite models were published with their text config's fields at the top.
        is_flat = keep_spelling and parent == "text_config" and parent not in table
        if not is_flat and not isinstance(table.get(parent), dict):
            table[parent] = {}
        table = table if is_flat else table[parent]
    if key == _ROPE and key not in table and keep_spelling and isinstance(new, dict):
        _respell_rope(table, old if isinstance(old, dict) else {}, new)
        return
    names = {alias for alias in table if aliases.get(alias) == key and not parents}
    if key == _ROPE:
        # The old spellings would override the new one.
        for name in ("rope_scaling", *_TOP_LEVEL_ROPE, *names):
            table.pop(name, None)
        names.clear()
    if key in table or not names:
        names.add(key)
    for name in names:
        if new is _ABSENT:
            table.pop(name, None)
        else:
            table[name] = copy.deepcopy(new)
    if key == "id2label" and "num_labels" in table and isinstance(new, dict):
        table["num_labels"] = len(new)


def _respell_rope(table: Fields, old: Fields, new: Fields) -> None:
    """Write RoPE settings as transformers 4 did, as ``rope_theta`` and ``rope_scaling``."""
    for name, settings in new.items():
        if isinstance(settings, dict) and settings != old.get(name):  # One for each kind of layer.
            _respell_rope(table, old.get(name) or {}, settings)
    if any(isinstance(settings, dict) for settings in new.values()):
        return
    scaling, old_scaling = dict(new), dict(old)
    for name in _TOP_LEVEL_ROPE:
        before, after = old_scaling.pop(name, None), scaling.pop(name, None)
        if before != after:
            keys = [k for k in table if k.startswith(("rope_", "rotary_")) and table[k] == before]
            table[keys[0] if len(keys) == 1 and before is not None else name] = after
    if scaling != old_scaling:
        table["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling


def _set_dtype(fields: Fields, dtype: str) -> None:
    """Use the source's name for the field. A sub-config that had the same dtype follows."""
    stated = [key for key in _DTYPES if fields.get(key)]
    before = fields[stated[0]] if stated else None
    for part in fields.values():
        if isinstance(part, dict) and before not in (None, dtype):
            part.update({key: dtype for key in _DTYPES if part.get(key) == before})
    fields.update(dict.fromkeys(stated or ["dtype"], dtype))


def _main_dtype(model: PreTrainedModel) -> torch.dtype:
    """`model.dtype` is the first parameter's, which may be one that is kept in float32."""
    dtypes = [p.dtype for p in model.parameters() if p.is_floating_point() and not p.is_meta]
    stated = model.config.dtype
    if isinstance(stated, torch.dtype) and stated in dtypes:
        return stated
    return dtypes[0] if dtypes else model.dtype
