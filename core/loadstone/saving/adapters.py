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
from loadstone.lazy.node import InMemory, Node
from loadstone.lazy.tensor import as_lazy, lazy
from loadstone.lora.extras import EXTRAS
from loadstone.lora.record import WEIGHTS
from loadstone.lora.save_hooks import (
    complete_adapter_files,
    forget_model,
    record_on_save,
    refuse_replacing_the_base,
)
from loadstone.model.slots import Slot, tied_slots
from loadstone.saving import contents
from loadstone.saving.safetensors_file import into_shards
from loadstone.saving.target import REPLACED, Changes, holds_a_model
from loadstone.saving.transaction import Transaction, transaction
from loadstone.sources.pending import ADAPTER_CONFIG


def _state(model: Any, wholes: Mapping[str, Node]) -> dict[str, torch.Tensor]:
    """The model's whole state, in which only what peft will pick from it has been read."""
    import peft

    groups = [slots for slots in tied_slots(model) if slots[0].name in wholes]
    state: dict[str, torch.Tensor] = {
        slot.name: lazy(wholes[slots[0].name]) for slots in groups for slot in slots
    }
    with warnings.catch_warnings(action="ignore"):  # Saving gives the same ones again.
        picked = {
            id(tensor)
            for name in model.peft_config
            for tensor in peft.get_peft_model_state_dict(model, dict(state), name).values()
        }
    return {name: as_lazy(t).read() if id(t) in picked else t for name, t in state.items()}


def _write(model: Any, folder: Path, wholes: Mapping[str, Node]) -> None:
    """peft's files, completed with the whole of each tensor that this rank has only a part of."""
    paths = {module: name for name, module in model.named_modules()}

    def read(slot: Slot) -> torch.Tensor:
        name = f"{paths[slot.module]}.{slot.attribute}"
        if name in wholes:
            return lazy(wholes[name]).read()
        low_bit = contents.of_model(model, wholes)
        return lazy(next(node for names, node in low_bit.items() if name in names)).read()

    state = _state(model, wholes)
    for config in model.peft_config.values():
        forget_model(config)
    try:
        type(model).save_pretrained(model, str(folder), state_dict=state)
    finally:
        record_on_save(model, model.peft_config)
    if isinstance(model, PreTrainedModel):  # transformers writes only the one that is active.
        homes = {model.active_adapters()[0]: folder}
    else:
        homes = {name: folder if name == "default" else folder / name for name in model.peft_config}
    for name, home in homes.items():
        complete_adapter_files(home, model, name, read)


def save_adapters(model: Any, folder: Path, wholes: Mapping[str, Node]) -> None:
    """peft writes the files aside, and each adapter's folder then takes its own in a transaction.

    All are staged before the first commits, so that a full disk changes none.
    """
    refuse_replacing_the_base(model, folder)
    with ExitStack() as stack:
        saves = {Path(): stack.enter_context(transaction(folder))}
        _refuse_model(folder)
        if "default" not in model.peft_config and hasattr(model, "get_base_model"):
            _refuse_other_default(folder)
        aside = saves[Path()].scratch_folder()
        with _as_os_error():
            _write(model, aside, wholes)
        homes = [config.parent.relative_to(aside) for config in aside.rglob(ADAPTER_CONFIG)]
        for home in (homes := sorted(homes, reverse=True)):
            if home not in saves:
                saves[home] = stack.enter_context(transaction(folder / home))
                _refuse_model(folder / home)
            _stage(saves[home], aside / home)
        for commit in [saves[home].prepare_adapter(_superseded(saves[home])) for home in homes]:
            commit()


def _refuse_model(folder: Path) -> None:
    if holds_a_model(folder):
        raise OptionError(
            f"{folder} holds a whole model, to which transformers would apply an adapter that lay "
            "beside it. Choose another folder."
        )


def _refuse_other_default(folder: Path) -> None:
    if (folder / ADAPTER_CONFIG).exists():
        raise OptionError(
            f"{folder} holds an adapter named 'default', which a load would take instead of this "
            "model's. Choose another folder."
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


def _stage(save: Transaction, written: Path) -> None:
    for path in sorted(filter(Path.is_file, written.iterdir())):
        if path.name == WEIGHTS[0]:
            # Written again to get the stamp that tells a later file of peft's from a damaged one.
            nodes = {name: InMemory(tensor) for name, tensor in load_file(path).items()}
            shard = into_shards(nodes, sys.maxsize, path.stem)[path.name]
            execute(shard.create(save.stage(path.name)), LoadRequest.staging_bytes, lambda _: None)
        elif path.name != "README.md" or not (save.folder / path.name).exists():
            save.copy(path.name, LocalFile(path))


def _superseded(save: Transaction) -> Changes:
    """The other weight files of an earlier adapter, which a load would apply with the new one."""
    has_adapter = (save.folder / ADAPTER_CONFIG).exists()
    old = (p for p in save.folder.iterdir() if p.name == WEIGHTS[1] or EXTRAS.fullmatch(p.name))
    stale = {path.name: sha256(path) for path in old if has_adapter and path.is_file()}
    replaced = {
        f"{REPLACED}/{digest[:8]}/{name}": LocalFile(save.folder / name)
        for name, digest in stale.items()
        if name != WEIGHTS[1]
    }
    for name, file in replaced.items():
        save.copy(name, file)
    return Changes(stale=stale, replaced=replaced)
