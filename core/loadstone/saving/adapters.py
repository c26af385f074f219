"""Saving a model's peft adapters without writing over a file."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from loadstone.lazy.node import Node
from loadstone.lazy.tensor import as_lazy, lazy
from loadstone.lora.recording import (
    complete,
    forget_model,
    record_on_save,
    refuse_replacing_the_base,
)
from loadstone.model.slots import Slot, slot_groups
from loadstone.saving import contents
from loadstone.saving.transaction import transaction

_CONFIG = "adapter_config.json"


def _state(model: Any, wholes: Mapping[str, Node]) -> dict[str, torch.Tensor]:
    """The model's whole state, in which only what peft will pick from it has been read."""
    import peft

    groups = [slots for slots in slot_groups(model) if slots[0].name in wholes]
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
        return lazy(wholes.get(name) or contents.of_model(model, wholes)[name]).read()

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
        complete(home, model, name, read)


def save_adapters(model: Any, folder: Path, wholes: Mapping[str, Node]) -> None:
    """peft writes the files aside, and each then takes its place by a rename.

    peft's format cannot commit two files at once. Where the config changes, the old one goes first,
    so that a kill between the renames leaves a folder that is refused rather than misread.
    """
    refuse_replacing_the_base(model, folder)
    with transaction(folder), tempfile.TemporaryDirectory(prefix=".adapter-", dir=folder) as aside:
        _write(model, Path(aside), wholes)
        files = [path for path in Path(aside).rglob("*") if path.is_file()]
        moves = {path: folder / path.relative_to(aside) for path in files}
        for new, old in moves.items():
            if new.name == _CONFIG and old.is_file() and old.read_bytes() != new.read_bytes():
                old.unlink()
        for new, old in sorted(moves.items(), key=lambda move: move[0].name == _CONFIG):
            if new.name != "README.md" or not old.exists():
                old.parent.mkdir(exist_ok=True)
                new.replace(old)
