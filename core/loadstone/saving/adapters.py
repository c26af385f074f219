"""Saving a model's peft adapters."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import PreTrainedModel

from loadstone.base.errors import OptionError
from loadstone.base.request import LoadRequest
from loadstone.checksums.manifest import sha256
from loadstone.execution.executor import execute
from loadstone.files.file import LocalFile
from loadstone.lazy.encoded import holds_encoded
from loadstone.lazy.node import InMemory, Node
from loadstone.lazy.tensor import as_lazy, lazy
from loadstone.lora.record import ADAPTER_WEIGHTS, EXTRA_WEIGHTS, adapter_folder
from loadstone.lora.save import hooks
from loadstone.model.slots import Slot
from loadstone.saving.existing_files import REPLACED_FOLDER, FileChanges, holds_a_model
from loadstone.saving.safetensors_file import split_into_shards
from loadstone.saving.state_dict import tensors_of_model
from loadstone.saving.transaction import Transaction, transaction
from loadstone.sources.pending import ADAPTER_CONFIG


def save_adapters(model: Any, folder: Path, full_tensors: Mapping[str, Node]) -> None:
    """peft writes to a scratch folder, and a transaction moves each adapter's files to its folder.

    All the transactions are staged before the first commits, so that a full disk changes no folder.
    """
    hooks.refuse_overwriting_merged(model, folder)
    with ExitStack() as stack:
        saves = {Path(): stack.enter_context(transaction(folder))}
        _refuse_model(folder)
        lacks_default = "default" not in model.peft_config and hasattr(model, "get_base_model")
        if lacks_default and (folder / ADAPTER_CONFIG).exists():
            raise OptionError(
                f"{folder} holds an adapter named 'default', which a load would take instead of "
                "this model's. Choose another folder."
            )
        scratch = saves[Path()].scratch_folder()
        with _as_os_error():
            _write_with_peft(model, scratch, full_tensors)
        configs = scratch.rglob(ADAPTER_CONFIG)
        subfolders = sorted((each.parent.relative_to(scratch) for each in configs), reverse=True)
        for subfolder in subfolders:
            if subfolder not in saves:
                saves[subfolder] = stack.enter_context(transaction(folder / subfolder))
                _refuse_model(folder / subfolder)
            _stage_files(saves[subfolder], scratch / subfolder)
        commits = [saves[at].prepare_adapter(_find_superseded(saves[at])) for at in subfolders]
        for commit in commits:
            commit()


def _refuse_model(folder: Path) -> None:
    if holds_a_model(folder):
        raise OptionError(
            f"{folder} holds a whole model, to which transformers would apply an adapter that lay "
            "beside it. Choose another folder."
        )


@contextmanager
def _as_os_error() -> Iterator[None]:
    """safetensors reports a full disk as an error of its own, with the number in the text."""
    try:
        yield
    except SafetensorError as error:
        if found := re.search(r"os error (\d+)|code: (\d+)", str(error)):
            number = int(found[1] or found[2])
            raise OSError(number, os.strerror(number)) from error
        raise


def _stage_files(save: Transaction, written: Path) -> None:
    for path in sorted(filter(Path.is_file, written.iterdir())):
        if path.name == ADAPTER_WEIGHTS[0]:
            # Writing it again adds the stamp that tells a later save by peft from damage.
            nodes = {name: InMemory(tensor) for name, tensor in load_file(path).items()}
            shard = split_into_shards(nodes, sys.maxsize, path.stem)[path.name]
            execute(shard.create(save.stage(path.name)), LoadRequest.staging_bytes, lambda _: None)
        elif path.name != "README.md" or not (save.folder / path.name).exists():
            save.copy(path.name, LocalFile(path))


def _find_superseded(save: Transaction) -> FileChanges:
    """The other weight files of an earlier adapter, which a load would apply with the new one."""
    has_adapter, pickled = (save.folder / ADAPTER_CONFIG).exists(), ADAPTER_WEIGHTS[1]
    old = (p for p in save.folder.iterdir() if p.name == pickled or EXTRA_WEIGHTS.fullmatch(p.name))
    stale = {path.name: sha256(path) for path in old if has_adapter and path.is_file()}
    replaced = {
        f"{REPLACED_FOLDER}/{digest[:8]}/{name}": LocalFile(save.folder / name)
        for name, digest in stale.items()
        if name != pickled
    }
    for name, file in replaced.items():
        save.copy(name, file)
    return FileChanges(stale=stale, replaced=replaced)


def _make_state_dict(model: Any, nodes: Mapping[str, Node]) -> dict[str, torch.Tensor]:
    """The full state dict, in which only the tensors that peft will save have been read."""
    import peft

    state: dict[str, torch.Tensor] = {n: lazy(t) for n, t in nodes.items() if not holds_encoded(t)}
    with warnings.catch_warnings(action="ignore"):  # The save itself gives the same warnings.
        picked = {
            id(tensor)
            for name in model.peft_config
            for tensor in peft.get_peft_model_state_dict(model, dict(state), name).values()
        }
    return {name: as_lazy(t).read() if id(t) in picked else t for name, t in state.items()}


def _write_with_peft(model: Any, folder: Path, full_tensors: Mapping[str, Node]) -> None:
    """Let peft write its files from the full tensors, and complete them."""
    paths = {module: name for name, module in model.named_modules()}
    nodes = {n: node for tied, node in tensors_of_model(model, full_tensors).items() for n in tied}

    def read(slot: Slot) -> torch.Tensor:
        return lazy(nodes[f"{paths[slot.module]}.{slot.attribute}"]).read()

    state = _make_state_dict(model, nodes)
    for config in model.peft_config.values():
        hooks.unhook_config(config)
    try:
        type(model).save_pretrained(model, str(folder), state_dict=state)
    finally:
        hooks.hook_configs(model, model.peft_config)
    if isinstance(model, PreTrainedModel):  # transformers writes only the one that is active.
        folders = {model.active_adapters()[0]: folder}
    else:
        folders = {name: adapter_folder(folder, name) for name in model.peft_config}
    for name, path in folders.items():
        hooks.complete_adapter_files(path, model, name, read)
