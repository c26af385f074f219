"""Writing a folder."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from loadstone.errors import OptionError, ResourceError
from loadstone.execution.executor import execute
from loadstone.execution.progress import progress_bar
from loadstone.files.weightset import natural_order
from loadstone.lazy.encoded import holds_encoded
from loadstone.lazy.node import Node
from loadstone.request import LoadRequest
from loadstone.saving import description
from loadstone.saving.shards import into_shards
from loadstone.saving.transaction import as_json, transaction
from loadstone.units import format_bytes

MAX_SHARD_BYTES = 5_000_000_000


@dataclass(frozen=True)
class Destination:
    folder: Path
    max_shard_bytes: int

    @classmethod
    def of(cls, folder: str | os.PathLike[str], max_shard_bytes: int) -> Destination:
        if (
            not isinstance(folder, str | os.PathLike)
            or not os.fspath(folder)
            or "://" in str(folder)
        ):
            raise OptionError("The folder to save to must be a path on this machine.")
        if type(max_shard_bytes) is not int or max_shard_bytes < 1:
            raise OptionError(f"max_shard_bytes must be a count of bytes, not {max_shard_bytes!r}.")
        return cls(Path(os.path.expanduser(folder)), max_shard_bytes)  # noqa: PTH111


def write_folder(
    destination: Destination,
    nodes: Mapping[str, Node],
    model: nn.Module,
    dtype: torch.dtype | None,
    companions: Mapping[str, bytes],
    progress: bool | None,
    staging_bytes: int = LoadRequest.staging_bytes,
) -> None:
    """Save `nodes`, which have `model`'s names. The model itself may be on the meta device."""
    stored, transposed = description.as_stored(description.published_names(nodes, model))
    config = description.model_config(model, dtype)
    low_bit = {name for name, node in nodes.items() if holds_encoded(node)}
    if scheme := description.quantization_config(stored, transposed, model, low_bit):
        config["quantization_config"] = scheme
    shards = into_shards(
        {n: stored[n] for n in sorted(stored, key=natural_order)}, destination.max_shard_bytes
    )
    weight_map = {key: name for name, shard in shards.items() for key in shard.entries}
    weight_bytes = sum(shard.nbytes for shard in shards.values())
    files = {**companions, **description.model_files(model)}
    if len(shards) > 1:
        index = {"metadata": {"total_size": weight_bytes}, "weight_map": weight_map}
        files["model.safetensors.index.json"] = as_json(index)

    with transaction(destination.folder) as save:
        _check_space(save.folder, weight_bytes + sum(map(len, files.values())))
        for name, data in files.items():
            save.stage(name).write_bytes(data)
        transfers = [t for name, shard in shards.items() for t in shard.create(save.stage(name))]
        with progress_bar("Saving", sum(t.source.nbytes for t in transfers), progress) as advance:
            execute(transfers, staging_bytes, advance)
        save.commit(config, weight_map)


def _check_space(folder: Path, needed: int) -> None:
    usage = shutil.disk_usage(folder)
    # Some network file systems report no size at all.
    if usage.total and needed > usage.free:
        raise ResourceError(
            f"Saving needs {format_bytes(needed)} beside what {folder} holds, and its disk has "
            f"{format_bytes(usage.free)} free. What it held is unchanged."
        )
