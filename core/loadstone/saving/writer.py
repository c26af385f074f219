"""Writing a folder."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from loadstone.base.errors import (
    CheckpointError,
    LoadstoneError,
    OptionError,
    ResourceError,
    join_names,
    warn,
)
from loadstone.base.request import LoadRequest
from loadstone.base.units import format_bytes
from loadstone.checkpoint import Checkpoint
from loadstone.execution.checksums import check_read
from loadstone.execution.executor import execute
from loadstone.execution.progress import progress_bar
from loadstone.files.file import File
from loadstone.files.jsonfile import read_json
from loadstone.files.memory import MemoryFile
from loadstone.files.names import natural_order
from loadstone.lazy.encoded import holds_encoded
from loadstone.lazy.node import Node
from loadstone.lazy.tensor import lazy
from loadstone.lora import samples
from loadstone.model.other_libraries import weights_stem
from loadstone.model.remote_code import PACKAGE_PREFIX
from loadstone.plugins.manager import manager_for
from loadstone.saving import configs, names
from loadstone.saving.compressed import Compressed, compress
from loadstone.saving.foreign import NewModel, without_versions
from loadstone.saving.safetensors_file import into_shards
from loadstone.saving.source_record import SourceRecord
from loadstone.saving.target import changes_for
from loadstone.saving.transaction import as_json, transaction
from loadstone.sources.pending import GENERATION_CONFIG
from loadstone.sources.resolve import open_source
from loadstone.sources.sidefiles import SideFiles

MAX_SHARD_BYTES = 5_000_000_000


@dataclass(frozen=True)
class OutputFolder:
    folder: Path
    max_shard_bytes: int

    @classmethod
    def of(cls, folder: str | os.PathLike[str], max_shard_bytes: int) -> OutputFolder:
        if (
            not isinstance(folder, str | os.PathLike)
            or not os.fspath(folder)
            or "://" in str(folder)
        ):
            raise OptionError("The folder to save to must be a path on this machine.")
        if type(max_shard_bytes) is not int or max_shard_bytes < 1:
            raise OptionError(f"max_shard_bytes must be a count of bytes, not {max_shard_bytes!r}.")
        return cls(Path(os.path.expanduser(folder)), max_shard_bytes)  # noqa: PTH111


@dataclass(frozen=True)
class FolderContents:
    """All that a folder holds.

    Attributes:
        tensors: by all of their names in `model`, which may itself be on the meta device.
        dtype: for the config; by default, the model's.
    """

    tensors: Mapping[tuple[str, ...], Node]
    model: nn.Module
    dtype: torch.dtype | None
    origin: SourceRecord
    files: SideFiles


def write_folder(
    destination: OutputFolder,
    whole: FolderContents,
    progress: bool | None,
    staging_bytes: int = LoadRequest.staging_bytes,
    read: Sequence[Checkpoint] = (),
) -> list[str]:
    """Returns the warnings that it gave. The checkpoints that are `read` are checked whole."""
    in_place = whole.origin.is_at(destination.folder)
    ignored, opened = whole.origin.ignored.collect(in_place) if whole.origin.ignored else ({}, [])
    stored, config = _described(whole, ignored)
    tensors = {name: stored.tensors[name] for name in sorted(stored.tensors, key=natural_order)}
    stem = weights_stem(whole.model)
    shards = into_shards(tensors, destination.max_shard_bytes, stem, stored.scale_dtype)
    weight_map = {key: name for name, shard in shards.items() for key in shard.entries}
    weight_bytes = sum(shard.nbytes for shard in shards.values())
    new = _new_model(whole, stored, config, destination.folder, in_place)
    warnings = []
    if stored.obstacle:
        warnings.append(
            f"transformers cannot open {destination.folder}, only Loadstone can: {stored.obstacle}."
        )
    absent = {} if in_place else dict(whole.files.absent)

    with transaction(destination.folder) as save:
        changes = changes_for(save.folder, new)
        copies = {**changes.written, **changes.replaced}
        _check_space(save.folder, weight_bytes + sum(file.size for file in copies.values()))
        for name, file in copies.items():
            try:
                save.copy(name, file)
            except CheckpointError as error:  # Such as a log that is being written.
                if name in changes.replaced:
                    raise
                absent[name] = str(error)
        if len(shards) > 1:
            index = {"metadata": {"total_size": weight_bytes}, "weight_map": weight_map}
            save.stage(f"{stem}.safetensors.index.json").write_bytes(as_json(index))
        transfers = [t for name, shard in shards.items() for t in shard.create(save.stage(name))]
        with progress_bar("Saving", sum(t.source.nbytes for t in transfers), progress) as advance:
            execute(transfers, staging_bytes, advance)
        check_read(read, thorough=True)
        check_read(opened)
        save.commit(config, weight_map, changes)
    if absent:
        warnings.append(
            f"The model is saved in {destination.folder} without {join_names(absent)} of its "
            f"source. {next(iter(absent.values()))} Copy what you need by hand."
        )
    for message in (warnings := [*warnings, *changes.warnings]):
        warn(message)
    return warnings


def _described(
    whole: FolderContents, ignored: Mapping[str, Node]
) -> tuple[Compressed, dict[str, Any]]:
    """The tensors under their published names, and the config."""
    model, origin = whole.model, whole.origin
    low_bit = {n for tied, node in whole.tensors.items() if holds_encoded(node) for n in tied}
    own = names.published(whole.tensors, model, origin.names, origin.shares_ties or bool(low_bit))
    ignored = names.unclaimed(ignored, model)
    config = configs.model_config(model, origin.config, origin.built, whole.dtype)
    stored = compress(
        own, ignored, model, low_bit, config.get("dtype") or config.get("torch_dtype")
    )
    return stored, config | ({"quantization_config": stored.config} if stored.config else {})


def _new_model(
    whole: FolderContents,
    stored: Compressed,
    config: Mapping[str, Any],
    folder: Path,
    in_place: bool,
) -> NewModel:
    files, source = {**whole.files.files, **_code_of(whole.model)}, None
    with suppress(CheckpointError):  # Only a model that cannot generate loads with a damaged one.
        source = read_json(files[GENERATION_CONFIG]) if GENERATION_CONFIG in files else None
    if (settings := configs.generation_config(whole.model, source)) not in (None, source):
        files[GENERATION_CONFIG] = MemoryFile.holding(GENERATION_CONFIG, as_json(settings or {}))
    generation = [without_versions(each or {}) for each in (settings, source or settings)]

    def is_there() -> bool:
        own = {name: lazy(node) for name, node in stored.tensors.items()}
        with suppress(LoadstoneError):
            there = open_source(LoadRequest(folder), manager_for(None))
            sampled = samples.of_checkpoint(own, samples.one_of_each_kind(own, ()))
            return bool(sampled.keys() & there.keys()) and not samples.differing_tensors(
                there, sampled
            )
        return False

    return NewModel(files, config, generation, in_place, whole.origin.time, is_there)


def _code_of(model: nn.Module) -> dict[str, File]:
    """That of a class which came with its checkpoint, perhaps from another repository."""
    package = type(model).__module__.partition(".")[0]
    if not package.startswith(PACKAGE_PREFIX):
        return {}
    root = Path(sys.modules[package].__path__[0])
    names = {path.relative_to(root).as_posix(): path for path in root.rglob("*.py")}
    return {name: MemoryFile(name, path.read_bytes) for name, path in names.items()}


def _check_space(folder: Path, needed: int) -> None:
    usage = shutil.disk_usage(folder)
    # Some network file systems report no size at all.
    if usage.total and needed > usage.free:
        raise ResourceError(
            f"Saving needs {format_bytes(needed)} beside what {folder} holds, and its disk has "
            f"{format_bytes(usage.free)} free. What it held is unchanged."
        )
