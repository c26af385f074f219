"""Saving a model's peft adapters without writing over a file."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from loadstone.saving.transaction import transaction

_CONFIG = "adapter_config.json"


def save_adapters(model: Any, folder: Path) -> None:
    """peft writes the files aside, and each then takes its place by a rename.

    peft's format cannot commit two files at once. Where the config changes, the old one goes first,
    so that a kill between the renames leaves a folder that is refused rather than misread.
    """
    with transaction(folder), tempfile.TemporaryDirectory(prefix=".adapter-", dir=folder) as aside:
        model.save_pretrained(aside)
        files = [path for path in Path(aside).rglob("*") if path.is_file()]
        moves = {path: folder / path.relative_to(aside) for path in files}
        for new, old in moves.items():
            if new.name == _CONFIG and old.is_file() and old.read_bytes() != new.read_bytes():
                old.unlink()
        for new, old in sorted(moves.items(), key=lambda move: move[0].name == _CONFIG):
            if new.name != "README.md" or not old.exists():
                old.parent.mkdir(exist_ok=True)
                new.replace(old)
