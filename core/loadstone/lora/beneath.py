"""Keeping an adapter that is merged into a base, when peft saves the next one over it.

``Trainer`` does that if its output folder is that of the stage before. peft tells nobody where it
is about to write, so the files are read just before any save, and put back beside the new ones.
"""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from torch import nn

from loadstone.lora.extras import EXTRAS
from loadstone.lora.record import CONFIG, WEIGHTS, Base, Merged

_HELD = "_loadstone_beneath"


def home_of(merged: Merged) -> Path:
    path = Path(os.path.realpath(merged.source))
    return path.parent if path.name in WEIGHTS else path


def kept_at(merged: Merged) -> Path:
    """Where it is once another has taken its place."""
    return home_of(merged) / ".merged" / str(merged.digest)


def hold(model: nn.Module, base: Base) -> None:
    held = vars(model).setdefault(_HELD, {})
    for merged in itertools.chain(*base.merged):
        if merged not in held and merged.digest and (home_of(merged) / CONFIG).is_file():
            own = (p for p in home_of(merged).iterdir() if _is_of_adapter(p.name))
            held[merged] = {path.name: path.read_bytes() for path in own}


def _is_of_adapter(name: str) -> bool:
    return name in (CONFIG, *WEIGHTS) or bool(EXTRAS.fullmatch(name))


def put_back(model: nn.Module, written: Path) -> None:
    """`written` is the folder to which peft has just saved."""
    for merged, files in vars(model).get(_HELD, {}).items():
        if home_of(merged) == written.resolve() and not kept_at(merged).exists():
            kept_at(merged).mkdir(parents=True)
            for name, data in files.items():
                (kept_at(merged) / name).write_bytes(data)
                if EXTRAS.fullmatch(name):
                    (written / name).unlink(missing_ok=True)
