"""A download into the cache, which is kept only if it has the hash that the Hub lists."""

from __future__ import annotations

import functools
import hashlib
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock
from huggingface_hub import hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from loadstone import CheckpointError
from loadstone.builtin.hub.repo import FileInfo, Repo, read_blob_sha256


def _make_progress_bar(quiet: bool, stop: threading.Event) -> type[tqdm]:
    """A progress bar that raises once `stop` is set. A download has no other way to cancel."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any):
            if quiet:
                options["disable"] = True
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> Any:
            if stop.is_set():
                raise CheckpointError("The download was stopped.")
            return super().update(n)

    return Bar


class Download:
    """One file's download.

    huggingface_hub puts a file in the cache before it can be hashed. Until then, a marker file
    beside the cache's locks holds the expected hash, for other processes and after a kill.
    """

    def __init__(self, repo: Repo, name: str):
        self._repo, self._name, self._path = repo, name, repo.path(name)
        key = hashlib.sha256(f"{repo.snapshot.commit}/{name}".encode()).hexdigest()
        self._marker = repo.locks / f"{key}.unchecked"
        self._lock_path = repo.locks / f"{key}.lock"
        self._turn_path = repo.locks / f"{key}.download.lock"

    def is_done(self) -> bool:
        return self._path.is_file() and not self._marker.exists()

    def verify(self) -> bool:
        """Hash the file if that is still to be done, and say whether it is in the cache."""
        if self._path.is_file() and self._marker.exists():
            with self._repo.translate_errors(), _lock(self._lock_path):
                if self._path.is_file() and self._marker.exists():
                    if _has_digest(self._path, self._marker.read_text()):
                        self._marker.unlink()
                    else:
                        self._discard()
        return self.is_done()

    def distrust(self, info: FileInfo) -> None:
        """Hash a cached file again, and drop it unless it is the one that the Hub lists."""
        if self._path.is_file():
            with self._repo.translate_errors():
                self._marker.parent.mkdir(parents=True, exist_ok=True)
                with _lock(self._lock_path):
                    self._marker.write_text(info.sha256 or info.git_id or "unknown")
            self.verify()

    def run(self, info: FileInfo, quiet: bool) -> None:
        if self.verify():
            return
        # huggingface_hub takes its own lock only after each process has asked about the file.
        with ExitStack() as stack:
            with self._repo.translate_errors():
                self._turn_path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_lock(self._turn_path))
            if not self.verify():
                self._fetch(info, quiet)

    def _fetch(self, info: FileInfo, quiet: bool) -> None:
        repo = self._repo
        bar = _make_progress_bar(quiet or repo.request.progress is False, repo.stop)
        fetch = functools.partial(
            hf_hub_download,
            repo.id,
            self._name,
            revision=repo.snapshot.commit,
            cache_dir=repo.cache,
            token=repo.token,
            tqdm_class=bar,
        )
        attempts = 0 if repo.snapshot.offline else 2
        for _ in range(attempts):
            with repo.translate_errors():
                self._write_marker(info.sha256 or info.git_id or "")
            repo.retry(fetch)
            repo.has_access = True
            if self.verify():
                return
        raise CheckpointError(
            f"{repo.id}/{self._name} was damaged on its way from the Hub: it differs from the "
            "checksum that the Hub gives, so it is not kept in the cache. Try again online, and "
            "check any mirror or proxy."
        )

    def _write_marker(self, digest: str) -> None:
        self._marker.parent.mkdir(parents=True, exist_ok=True)
        with _lock(self._lock_path):
            if not self._path.is_file():  # Otherwise another process may have verified it.
                self._marker.write_text(digest)

    def _discard(self) -> None:
        """Delete the snapshot's link, the blob, and the shared blob that this may be a link to."""
        path, cache = self._path, self._repo.cache.resolve()
        while path.is_symlink() and path.resolve().is_relative_to(cache):
            link, path = path, path.parent / path.readlink()
            link.unlink()
        path.unlink(missing_ok=True)


def _has_digest(path: Path, digest: str) -> bool:
    """The Hub lists a large file's SHA-256 and a small one's git id. A mirror may list neither."""
    digest = digest or read_blob_sha256(path) or ""
    if not digest:
        return True
    prefix = b"blob %d\0" % path.stat().st_size
    hasher = hashlib.sha256() if len(digest) == 64 else hashlib.sha1(prefix, usedforsecurity=False)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hasher).hexdigest() == digest


def _lock(path: Path) -> filelock.BaseFileLock:
    """The group may write it, as it may huggingface_hub's locks, for a cache that users share."""
    return filelock.FileLock(path, mode=0o664)
