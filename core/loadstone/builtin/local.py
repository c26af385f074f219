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
        # Unlike pathlib, os.path accepts any string, such as "~nobody" or one that is too long.
        source = os.path.expanduser(source)  # noqa: PTH111
        self._path = Path(source, subfolder)
        self.name = str(self._path)
        # A missing path comes last, so that it is reported only if no plugin takes the source.
        self.priority = -1 if os.path.lexists(source) else -100
        self._files: dict[str, File] = {}

    @functools.cached_property
    def _location(self) -> tuple[Path, list[str] | None]:
        """The folder, and the files in it that a file name or a glob selects."""
        path = self._path
        if os.path.isdir(path):  # noqa: PTH112
            return path, None
        if os.path.lexists(path):
            return path.parent, [path.name]
        if found := _expand_glob(path):
            root = Path(os.path.commonpath([each.parent for each in found]))
            return root, [each.relative_to(root).as_posix() for each in found]
        raise CheckpointError(_describe_missing(path))

    @property
    def selected(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._location[1]

    @functools.cached_property
    def _names(self) -> list[str]:
        return self.names_in("")

    def names_in(self, subfolder: str) -> list[str]:
        root = self._location[0] / subfolder
        try:
            with os.scandir(root) as entries:
                # An entry's own is_dir raises for a link that cannot be followed.
                return sorted(f"{e.name}/" if os.path.isdir(e) else e.name for e in entries)  # noqa: PTH112
        except OSError as error:
            raise CheckpointError(f"Cannot list {root}: {error.strerror}.") from error

    def names(self) -> Sequence[str]:
        return self._names

    def file(self, name: str) -> File:
        return self._files.setdefault(name, LocalFile(self._location[0] / name))


def _find_existing_parent(path: Path) -> Path:
    return next((parent for parent in path.parents if os.path.isdir(parent)), Path())  # noqa: PTH112


def _expand_glob(path: Path) -> list[Path]:
    """The files that a glob matches. Brackets in a folder that exists are part of its name."""
    root = _find_existing_parent(path)
    pattern = str(path.relative_to(root))
    if not re.search(r"[*?\[]", pattern):
        return []
    found = (root / name for name in glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207
    return sorted(each.absolute() for each in found if not each.is_dir())


def _describe_missing(path: Path) -> str:
    if re.search(r"[*?]", str(path)):
        return f"No file matches {path}."
    parent = _find_existing_parent(path)
    missing = next(iter(path.relative_to(parent).parts), "")
    siblings = [each.name for each in parent.iterdir()] if os.access(parent, os.R_OK) else []
    close = difflib.get_close_matches(missing, siblings, n=1)
    hint = f" Did you mean {parent / close[0]}?" if close else ""
    return f"There is no file or folder {path}.{hint}"
