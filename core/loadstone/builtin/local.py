"""Sources on this machine: a folder, a file or a glob."""

from __future__ import annotations

import difflib
import functools
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

from loadstone import CheckpointError, File, Folder, LoadRequest, LocalFile, hookimpl

_URL = re.compile(r"[A-Za-z][\w+.-]+(://|::)")


@hookimpl
def resolve_checkpoint(source: str, request: LoadRequest) -> Folder | None:
    return None if _URL.match(source) else LocalFolder(source, request.subfolder or "")


class LocalFolder(Folder):
    def __init__(self, source: str, subfolder: str | os.PathLike[str]):
        # Unlike pathlib's, these two accept any string, such as "~nobody" or one that is too long.
        self._path = Path(os.path.expanduser(source), subfolder)  # noqa: PTH111
        present = os.path.lexists(os.path.expanduser(source))  # noqa: PTH111
        self.name = str(self._path)
        # A path that is not there comes last, only to say so.
        self.priority = -1 if present else -100
        self._files: dict[str, File] = {}

    @functools.cached_property
    def _place(self) -> tuple[Path, list[str] | None]:
        path = self._path
        if os.path.isdir(path):  # noqa: PTH112
            return path, None
        if os.path.lexists(path):
            return path.parent, [path.name]
        if found := _expand(path):
            root = Path(os.path.commonpath([each.parent for each in found]))
            return root, [each.relative_to(root).as_posix() for each in found]
        raise CheckpointError(_absence(path))

    @property
    def selected(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._place[1]

    @functools.cached_property
    def _names(self) -> list[str]:
        return self.names_in("")

    def names_in(self, subfolder: str) -> list[str]:
        root = self._place[0] / subfolder
        try:
            with os.scandir(root) as entries:
                # An entry's own is_dir raises for a link that cannot be followed.
                return sorted(e.name + "/" * os.path.isdir(e) for e in entries)  # noqa: PTH112
        except OSError as error:
            raise CheckpointError(f"Cannot list {root}: {error.strerror}.") from error

    def names(self) -> Sequence[str]:
        return self._names

    def file(self, name: str) -> File:
        return self._files.setdefault(name, LocalFile(self._place[0] / name))


def _existing_parent(path: Path) -> Path:
    return next((parent for parent in path.parents if os.path.isdir(parent)), Path())  # noqa: PTH112


def _expand(path: Path) -> list[Path]:
    """The files that a glob matches. Brackets in a folder that exists are part of its name."""
    root = _existing_parent(path)
    pattern = str(path.relative_to(root))
    if not re.search(r"[*?\[]", pattern):
        return []
    found = (root / name for name in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    return sorted(each.absolute() for each in found if not each.is_dir())


def _absence(path: Path) -> str:
    if re.search(r"[*?]", str(path)):
        return f"No file matches {path}."
    parent = _existing_parent(path)
    lost = next(iter(path.relative_to(parent).parts), "")
    others = [each.name for each in parent.iterdir()] if os.access(parent, os.R_OK) else []
    close = difflib.get_close_matches(lost, others, n=1)
    hint = f" Did you mean {parent / close[0]}?" if close else ""
    return f"There is no file or folder {path}.{hint}"
