"""`save`. Pickled models name this module."""

from __future__ import annotations

import os

from torch import nn

from loadstone.base.errors import OptionError
from loadstone.distributed.rank_group import rank_group
from loadstone.execution.modes import weight_mode
from loadstone.model.holding import ranks_of
from loadstone.saving import contents
from loadstone.saving.adapters import save_adapters
from loadstone.saving.deferred_checks import run_deferred_checks
from loadstone.saving.full_tensors import gathered
from loadstone.saving.source_record import source_of
from loadstone.saving.wrappers import unwrapped
from loadstone.saving.writer import MAX_SHARD_BYTES, FolderContents, OutputFolder, write_folder


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    progress: bool | None = None,
) -> None:
    """Write a model, dense or low-bit, as a Hugging Face folder, with all else of its source.

    That is the tokenizer and the other files as they were at the load, the tensors that the class
    ignores, and the source's own config fields and tensor names.

    Whenever this stops, the folder holds the model that it held before or this one, whole. Other
    files in it stay, and it may be the folder that the model was loaded from. Of a model with peft
    adapters, only those are saved.

    Call it on every rank of a model that was loaded with a strategy. The first rank writes, taking
    the others' parts block by block, and all return when it has finished.
    """
    destination = OutputFolder.of(folder, max_shard_bytes)
    if not isinstance(model, nn.Module):
        raise OptionError(f"save needs a torch.nn.Module, not {type(model).__name__}.")
    contents.reshard(model)
    ranks, model = ranks_of(model), unwrapped(model)
    with (
        weight_mode(),
        rank_group(ranks, "saving") as group,
        gathered(group, contents.local_shards(model)) as wholes,
    ):
        if wholes is None:
            return
        if hasattr(model, "peft_config"):
            save_adapters(model, destination.folder, wholes)
        else:
            run_deferred_checks(model)
            tensors, origin = contents.of_model(model, wholes), source_of(model)
            whole = FolderContents(
                tensors, contents.dense_outline(model), None, origin, origin.files()
            )
            write_folder(destination, whole, progress)
