"""A repository as a folder: headers by range request, weights once a plan has passed."""

from __future__ import annotations

import functools
import posixpath
import queue
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from loadstone import CheckpointError, Folder, LoadRequest
from loadstone.builtin.hub.download import Download
from loadstone.builtin.hub.file import HubFile, check_space
from loadstone.builtin.hub.repo import Repo

_MAX_WORKERS = 4
_POLL_SECONDS = 0.1


class HubFolder(Folder):
    priority = -10

    def __init__(self, repo_id: str, request: LoadRequest, path_in_repo: str = ""):
        source = posixpath.join(repo_id, path_in_repo).rstrip("/")
        self._repo = Repo(repo_id, request, source, self)
        self._path = PurePosixPath(path_in_repo, Path(request.subfolder or "").as_posix())
        self._files: dict[str, HubFile] = {}
        self.name = str(repo_id / self._path)

    @functools.cached_property
    def _location(self) -> tuple[PurePosixPath, list[str] | None]:
        """The subfolder, and the files in it that a file name or a glob selects."""
        paths = sorted(map(PurePosixPath, self._repo.snapshot.files))
        if not self._path.parts or any(self._path in path.parents for path in paths):
            return self._path, None
        found = [self._path] if self._path in paths else list(filter(self._matches, paths))
        if not found:
            others = ", ".join(map(str, paths[:40])) + (", ..." if len(paths) > 40 else "")
            raise CheckpointError(
                f"{self._repo.id} has no subfolder {self._path}, and no such file. "
                + (self.explain_absence() or f"It has: {others}.")
            )
        root = PurePosixPath(posixpath.commonpath([path.parent for path in found]))
        return root, [str(path.relative_to(root)) for path in found]

    def _matches(self, path: PurePosixPath) -> bool:
        pattern = self._path.parts
        return len(path.parts) == len(pattern) and all(map(fnmatchcase, path.parts, pattern))

    @property
    def selected(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._location[1]

    @functools.cached_property
    def _names(self) -> list[str]:
        return self.names_in("")

    def names_in(self, subfolder: str) -> list[str]:
        root, paths = self._location[0] / subfolder, map(PurePosixPath, self._repo.snapshot.files)
        below = [path.relative_to(root) for path in paths if root in path.parents]
        return sorted({f"{path.parts[0]}/" if path.parent.parts else path.name for path in below})

    @property
    def revision(self) -> str:
        return self._repo.snapshot.commit

    def names(self) -> Sequence[str]:
        return self._names

    def file(self, name: str) -> HubFile:
        repo, path = self._repo, str(self._location[0] / name)
        if repo.request.force_download and name not in self._files:
            if repo.snapshot.offline:
                raise CheckpointError(f"force_download needs the Hub, and {repo.id} is offline.")
            if path in repo.snapshot.files:
                Download(repo, path).distrust(repo.snapshot.files[path])
        return self._files.setdefault(name, HubFile(repo, path))

    def explain_absence(self) -> str:
        if not self._repo.snapshot.offline:
            return ""
        return f"Only the cache {self._repo.cache} was looked at: load it once while online."

    def fetch(self, names: Sequence[str]) -> None:
        absent = [file for file in map(self.file, dict.fromkeys(names)) if not file.is_cached()]
        check_space(self._repo, absent)
        if len(absent) == 1:
            absent[0].download()  # On this thread, Ctrl-C also removes the partial file.
        elif absent:
            _download_in_parallel(absent, self._repo.stop)
        if names and not self._repo.snapshot.offline:
            self._repo.write_ref(self._repo.snapshot.commit)


def _download_in_parallel(files: Sequence[HubFile], stop: threading.Event) -> None:
    """Download on several threads, and return at the first error or interrupt.

    Unlike an executor's, the threads are daemons, so a stuck one does not keep Python from exiting.
    """
    waiting = deque(files)
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def work() -> None:
        while not stop.is_set():
            try:
                file = waiting.popleft()
            except IndexError:
                return
            try:
                file.download()
                outcomes.put(None)
            except BaseException as error:
                outcomes.put(error)

    try:
        for _ in files[:_MAX_WORKERS]:
            threading.Thread(target=work, name="loadstone-download", daemon=True).start()
        left = len(files)
        while left:
            with suppress(queue.Empty):  # On Windows, Ctrl-C does not end an endless wait.
                if (error := outcomes.get(timeout=_POLL_SECONDS)) is not None:
                    raise error
                left -= 1
    except BaseException:
        stop.set()
        error = None  # A cycle through its traceback would keep the load's weights in memory.
        raise
