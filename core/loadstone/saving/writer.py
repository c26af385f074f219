"""Writing a model's folder in one transaction."""

from __future__ import annotations

import os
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
    join_names,
    warn,
)
from loadstone.base.request import LoadRequest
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
from loadstone.lora.tensor_samples import find_differing, pick_tensors, sample_checkpoint
from loadstone.model.other_libraries import weights_stem
from loadstone.model.remote_code import PACKAGE_PREFIX
from loadstone.plugins.manager import manager_for
from loadstone.saving import configs
from loadstone.saving.compressed import StoredTensors, compress
from loadstone.saving.existing_files import plan_file_changes
from loadstone.saving.other_model import ModelToSave, strip_versions
from loadstone.saving.safetensors_file import split_into_shards
from loadstone.saving.source_record import SourceRecord
from loadstone.saving.tensor_names import drop_claimed, find_stacks, to_checkpoint_names
from loadstone.saving.transaction import check_space, json_bytes, transaction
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
        is_path = isinstance(folder, str | os.PathLike) and os.fspath(folder)
        if not is_path or "://" in str(folder):
            raise OptionError("The folder to save to must be a path on this machine.")
        if type(max_shard_bytes) is not int or max_shard_bytes < 1:
            raise OptionError(f"max_shard_bytes must be a count of bytes, not {max_shard_bytes!r}.")
        return cls(Path(os.path.expanduser(folder)), max_shard_bytes)  # noqa: PTH111


@dataclass(frozen=True)
class FolderContents:
    """All that is to be written to a folder.

    Attributes:
        tensors: each under all of its tied names in `model`, which may be on the meta device.
        dtype: the dtype to state in the config, or None for the model's.
        files: the source's other files, or None to leave the folder with those that it has.
    """

    tensors: Mapping[tuple[str, ...], Node]
    model: nn.Module
    dtype: torch.dtype | None
    source: SourceRecord
    files: SideFiles | None


@dataclass(frozen=True)
class WrittenFolder:
    """The warnings that a write gave, and why each engine cannot open the folder, or None."""

    warnings: Sequence[str] = ()
    engines: Mapping[str, str | None] | None = None


def write_folder(
    destination: OutputFolder,
    contents: FolderContents,
    progress: bool | None,
    staging_bytes: int = LoadRequest.staging_bytes,
    checkpoints: Sequence[Checkpoint] = (),
) -> WrittenFolder:
    """`checkpoints` are verified before the commit."""
    source = contents.source
    in_place = source.is_at(destination.folder)
    ignored, opened = source.ignored.collect(in_place) if source.ignored else ({}, [])
    stored, config = _to_checkpoint(contents, ignored)
    tensors = {name: stored.tensors[name] for name in sorted(stored.tensors, key=natural_order)}
    stem = weights_stem(contents.model)
    stacks = find_stacks(tensors, contents.model)
    shards = split_into_shards(tensors, destination.max_shard_bytes, stem, stored.forms, stacks)
    weight_map = {key: name for name, shard in shards.items() for key in shard.entries}
    weight_bytes = sum(shard.nbytes for shard in shards.values())
    new = _describe_model(contents, stored, config, destination.folder, in_place)
    warnings = []
    if obstacle := stored.obstacles.transformers:
        servers = stored.obstacles.servers
        others = f"though {' and '.join(servers)}" if servers else "only Loadstone"
        warnings.append(
            f"transformers cannot open {destination.folder}, {others} can: {obstacle}. For a dense "
            "folder that it can open, load or convert with dequantize=True."
        )
    absent = {} if in_place or contents.files is None else dict(contents.files.absent)

    with transaction(destination.folder) as save:
        changes = plan_file_changes(save.folder, new)
        copies = {**changes.to_write, **changes.replaced}
        check_space(save.folder, weight_bytes + sum(file.size for file in copies.values()))
        for name, file in copies.items():
            try:
                save.copy(name, file)
            except CheckpointError as error:  # Such as a log that is being written.
                if name in changes.replaced:
                    raise
                absent[name] = str(error)
        if len(shards) > 1:
            index = {"metadata": {"total_size": weight_bytes}, "weight_map": weight_map}
            save.stage(f"{stem}.safetensors.index.json").write_bytes(json_bytes(index))
        transfers = [t for name, shard in shards.items() for t in shard.create(save.stage(name))]
        with progress_bar("Saving", sum(t.source.nbytes for t in transfers), progress) as advance:
            execute(transfers, staging_bytes, advance)
        check_read(checkpoints, thorough=True)
        check_read(opened)
        save.commit(config, weight_map, changes)
    if absent:
        warnings.append(
            f"The model is saved in {destination.folder} without {join_names(absent)} of its "
            f"source. {next(iter(absent.values()))} Copy what you need by hand."
        )
    warnings += changes.warnings
    for message in warnings:
        warn(message)
    return WrittenFolder(warnings, stored.obstacles.by_engine(contents.model))


def _to_checkpoint(
    contents: FolderContents, ignored: Mapping[str, Node]
) -> tuple[StoredTensors, dict[str, Any]]:
    """The tensors under their published names, and the config."""
    model, source = contents.model, contents.source
    low_bit = {n for tied, node in contents.tensors.items() if holds_encoded(node) for n in tied}
    once = source.shares_ties or bool(low_bit)
    tensors = to_checkpoint_names(contents.tensors, model, source.tensor_names, once)
    config = configs.model_config(model, source.config, source.built_configs, contents.dtype)
    dtype = config.get("dtype") or config.get("torch_dtype")
    stored = compress(tensors, drop_claimed(ignored, model), model, low_bit, dtype)
    if stored.config:
        config["quantization_config"] = stored.config
    return stored, config


def _describe_model(
    contents: FolderContents,
    stored: StoredTensors,
    config: Mapping[str, Any],
    folder: Path,
    in_place: bool,
) -> ModelToSave:
    given = contents.files or SideFiles()
    files, source = {**given.files, **_remote_code_files(contents.model)}, None
    with suppress(CheckpointError):  # Only a model that cannot generate loads with a damaged one.
        source = read_json(files[GENERATION_CONFIG]) if GENERATION_CONFIG in files else None
    if (settings := configs.generation_config(contents.model, source)) not in (None, source):
        files[GENERATION_CONFIG] = MemoryFile.holding(GENERATION_CONFIG, json_bytes(settings or {}))
    generation = [strip_versions(each or {}) for each in (settings, source or settings)]

    def is_saved() -> bool:
        own = {name: lazy(node) for name, node in stored.tensors.items()}
        with suppress(LoadstoneError):
            existing = open_source(LoadRequest(folder), manager_for(None))
            sampled = sample_checkpoint(own, pick_tensors(own))
            return bool(sampled.keys() & existing.keys()) and not find_differing(existing, sampled)
        return False

    loaded_at, leaves_files = contents.source.loaded_at, contents.files is None
    return ModelToSave(
        files, config, generation, in_place, loaded_at, is_saved, stored.version, leaves_files
    )


def _remote_code_files(model: nn.Module) -> dict[str, File]:
    """The code of a class that came with its checkpoint, perhaps from another repository."""
    package = type(model).__module__.partition(".")[0]
    if not package.startswith(PACKAGE_PREFIX):
        return {}
    root = Path(sys.modules[package].__path__[0])
    names = {path.relative_to(root).as_posix(): path for path in root.rglob("*.py")}
    return {name: MemoryFile(name, path.read_bytes) for name, path in names.items()}
