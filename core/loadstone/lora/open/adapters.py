"""All the adapters that a request names, with their names and which of them are active."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import posixpath
import re
from collections.abc import Sequence

from loadstone.base.errors import CheckpointError, OptionError, join_names, warn
from loadstone.base.request import LoadRequest, Lora
from loadstone.checkpoint import Checkpoint
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import read_json
from loadstone.lora.adapter import Adapter
from loadstone.lora.open.files import open_adapter
from loadstone.lora.record import ADAPTER_WEIGHTS, AdapterStatus, read_record
from loadstone.plugins.manager import PluginManager
from loadstone.sources.pending import ADAPTER_CONFIG, CONFIG, PendingSave, as_committed
from loadstone.sources.resolve import locate

_MODEL_WEIGHTS = ("model.safetensors", "model-", "pytorch_model", "consolidated")


def is_adapter(request: LoadRequest, place: Checkpoint | Folder) -> bool:
    """Whether the source is itself an adapter, or a folder of adapters."""
    if not isinstance(place, Folder):
        return False
    place = as_committed(place)
    if place.selected is not None:
        return ADAPTER_CONFIG in place.names() and bool(set(place.selected) & set(ADAPTER_WEIGHTS))
    has_model = any(name.startswith(_MODEL_WEIGHTS) for name in place.names())
    if ADAPTER_CONFIG not in place.names():
        return not has_model and CONFIG not in place.names() and bool(_read_status(place))
    if has_model and not request.loras:
        warn(f"{place.name} holds a model and an adapter. To apply that, pass it as lora=.")
    return not has_model


def open_adapters(
    request: LoadRequest, plugins: PluginManager, source: Lora | None = None
) -> list[Adapter]:
    """Open the adapters of `source` and then those of ``lora=``, each of them once."""
    own = [] if source is None else _open_with_siblings(source, request, plugins)
    # A saved adapter goes on training by itself only if lora= adds no other.
    if len(own) == 1 and (record := own[0].record) and not request.loras:
        own = [dataclasses.replace(own[0], was_training=record.name in record.status.trainable)]
    given: list[Adapter] = []
    for lora in request.loras:
        if not isinstance(lora, Lora):
            given.append(Adapter("", copy.deepcopy(lora)))
            continue
        for adapter in _open_with_siblings(lora, request, plugins):
            same = find_same(adapter, given)
            if same is None:
                given.append(adapter)
            elif _options(same) != _options(adapter):
                raise OptionError(
                    f"lora= has {adapter.label} twice, with different options. Give it once: "
                    "weight= scales it, and the model's load_adapter adds an inactive copy."
                )
    # If lora= names the source again, the options in lora= win.
    own = [find_same(each, given) or each for each in own]
    others = [each for each in given if all(each is not other for other in own)]
    return _assign_names([*own, *others])


def _options(adapter: Adapter) -> tuple[object, ...]:
    return adapter.name, adapter.weight, adapter.trainable, adapter.active


def find_same(adapter: Adapter, others: Sequence[Adapter]) -> Adapter | None:
    return next((other for other in others if _is_same(adapter, other)), None)


def _is_same(first: Adapter, second: Adapter) -> bool:
    """Whether both are the same saved adapter, however its path was spelt."""
    files = []
    for checkpoint in (first.checkpoint, second.checkpoint):
        if checkpoint is None or checkpoint.folder is None:
            return False
        files.append(checkpoint.folder.file(checkpoint.files[0]))
    a, b = (file.path for file in files)
    if a is None or b is None:
        assert first.ref and second.ref
        same = files[0].name == files[1].name and first.ref.revision == second.ref.revision
    else:
        same = a.samefile(b) if a.exists() and b.exists() else a == b
    # The Hub's cache keeps one file for equal weights, whatever their configs.
    return bool(same and first.config == second.config)


def _assign_names(adapters: Sequence[Adapter]) -> list[Adapter]:
    taken = [adapter.name for adapter in adapters if adapter.name]
    if duplicate := next((name for name in taken if taken.count(name) > 1), None):
        raise OptionError(f"Two adapters in lora= have the same name, {duplicate!r}.")
    result = []
    for index, adapter in enumerate(adapters):
        names = (f"adapter_{each}" if each else "default" for each in itertools.count(index))
        taken.append(adapter.name or next(name for name in names if name not in taken))
        result.append(dataclasses.replace(adapter, name=taken[-1]))
    return result


def _read_siblings(folder: Folder) -> dict[str, dict[str, object]]:
    """The config of the adapter in each subfolder that has one."""
    found = {}
    for name in folder.names():
        if name.endswith("/") and not name.startswith((".", "checkpoint-")):
            try:
                config = read_json(folder.file(name + ADAPTER_CONFIG))
                if pending := PendingSave.of(config, folder.name, ADAPTER_CONFIG):
                    config = read_json(folder.file(name + pending.staged[ADAPTER_CONFIG]))
                found[name.rstrip("/")] = config
            except CheckpointError:
                continue
    return found


def _read_status(folder: Folder) -> AdapterStatus | None:
    """The status of adapters that were saved together, none of which is named "default"."""
    records = (
        (name, read_record(raw, folder.name)) for name, raw in _read_siblings(folder).items()
    )
    found = {record.status for name, record in records if record and record.name == name}
    if len(found) > 1:
        names = sorted({name for each in found for name in each.names})
        raise CheckpointError(
            f"{folder.name} holds adapters from different saves: {join_names(names)}. Give the "
            "subfolder of one."
        )
    return next(iter(found), None)


def _open_with_siblings(lora: Lora, request: LoadRequest, plugins: PluginManager) -> list[Adapter]:
    """Open an adapter, and those that were saved with it in subfolders of their names."""
    folder = locate(request.for_lora(lora), plugins)[0].answer
    if not isinstance(folder, Folder) or folder.selected is not None:
        return [open_adapter(lora, request, plugins)]
    status = None if ADAPTER_CONFIG in folder.names() else _read_status(folder)
    found = {}
    if status is None:
        first = found["default"] = open_adapter(lora, request, plugins)
        if first.record is None and not request.loras and (others := _read_siblings(folder)):
            warn(
                f"{folder.name} does not record whether the adapters in its subfolders were "
                f"active, so these are left out: {join_names(others)}. To add one, pass it as "
                "lora=."
            )
        if first.record is None or first.record.name != "default":
            return [first]
        status = first.record.status
    for name in (name for name in status.names if name not in found):
        if f"{name.partition('/')[0]}/" in folder.names():
            inner = posixpath.join(lora.subfolder or "", name)
            revision = folder.revision or lora.revision
            found[name] = open_adapter(
                dataclasses.replace(lora, subfolder=inner, revision=revision), request, plugins
            )
        elif name in status.active and (name != "default" or len(status.names) > 1):
            warn(
                f"{folder.name} lacks the adapter {name!r}, which was active when it was saved. If "
                f"that is meant, give the {ADAPTER_WEIGHTS[0]} of one adapter as the source."
            )
    if len(found) == 1:
        name, adapter = found.popitem()
        return [dataclasses.replace(adapter, name=lora.name or _custom_name(name))]
    training = status.trainable or (status.active if lora.trainable else ())
    names = [name for name in status.names if name in found]
    return [
        dataclasses.replace(
            found[name],
            name=(lora.name if name == names[0] else None) or _custom_name(name),
            active=name in status.active,
            trainable=lora.trainable and name in training,
            was_training=name in training,
        )
        for name in names
    ]


def _custom_name(name: str) -> str:
    """An adapter keeps a name that a user gave it, and loses one from `_assign_names`."""
    return "" if re.fullmatch(r"default|adapter_\d+", name) else name
