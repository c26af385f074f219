"""Putting a file in the cache, and keeping it there only if it has the hash that the Hub lists."""

from __future__ import annotations

import hashlib
import threading
from pathlib import Path
from typing import Any

import filelock
from huggingface_hub import hf_hub_download
from huggingface_hub.utils.tqdm import tqdm

from loadstone import CheckpointError
from loadstone.builtin.hub.repo import Listed, Repo


def _bar(silent: bool, stop: threading.Event) -> type[tqdm]:
    """A progress bar that also ends its download, which has no other way to be told."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any):
            options |= {"disable": True} if silent else {}
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> Any:
            if stop.is_set():
                raise CheckpointError("The download was stopped.")
            return super().update(n)

    return Bar


class Download:
    """huggingface_hub gives a file its name in the cache before it can be hashed. Until it has
    been, a note beside the cache's locks holds its hash, for other processes and after a kill."""

    def __init__(self, repo: Repo, name: str):
        self._repo, self._name, self._path = repo, name, repo.path(name)
        key = hashlib.sha256(f"{repo.snapshot.commit}/{name}".encode()).hexdigest()
        self._note = repo.locks / f"{key}.unchecked"

    def is_done(self) -> bool:
        return self._path.is_file() and not self._note.exists()

    def is_sound(self) -> bool:
        """Whether the file is in the cache. If it is still to be checked, it is checked now."""
        if self._path.is_file() and self._note.exists():
            with self._repo.explaining(), filelock.FileLock(self._note.with_suffix(".lock")):
                if self._path.is_file() and self._note.exists():
                    if _has_digest(self._path, self._note.read_text()):
                        self._note.unlink()
                    else:
                        self._discard()
        return self.is_done()

    def run(self, listed: Listed, quietly: bool) -> None:
        """The cache's lock makes other processes wait for the download rather than repeat it."""
        if self.is_sound():
            return
        repo = self._repo
        bar = _bar(quietly or repo.request.progress is False, repo.stop)

        def fetch() -> None:
            commit, token = repo.snapshot.commit, repo.token
            hf_hub_download(
                repo.id,
                self._name,
                revision=commit,
                cache_dir=repo.cache,
                token=token,
                tqdm_class=bar,
            )

        for _ in range(0 if repo.snapshot.offline else 2):
            with repo.explaining():
                self._leave_note(listed.sha256 or listed.git_id or "")
            repo.ask(fetch)
            if self.is_sound():
                return
        raise CheckpointError(
            f"{repo.id}/{self._name} was damaged on its way from the Hub: it differs from the "
            "checksum that the Hub gives, so it is not kept in the cache. Try again online, and "
            "check any mirror or proxy."
        )

    def _leave_note(self, digest: str) -> None:
        self._note.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(self._note.with_suffix(".lock")):
            if not self._path.is_file():  # Or another process has it, and may have checked it.
                self._note.write_text(digest)

    def _discard(self) -> None:
        """Delete the snapshot's link, the blob, and the shared blob that this may be a link to."""
        path, cache = self._path, self._repo.cache.resolve()
        while path.is_symlink() and path.resolve().is_relative_to(cache):
            link, path = path, path.parent / path.readlink()
            link.unlink()
        path.unlink(missing_ok=True)


def _has_digest(path: Path, digest: str) -> bool:
    """A large file is listed with its SHA-256, and a small one with its id in git.

    Where a mirror lists neither, the cache still names a large file after its SHA-256.
    """
    blob = path.readlink().name if path.is_symlink() else ""
    if not (digest := digest or (blob if len(blob) == 64 else "")):
        return True
    prefix = b"blob %d\0" % path.stat().st_size
    running = hashlib.sha256() if len(digest) == 64 else hashlib.sha1(prefix, usedforsecurity=False)
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: running).hexdigest() == digest
