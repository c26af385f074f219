"""Opening the adapters that a request names. peft is imported only if there is one."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import os
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from loadstone.base.errors import CheckpointError, OptionError, join_names, warn, without_secrets
from loadstone.base.request import LoadRequest, Lora
from loadstone.checkpoint import Checkpoint
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import read_json
from loadstone.lora.adapter import Adapter
from loadstone.lora.configs import parse_config
from loadstone.lora.extras import extras_in
from loadstone.lora.record import CONFIG, WEIGHTS, Merged, Selection, named_base, record_in
from loadstone.plugins.manager import PluginManager
from loadstone.sources.pending import PendingSave, as_committed
from loadstone.sources.resolve import locate, open_located

_FULL_WEIGHTS = ("model.safetensors", "model-", "pytorch_model", "consolidated")


def is_adapter(request: LoadRequest, place: Checkpoint | Folder) -> bool:
    """Whether the source is itself an adapter, or a folder of adapters."""
    if not isinstance(place, Folder):
        return False
    place = as_committed(place)
    if place.selected is not None:
        return CONFIG in place.names() and bool(set(place.selected) & set(WEIGHTS))
    has_model = any(name.startswith(_FULL_WEIGHTS) for name in place.names())
    if CONFIG not in place.names():
        return not has_model and "config.json" not in place.names() and bool(_selection(place))
    if has_model and not request.loras:
        warn(f"{place.name} holds a model and an adapter. To apply that, pass it as lora=.")
    return not has_model


def open_adapters(
    request: LoadRequest, plugins: PluginManager, source: Lora | None = None
) -> list[Adapter]:
    """The adapters of `source`, if that is one, and then those of ``lora=``. Each comes once."""
    own = [] if source is None else _open_all(source, request, plugins)
    # Beside others that lora= adds, an adapter trains only if it is told to.
    if len(own) == 1 and (record := own[0].record) and not request.loras:
        own = [dataclasses.replace(own[0], was_training=record.name in record.selection.trainable)]
    given: list[Adapter] = []
    for lora in request.loras:
        if not isinstance(lora, Lora):
            given.append(Adapter("", copy.deepcopy(lora)))
            continue
        for adapter in _open_all(lora, request, plugins):
            twin = next((each for each in given if is_same(each, adapter)), None)
            if twin is None:
                given.append(adapter)
            elif _options(twin) != _options(adapter):
                raise OptionError(
                    f"lora= has {adapter.label} twice, with different options. Give it once: "
                    "weight= scales it, and the model's load_adapter adds an inactive copy."
                )
    # Where the source is given again, the options that it has there count.
    own = [next((twin for twin in given if is_same(twin, each)), each) for each in own]
    return _named([*own, *(each for each in given if not any(each is twin for twin in own))])


def _options(adapter: Adapter) -> tuple[object, ...]:
    return adapter.name, adapter.weight, adapter.trainable, adapter.active


def is_same(first: Adapter, second: Adapter) -> bool:
    """Whether both are one saved adapter, however the way to it was spelt."""
    files = []
    for checkpoint in (first.checkpoint, second.checkpoint):
        if checkpoint is None or checkpoint.folder is None:
            return False
        files.append(checkpoint.folder.file(checkpoint.files[0]))
    a, b = (file.path for file in files)
    if a is None or b is None:
        assert first.place and second.place
        same = files[0].name == files[1].name and first.place.revision == second.place.revision
    else:
        same = a.samefile(b) if a.exists() and b.exists() else a == b
    # The Hub's cache keeps one file for equal weights, whatever their configs.
    return bool(same and first.config == second.config)


def _named(adapters: Sequence[Adapter]) -> list[Adapter]:
    taken = [adapter.name for adapter in adapters if adapter.name]
    if twice := next((name for name in taken if taken.count(name) > 1), None):
        raise OptionError(f"Two adapters in lora= have the same name, {twice!r}.")
    result = []
    for index, adapter in enumerate(adapters):
        names = (f"adapter_{each}" if each else "default" for each in itertools.count(index))
        taken.append(adapter.name or next(name for name in names if name not in taken))
        result.append(dataclasses.replace(adapter, name=taken[-1]))
    return result


def _subfolders(folder: Folder) -> dict[str, dict[str, object]]:
    """The config of the adapter in each subfolder that has one."""
    found = {}
    for name in folder.names():
        if name.endswith("/") and not name.startswith((".", "checkpoint-")):
            try:
                config = read_json(folder.file(name + CONFIG))
                if pending := PendingSave.of(config, folder.name, CONFIG):
                    config = read_json(folder.file(name + pending.staged[CONFIG]))
                found[name.rstrip("/")] = config
            except CheckpointError:
                continue
    return found


def _selection(folder: Folder) -> Selection | None:
    """Of adapters that were saved together, if none of them is named "default"."""
    records = ((name, record_in(raw, folder.name)) for name, raw in _subfolders(folder).items())
    found = {record.selection for name, record in records if record and record.name == name}
    if len(found) > 1:
        names = sorted({name for each in found for name in each.names})
        raise CheckpointError(
            f"{folder.name} holds adapters from different saves: {join_names(names)}. Give the "
            "subfolder of one."
        )
    return next(iter(found), None)


def _open_all(lora: Lora, request: LoadRequest, plugins: PluginManager) -> list[Adapter]:
    """An adapter, and those that were saved with it in subfolders of their names."""
    folder = locate(request.for_lora(lora), plugins)[0].answer
    if not isinstance(folder, Folder) or folder.selected is not None:
        return [open_one(lora, request, plugins)]
    selection = None if CONFIG in folder.names() else _selection(folder)
    found = {}
    if selection is None:
        first = found["default"] = open_one(lora, request, plugins)
        if first.record is None and not request.loras and (others := _subfolders(folder)):
            warn(
                f"{folder.name} does not record whether the adapters in its subfolders were "
                f"active, so these are left out: {join_names(others)}. To add one, pass it as "
                "lora=."
            )
        if first.record is None or first.record.name != "default":
            return [first]
        selection = first.record.selection
    for name in (name for name in selection.names if name not in found):
        if f"{name.partition('/')[0]}/" in folder.names():
            inner = posixpath.join(lora.subfolder or "", name)
            revision = folder.revision or lora.revision
            found[name] = open_one(
                dataclasses.replace(lora, subfolder=inner, revision=revision), request, plugins
            )
        elif name in selection.active and (name != "default" or len(selection.names) > 1):
            warn(
                f"{folder.name} lacks the adapter {name!r}, which was active when it was saved. If "
                f"that is meant, give the {WEIGHTS[0]} of one adapter as the source."
            )
    if len(found) == 1:
        return [dataclasses.replace(each, name=lora.name or _own(n)) for n, each in found.items()]
    training = selection.trainable or (selection.active if lora.trainable else ())
    names = [name for name in selection.names if name in found]
    return [
        dataclasses.replace(
            found[name],
            name=(lora.name if name == names[0] else None) or _own(name),
            active=name in selection.active,
            trainable=lora.trainable and name in training,
            was_training=name in training,
        )
        for name in names
    ]


def _own(name: str) -> str:
    """The name that an adapter keeps. One that `_named` gave it may be given anew."""
    return "" if re.fullmatch(r"default|adapter_\d+", name) else name


def open_one(lora: Lora, request: LoadRequest, plugins: PluginManager) -> Adapter:
    request = dataclasses.replace(request.for_lora(lora), weights=True)
    place, formats = locate(request, plugins)
    folder = as_committed(place.answer) if isinstance(place.answer, Folder) else None
    raw = None if folder is None else folder.json(CONFIG)
    if raw is None or folder is None:
        raise CheckpointError(f"{without_secrets(lora.source)} has no {CONFIG}: it is no adapter.")
    file = next((each for each in WEIGHTS if each in folder.names()), None)
    if file is None and folder.selected is None:
        raise CheckpointError(f"{folder.name} has neither {' nor '.join(WEIGHTS)}.")
    own = open_located(place, formats, request, file)
    if not own:
        raise CheckpointError(f"The adapter {folder.name} holds no tensors.")
    extras = extras_in(folder, place.plugin, formats, request)
    files = [name for each in (own, *extras) for name in each.files]
    record = record_in(raw, folder.name)
    source, subfolder = anchored(lora.source, lora.subfolder)
    return Adapter(
        lora.name or "",
        parse_config(raw, folder.name),
        Checkpoint(own, name=own.name, format=own.format, folder=own.folder, files=files),
        lora.weight,
        lora.trainable,
        tensors=own,
        extras={key: tensor for each in extras for key, tensor in each.items()},
        place=Merged(source, folder.revision or lora.revision, subfolder, lora.weight),
        base=record.base if record else named_base(raw),
        record=record,
    )


def anchored(
    source: str | os.PathLike[str], subfolder: str | os.PathLike[str] | None
) -> tuple[str, str | None]:
    """A source and its subfolder, without secrets, as another working directory finds them."""
    text = os.path.expanduser(source)  # noqa: PTH111
    is_glob = re.search(r"[*?\[]", text) and os.path.lexists(Path(text).parts[0])
    if "://" not in text and (os.path.lexists(text) or is_glob):
        return str(Path(text, subfolder or "").absolute()), None
    return without_secrets(text), Path(subfolder).as_posix() if subfolder else None
