"""One commit of a Hub repository, and what to tell the user when the Hub says no."""

from __future__ import annotations

import functools
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, errors, hf_hub_download, is_offline_mode
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils.tqdm import tqdm

from loadstone import CheckpointError, LoadRequest, LoadstoneError, LoadstoneWarning, OptionError

TIMEOUT_SECONDS = 15

_COMMIT = re.compile(r"[0-9a-f]{40}")


class Unreachable(CheckpointError):
    """The Hub gave no answer, so the cache may stand in for it."""


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any):
        super().__init__(*args, **{**options, "disable": True})


@dataclass(frozen=True)
class Listed:
    size: int | None = None
    sha256: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """A commit and its files. If `offline`, only the files that are in the cache."""

    commit: str
    files: dict[str, Listed]
    offline: bool


class Repo:
    def __init__(self, repo_id: str, request: LoadRequest):
        self.id = repo_id
        self.request = request
        self.revision = request.revision or "main"
        if ".." in self.revision or self.revision.startswith(("/", "\\")):
            raise OptionError(f"revision={self.revision!r} is not a branch, a tag or a commit.")
        self.cache = Path(request.cache_dir or constants.HF_HUB_CACHE).expanduser()
        self._home = self.cache / repo_folder_name(repo_id=repo_id, repo_type="model")

    def path(self, name: str) -> Path:
        """Where a file is in the cache, or will be."""
        return self._home / "snapshots" / self.snapshot.commit / name

    def has_blob(self, sha256: str) -> bool:
        return (self._home / "blobs" / sha256).is_file()

    def download(self, name: str, quietly: bool) -> None:
        """Put a file in the cache. Its lock makes other processes wait rather than repeat it."""
        silent = quietly or self.request.progress is False
        with self.explaining():
            hf_hub_download(
                self.id,
                name,
                revision=self.snapshot.commit,
                cache_dir=self.cache,
                token=self.request.token,
                tqdm_class=_NoBar if silent else None,
            )

    @functools.cached_property
    def snapshot(self) -> Snapshot:
        if self.request.local_files_only or is_offline_mode():
            if cached := self._cached():
                return cached
            switch = "local_files_only" if self.request.local_files_only else "HF_HUB_OFFLINE"
            raise CheckpointError(
                f"{self.id} at {self.revision!r} is not in the cache {self.cache}, and {switch} "
                f"forbids downloading it. {self._not_a_path()}"
            )
        try:
            return self._listed()
        except Unreachable as error:
            if not (cached := self._cached()):
                raise
            message = f"The Hub gave no answer, so the cached copy of {self.id} is used."
            warnings.warn(f"{message} ({error.__cause__})", LoadstoneWarning, stacklevel=1)
            return cached

    def _listed(self) -> Snapshot:
        with self.explaining():
            info = HfApi().model_info(
                self.id,
                revision=self.request.revision,
                files_metadata=True,
                token=self.request.token,
                timeout=TIMEOUT_SECONDS,
            )
            if not _COMMIT.fullmatch(info.sha or ""):
                raise ValueError(f"it named the commit {info.sha!r}")
        files = {
            each.rfilename: Listed(each.size, each.lfs.sha256 if each.lfs else None)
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

    def _not_a_path(self) -> str:
        return f"Nor is there a file or folder {self.id} in {os.getcwd()}."  # noqa: PTH109

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except (LoadstoneError, Warning):
            raise
        except Exception as error:
            raise self._explained(error) from error

    def _explained(self, error: BaseException) -> LoadstoneError:
        log_in = "log in with `hf auth login`, set HF_TOKEN, or pass token="
        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ is not None:
            error = error.__cause__
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            return CheckpointError(
                f"{self.id} is gated. Ask for access at {constants.ENDPOINT}/{self.id}; "
                f"once it is granted, {log_in}."
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return CheckpointError(f"{self.id} has no branch, tag or commit {self.revision!r}.")
        if isinstance(error, errors.RepositoryNotFoundError) and status == 401:
            return CheckpointError(
                f"{self.id} is private, or does not exist: the Hub does not tell anonymous users "
                f"which. If it is private, {log_in}. {self._not_a_path()}"
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return CheckpointError(
                f"The Hub has no model {self.id} that your token may see. Check the spelling. "
                + self._not_a_path()
            )
        if isinstance(error, errors.EntryNotFoundError):
            return CheckpointError(f"A file of {self.id} is missing from the Hub: {error}")
        if status == 401 or isinstance(error, errors.LocalTokenNotFoundError):
            return CheckpointError(f"The Hub needs a valid token for {self.id}: {log_in}.")
        if status is not None and status < 500 and status not in (408, 429):
            said = getattr(error, "server_message", None) or "access is denied"
            return CheckpointError(
                f"The Hub refused {self.id} (HTTP {status}: {said}). {self._not_a_path()}"
            )
        if isinstance(error, OSError) and error.filename is not None:
            return CheckpointError(f"Cannot write {error.filename} to the cache: {error.strerror}.")
        cause = f"HTTP {status}" if status else f"{type(error).__name__}: {error}"
        return Unreachable(
            f"Cannot reach the Hub at {constants.ENDPOINT} for {self.id} ({cause}). Check the "
            f"connection and any proxy. {self._not_a_path()}"
        )
