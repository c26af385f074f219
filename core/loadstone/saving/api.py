"""`save`. Pickled models name this module."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial

from torch import nn

from loadstone.base.errors import OptionError, warn
from loadstone.distributed.rank_group import rank_group
from loadstone.execution.modes import weight_mode
from loadstone.model.holding import ranks_of
from loadstone.model.tokenizer import tokenizer_from
from loadstone.plugins.manager import PluginManager, manager_for
from loadstone.saving.adapters import save_adapters
from loadstone.saving.deferred_checks import run_deferred_checks
from loadstone.saving.full_tensors import gather_full_tensors
from loadstone.saving.output_file import OutputPath, choose_output
from loadstone.saving.plain_model import dense_view, is_fsdp_module, unwrap_model
from loadstone.saving.source_record import SourceRecord, get_source_record
from loadstone.saving.state_dict import local_shards, tensors_of_model
from loadstone.saving.writer import MAX_SHARD_BYTES, FolderContents, OutputFolder, write_folder
from loadstone.sources.sidefiles import SideFiles


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    progress: bool | None = None,
    plugins: PluginManager | Sequence[object] | None = None,
) -> None:
    """Write a model, dense or low-bit, as a Hugging Face folder.

    `folder` may also name a file, such as ``model.gguf``, if a plugin writes that kind.

    The folder also gets the rest of the model's source: the tokenizer and the other files as they
    were at the load, the tensors that the class ignores, and the source's own config fields and
    tensor names. Of a model with peft adapters, only the adapters are saved.

    If the save is interrupted, the folder holds either the previous model or this one, complete.
    Its other files stay, and it may be the folder that the model was loaded from.

    Call it on every rank of a model that was loaded with a strategy. The main rank writes, fetching
    the other ranks' shards block by block, and all ranks return when it has finished.
    """
    destination = choose_output(folder, max_shard_bytes, manager_for(plugins))
    if not isinstance(model, nn.Module):
        raise OptionError(f"save needs a torch.nn.Module, not {type(model).__name__}.")
    save_model(model, destination, progress)


def save_model(
    model: nn.Module,
    destination: OutputFolder | OutputPath,
    progress: bool | None,
    with_side_files: bool = True,
) -> None:
    # A module that is still all-gathered holds copies, which may be rounded or out of date.
    for module in filter(is_fsdp_module, model.modules()):
        module.reshard()  # type: ignore[operator]
    ranks, model = ranks_of(model), unwrap_model(model)
    if isinstance(destination, OutputPath) and hasattr(model, "peft_config"):
        raise OptionError(
            f"{destination.path} would hold a whole model, and this one has adapters. Save them to "
            "a folder, and convert the base with that folder as lora=."
        )
    with (
        weight_mode(),
        rank_group(ranks, "saving") as group,
        gather_full_tensors(group, local_shards(model)) as full_tensors,
    ):
        if full_tensors is None:
            return
        if isinstance(destination, OutputFolder) and hasattr(model, "peft_config"):
            save_adapters(model, destination.folder, full_tensors)
            return
        run_deferred_checks(model)
        tensors, source = tensors_of_model(model, full_tensors), get_source_record(model)
        view, files = dense_view(model), source.files() if with_side_files else SideFiles()
        if isinstance(destination, OutputFolder):
            copied = files if with_side_files else None
            write_folder(destination, FolderContents(tensors, view, None, source, copied), progress)
        else:
            _warn_if_resized(model, source, destination)
            tokenizer = partial(tokenizer_from, files, "this model's source", view, False)
            destination.write(destination.describe(tensors, view, files, tokenizer), progress)


def _warn_if_resized(model: nn.Module, source: SourceRecord, destination: OutputPath) -> None:
    """A folder's tokenizer can be replaced after the save, and that within a file cannot."""
    config = source.built_configs[-1].to_dict() if source.built_configs else source.config or {}
    loaded = source.grown_from or config.get("vocab_size")
    size = getattr(getattr(model, "config", None), "vocab_size", None)
    if loaded and size and size != loaded:
        warn(
            f"The vocabulary was resized from {loaded:,} to {size:,} tokens, and "
            f"{destination.path} gets the tokenizer as it was at the load. To keep added tokens, "
            "save the model and your tokenizer to a folder, and convert that folder."
        )
