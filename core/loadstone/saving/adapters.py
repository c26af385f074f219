"""Saving a model's peft adapters without writing over a file."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from loadstone.lazy.node import Node
from loadstone.lazy.tensor import as_lazy, lazy
from loadstone.model.slots import slot_groups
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


def save_adapters(model: Any, folder: Path, wholes: Mapping[str, Node]) -> None:
    """peft writes the files aside, and each then takes its place by a rename.

    peft's format cannot commit two files at once. Where the config changes, the old one goes first,
    so that a kill between the renames leaves a folder that is refused rather than misread.
    """
    with transaction(folder), tempfile.TemporaryDirectory(prefix=".adapter-", dir=folder) as aside:
        type(model).save_pretrained(model, aside, state_dict=_state(model, wholes))
        files = [path for path in Path(aside).rglob("*") if path.is_file()]
        moves = {path: folder / path.relative_to(aside) for path in files}
        for new, old in moves.items():
            if new.name == _CONFIG and old.is_file() and old.read_bytes() != new.read_bytes():
                old.unlink()
        for new, old in sorted(moves.items(), key=lambda move: move[0].name == _CONFIG):
            if new.name != "README.md" or not old.exists():
                old.parent.mkdir(exist_ok=True)
                new.replace(old)
