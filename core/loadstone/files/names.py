"""Sorting and checking the names of files."""

import re
from pathlib import PurePosixPath

from loadstone.base.errors import CheckpointError


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts ``layer2`` before ``layer10``."""
    return [(len(p) if p.isdigit() else 0, p) for p in re.split(r"(\d+)", name)]


def relative_name(name: object, origin: str) -> str:
    """A file name from a checkpoint, which must not lead out of the checkpoint's folder."""
    if isinstance(name, str) and name and not re.search(r"[\\:\0]", name):
        path = PurePosixPath(name)
        if not path.is_absolute() and ".." not in path.parts:
            return str(path)
    raise CheckpointError(f"{origin} names {name!r}, which is not a file inside its folder.")
