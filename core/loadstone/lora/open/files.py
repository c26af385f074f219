"""The files of one saved adapter. peft is imported only once there is an adapter."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from loadstone.base.errors import CheckpointError, warn, without_secrets
from loadstone.base.request import LoadRequest, Lora
from loadstone.checkpoint import Checkpoint, FileFormat
from loadstone.files.file import File
from loadstone.files.folder import Folder
from loadstone.lora import record
from loadstone.lora.adapter import Adapter
from loadstone.plugins.claims import Claim
from loadstone.plugins.manager import PluginManager
from loadstone.sources.pending import ADAPTER_CONFIG, as_committed
from loadstone.sources.resolve import locate, open_located


def open_adapter(lora: Lora, request: LoadRequest, plugins: PluginManager) -> Adapter:
    request = dataclasses.replace(request.for_lora(lora), weights=True)
    place, formats = locate(request, plugins)
    folder = as_committed(place.answer) if isinstance(place.answer, Folder) else None
    raw = None if folder is None else folder.json(ADAPTER_CONFIG)
    if raw is None or folder is None:
        raise CheckpointError(
            f"{without_secrets(lora.source)} has no {ADAPTER_CONFIG}: it is no adapter."
        )
    file = next((each for each in record.ADAPTER_WEIGHTS if each in folder.names()), None)
    if file is None and folder.selected is None:
        raise CheckpointError(f"{folder.name} has neither {' nor '.join(record.ADAPTER_WEIGHTS)}.")
    own = open_located(place, formats, request, file)
    if not own:
        raise CheckpointError(f"The adapter {folder.name} holds no tensors.")
    extras = _open_extra_weights(Claim(place.plugin, _UnfilteredFolder(folder)), formats, request)
    files = [name for each in (own, *extras) for name in each.files]
    saved = record.read_record(raw, folder.name)
    source, subfolder = absolute_source(lora.source, lora.subfolder)
    return Adapter(
        lora.name or "",
        _parse_config(raw, folder.name),
        Checkpoint(own, name=own.name, format=own.format, folder=own.folder, files=files),
        lora.weight,
        lora.trainable,
        tensors=own,
        extra_tensors={key: tensor for each in extras for key, tensor in each.items()},
        ref=record.AdapterRef(source, folder.revision or lora.revision, subfolder, lora.weight),
        base=saved.base if saved else record.read_peft_base(raw),
        record=saved,
    )


def absolute_source(
    source: str | os.PathLike[str], subfolder: str | os.PathLike[str] | None
) -> tuple[str, str | None]:
    """A source and its subfolder, without secrets, spelt to be found from any directory."""
    text = os.path.expanduser(source)  # noqa: PTH111
    is_glob = re.search(r"[*?\[]", text) and os.path.lexists(Path(text).parts[0])
    if "://" not in text and (os.path.lexists(text) or is_glob):
        return str(Path(text, subfolder or "").absolute()), None
    return without_secrets(text), Path(subfolder).as_posix() if subfolder else None


def _parse_config(raw: Mapping[str, Any], where: str) -> Any:
    import peft

    classes = {str(kind.value): cls for kind, cls in peft.PEFT_TYPE_TO_CONFIG_MAPPING.items()}
    method = raw.get("peft_type")
    if not isinstance(method, str) or method not in classes:
        raise CheckpointError(
            f"{where} has the peft_type {method!r}, which peft {peft.__version__} does not know."
        )
    known = {field.name for field in dataclasses.fields(classes[method]) if field.init}
    # The first peft releases saved merge_weights, which does not change what is computed.
    harmless = {*known, "merge_weights", record.NOTICE_KEY}
    if unknown := sorted(k for k, v in raw.items() if v and k not in harmless):
        warn(
            f"{where} sets {', '.join(unknown)}, which peft {peft.__version__} does not know. "
            "That is ignored, so the adapter may not act as it was trained to. Upgrade peft."
        )
    invalid = f"The {ADAPTER_CONFIG} of {where} is not valid"
    for key, value in raw.items():
        if key in known and _would_be_misread(key, value, classes[method]):
            raise CheckpointError(f"{invalid}: {key} is {value!r}.")
    # peft corrects what older releases saved, and would take a config with no version for its own.
    fields = {**raw, "peft_version": raw.get("peft_version") or "0.0.0"}
    fields = {k: v for k, v in fields.items() if k in known - {"runtime_config", "auto_mapping"}}
    try:
        return classes[method](**classes[method].check_kwargs(**fields))
    except Exception as error:
        raise CheckpointError(f"{invalid}: {error}") from error


def _would_be_misread(key: str, value: Any, config_class: Any) -> bool:
    """Whether peft would take a value for something else, as it takes "false" for true."""

    def is_number(each: object) -> bool:
        return isinstance(each, int | float) and math.isfinite(each)

    def are_indices(each: object) -> bool:
        return isinstance(each, list) and all(isinstance(index, int) for index in each)

    if key in ("r", "lora_alpha") and value is not None:
        return not is_number(value)
    if key in ("rank_pattern", "alpha_pattern") and config_class.__name__ == "LoraConfig":
        return not isinstance(value, dict) or not all(map(is_number, value.values()))
    if key == "trainable_token_indices" and value is not None:
        return not all(map(are_indices, value.values() if isinstance(value, dict) else [value]))
    is_flag = config_class.__dataclass_fields__[key].type in (bool, "bool")
    return is_flag and value not in (True, False, None)


class _UnfilteredFolder(Folder):
    """A folder with all of its files, though the source selected one of them."""

    def __init__(self, folder: Folder):
        self.name, self._folder = folder.name, folder

    def names(self) -> Sequence[str]:
        return self._folder.names()

    def file(self, name: str) -> File:
        return self._folder.file(name)


def _open_extra_weights(
    place: Claim[Any], formats: list[Claim[FileFormat]], request: LoadRequest
) -> list[Checkpoint]:
    found = []
    for name in filter(record.EXTRA_WEIGHTS.fullmatch, place.answer.names()):
        try:
            found.append(open_located(place, formats, request, name))
        except CheckpointError as error:
            # LLaVA's trainer writes an empty dict when it has trained nothing else.
            if "holds no model weights" not in str(error):
                raise
    return found
