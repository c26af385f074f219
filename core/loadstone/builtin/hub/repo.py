"""One commit of a Hub repository, and its place in the cache."""

from __future__ import annotations

import functools
import json
import re
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, ModelInfo, constants, is_offline_mode
from huggingface_hub.file_download import repo_folder_name

from loadstone import (
    CheckpointError,
    Folder,
    LoadRequest,
    LoadstoneError,
    LoadstoneWarning,
    OptionError,
)
from loadstone.builtin.hub.errors import BusyError, UnreachableError, add_path_hint, translate_error

T = TypeVar("T")

TIMEOUT_SECONDS = 15
#: The wait, in seconds, before each further try at a request.
PAUSES: tuple[float, ...] = (0.25, 1, 2)

_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class FileInfo:
    size: int | None = None
    sha256: str | None = None
    git_id: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """A commit and its files. If `offline`, only the files that are in the cache."""

    commit: str
    files: dict[str, FileInfo]
    offline: bool


class Repo:
    def __init__(self, repo_id: str, request: LoadRequest, source: str, folder: Folder):
        self.id = repo_id
        self.opened_as = folder
        #: Whether the Hub is known to serve this repository's files to this process.
        self.has_access = False
        self.access_lock = threading.Lock()
        self._source = source
        self.request = request
        self.revision = request.revision or "main"
        if ".." in self.revision or self.revision.startswith(("/", "\\")):
            raise OptionError(f"revision={self.revision!r} is not a branch, a tag or a commit.")
        self.token = _validate_token(request.token)
        self.stop = threading.Event()
        self.cache = Path(request.cache_dir or constants.HF_HUB_CACHE).expanduser()
        self._folder = self.cache / repo_folder_name(repo_id=repo_id, repo_type="model")
        self._ref = self._folder / "refs" / self.revision
        self.locks = self.cache / ".locks" / self._folder.name

    def path(self, name: str) -> Path:
        """Where a file is in the cache, or will be."""
        return self._folder / "snapshots" / self.snapshot.commit / name

    def has_blob(self, sha256: str) -> bool:
        return (self._folder / "blobs" / sha256).is_file()

    def retry(
        self, request: Callable[[], T], on: type[UnreachableError] = BusyError, found: bool = True
    ) -> T:
        """Make a request, and repeat it after a failure of the kind `on`."""
        pauses = iter(PAUSES)
        while True:
            try:
                with self.translate_errors(found):
                    return request()
            except on:
                if (pause := next(pauses, None)) is None or self.stop.wait(pause):
                    raise

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        if self.request.local_files_only or is_offline_mode():
            if cached := self._find_cached_snapshot():
                return cached
            option = "local_files_only" if self.request.local_files_only else "HF_HUB_OFFLINE"
            message = (
                f"{self.id} at {self.revision!r} is not in the cache {self.cache}, and {option} "
                "forbids downloading it."
            )
            raise CheckpointError(add_path_hint(self._source, message))
        listing = json.loads(self.opened_as.ask_once(f"hub {self.id} {self.revision}", self._list))
        cached = self._find_cached_snapshot()
        if "outage" in listing:
            if cached is None:
                raise UnreachableError(listing["outage"])
            message = f"The Hub gave no answer, so the cached copy of {self.id} is used."
            warnings.warn(f"{message} ({listing['cause']})", LoadstoneWarning, stacklevel=1)
            return cached
        # An earlier commit stays in use offline until this one's weights have arrived.
        if cached is None:
            self.write_ref(listing["commit"])
        files = {name: FileInfo(*fields) for name, fields in listing["files"].items()}
        return Snapshot(listing["commit"], files, offline=False)

    def _list(self) -> bytes:
        """The commit and its files as JSON, or else the outage, if the cache can stand in."""

        def fetch_info() -> ModelInfo:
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

        # A failure to connect is not retried, so that an offline machine reaches its cache at once.
        try:
            info = self.retry(fetch_info, found=False)
        except UnreachableError as error:
            if self._find_cached_snapshot() is None:
                raise
            return json.dumps({"outage": str(error), "cause": str(error.__cause__)}).encode()
        files = {
            each.rfilename: FileInfo(each.size, each.lfs.sha256)
            if each.lfs
            else FileInfo(each.size, git_id=each.blob_id)
            for each in info.siblings or ()
        }
        fields = {name: astuple(each) for name, each in files.items()}
        return json.dumps({"commit": info.sha, "files": fields}).encode()

    def write_ref(self, commit: str) -> None:
        """Point the cache's ref for the revision at `commit`. A download by commit does not."""
        ref = self._ref
        with suppress(OSError):  # A cache may be read-only.
            if self.revision != commit and not (ref.is_file() and ref.read_text() == commit):
                ref.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
                    Path(scratch, "ref").write_text(commit)
                    Path(scratch, "ref").replace(ref)

    def _find_cached_snapshot(self) -> Snapshot | None:
        commit = self._ref.read_text().strip() if self._ref.is_file() else self.revision
        root = self._folder / "snapshots" / commit
        if not _COMMIT.fullmatch(commit) or not root.is_dir():
            return None
        names = (path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
        return Snapshot(commit, dict.fromkeys(names, FileInfo()), offline=True)

    @contextmanager
    def translate_errors(self, found: bool = True) -> Iterator[None]:
        """Until the repository is `found`, the source may as well be a mistyped path."""
        try:
            yield
        except (LoadstoneError, Warning):
            raise
        except Exception as error:
            path = None if found else self._source
            raise translate_error(error, self.id, self.revision, self.cache, path) from error


def read_blob_sha256(path: Path) -> str | None:
    """The cache names a large file's blob after its SHA-256, and links the snapshot to it."""
    blob = path.readlink().name if path.is_symlink() else ""
    return blob if len(blob) == 64 else None


def _validate_token(token: str | bool | None) -> str | bool | None:
    """The HTTP client would quote a malformed token in its error."""
    if not isinstance(token, str):
        return token
    if not re.fullmatch(r"[!-~]*", token.strip()):
        raise OptionError("token holds a space or a character that no token has. Copy it again.")
    return token.strip() or None
