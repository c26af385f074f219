"""One commit of a Hub repository, and its place in the cache."""

from __future__ import annotations

import functools
import re
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, ModelInfo, constants, is_offline_mode
from huggingface_hub.file_download import repo_folder_name

from loadstone import CheckpointError, LoadRequest, LoadstoneError, LoadstoneWarning, OptionError
from loadstone.builtin.hub.refusals import Busy, Unreachable, explained, or_a_path

T = TypeVar("T")

TIMEOUT_SECONDS = 15
#: The wait, in seconds, before each further try at a request.
PAUSES: tuple[float, ...] = (0.25, 1, 2)

_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Listed:
    size: int | None = None
    sha256: str | None = None
    git_id: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """A commit and its files. If `offline`, only the files that are in the cache."""

    commit: str
    files: dict[str, Listed]
    offline: bool


class Repo:
    def __init__(self, repo_id: str, request: LoadRequest, source: str):
        self.id = repo_id
        self._source = source
        self.request = request
        self.revision = request.revision or "main"
        if ".." in self.revision or self.revision.startswith(("/", "\\")):
            raise OptionError(f"revision={self.revision!r} is not a branch, a tag or a commit.")
        self.token = _checked(request.token)
        self.stop = threading.Event()
        self.cache = Path(request.cache_dir or constants.HF_HUB_CACHE).expanduser()
        self._home = self.cache / repo_folder_name(repo_id=repo_id, repo_type="model")
        self.locks = self.cache / ".locks" / self._home.name

    def path(self, name: str) -> Path:
        """Where a file is in the cache, or will be."""
        return self._home / "snapshots" / self.snapshot.commit / name

    def has_blob(self, sha256: str) -> bool:
        return (self._home / "blobs" / sha256).is_file()

    def ask(
        self, request: Callable[[], T], again: type[Unreachable] = Busy, found: bool = True
    ) -> T:
        """The answer to a request, which is made again after a failure of the kind `again`."""
        pauses = iter(PAUSES)
        while True:
            try:
                with self.explaining(found):
                    return request()
            except again:
                if (pause := next(pauses, None)) is None or self.stop.wait(pause):
                    raise

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        if self.request.local_files_only or is_offline_mode():
            if cached := self._cached():
                return cached
            switch = "local_files_only" if self.request.local_files_only else "HF_HUB_OFFLINE"
            message = (
                f"{self.id} at {self.revision!r} is not in the cache {self.cache}, and {switch} "
                "forbids downloading it."
            )
            raise CheckpointError(or_a_path(self._source, message))
        try:
            return self._listed()
        except Unreachable as error:
            if not (cached := self._cached()):
                raise
            message = f"The Hub gave no answer, so the cached copy of {self.id} is used."
            warnings.warn(f"{message} ({error.__cause__})", LoadstoneWarning, stacklevel=1)
            return cached

    def _listed(self) -> Snapshot:
        def listing() -> ModelInfo:
            info = HfApi().model_info(
                self.id,
                revision=self.revision,
                files_metadata=True,
                token=self.token,
                timeout=TIMEOUT_SECONDS,
            )
            if not _COMMIT.fullmatch(info.sha or ""):
                raise ValueError(f"it named the commit {info.sha!r}")
            return info

        # Not after a failure to connect, or a machine that is offline would wait for its cache.
        info = self.ask(listing, found=False)
        files = {
            each.rfilename: Listed(each.size, each.lfs.sha256)
            if each.lfs
            else Listed(each.size, git_id=each.blob_id)
            for each in info.siblings or ()
        }
        # An earlier commit stays in use offline until this one's weights have arrived.
        if self._cached() is None:
            self.point_at(str(info.sha))
        return Snapshot(str(info.sha), files, offline=False)

    def point_at(self, commit: str) -> None:
        """Record what the revision stands for, which a download by commit does not do."""
        ref = self._home / "refs" / self.revision
        with suppress(OSError):  # A cache may be read-only.
            if self.revision != commit and not (ref.is_file() and ref.read_text() == commit):
                ref.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=self._home) as scratch:
                    Path(scratch, "ref").write_text(commit)
                    Path(scratch, "ref").replace(ref)

    def _cached(self) -> Snapshot | None:
        ref = self._home / "refs" / self.revision
        commit = ref.read_text().strip() if ref.is_file() else self.revision
        root = self._home / "snapshots" / commit
        if not _COMMIT.fullmatch(commit) or not root.is_dir():
            return None
        names = (path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
        return Snapshot(commit, dict.fromkeys(names, Listed()), offline=True)

    @contextmanager
    def explaining(self, found: bool = True) -> Iterator[None]:
        """Until the repository is `found`, the source may as well be a mistyped path."""
        try:
            yield
        except (LoadstoneError, Warning):
            raise
        except Exception as error:
            path = None if found else self._source
            raise explained(error, self.id, self.revision, self.cache, path) from error


def _checked(token: str | bool | None) -> str | bool | None:
    """The HTTP client would quote a malformed token in its error."""
    if not isinstance(token, str):
        return token
    if not re.fullmatch(r"[!-~]*", token.strip()):
        raise OptionError("token holds a space or a character that no token has. Copy it again.")
    return token.strip() or None
