"""A repository as a folder: headers by range request, weights once a plan has passed."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from loadstone import (
    CheckpointError,
    File,
    Folder,
    LoadRequest,
    LocalFile,
    ResourceError,
    format_bytes,
)
from loadstone.builtin.hub.repo import TIMEOUT_SECONDS, Listed, Repo, Unreachable

# Configs and tokenizers are needed whole, and are worth having in the cache.
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken", ".spm")
_HEAD_BYTES = 1 << 16
_ATTEMPTS = 3
_DOWNLOADS = 4


class HubFolder(Folder):
    priority = -10

    def __init__(self, repo_id: str, request: LoadRequest):
        self._repo = Repo(repo_id, request)
        self._subfolder = PurePosixPath(Path(request.subfolder or "").as_posix())
        self._files: dict[str, HubFile] = {}
        self.name = str(repo_id / self._subfolder)

    @functools.cached_property
    def _names(self) -> list[str]:
        paths = map(PurePosixPath, self._repo.snapshot.files)
        below = [p.relative_to(self._subfolder) for p in paths if self._subfolder in p.parents]
        if not below and self._subfolder.parts:
            raise CheckpointError(
                f"{self._repo.id} has no subfolder {self._subfolder}. {self.explain_absence()}"
            )
        return sorted({path.parts[0] + "/" * (len(path.parts) > 1) for path in below})

    def names(self) -> Sequence[str]:
        return self._names

    def file(self, name: str) -> HubFile:
        return self._files.setdefault(name, HubFile(self._repo, str(self._subfolder / name)))

    def explain_absence(self) -> str:
        if not self._repo.snapshot.offline:
            return ""
        return f"Only the cache {self._repo.cache} was looked at: load it once while online."

    def fetch(self, names: Sequence[str]) -> None:
        absent = [file for file in map(self.file, names) if not file.path.is_file()]
        _check_space(self._repo, absent)
        if len(absent) == 1:
            absent[0].download()  # On this thread, Ctrl-C ends it at once.
        elif absent:
            pool = ThreadPoolExecutor(_DOWNLOADS)
            try:
                list(pool.map(HubFile.download, absent))
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
        if names and not self._repo.snapshot.offline:
            self._repo.point_at(self._repo.snapshot.commit)


def _check_space(repo: Repo, files: Sequence[HubFile]) -> None:
    # A file that another commit shares is in the cache already, under its hash.
    needed = sum(f.size for f in files if not (f.sha256 and repo.has_blob(f.sha256)))
    if not needed:
        return
    cache = repo.cache.absolute()
    free = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free
    if needed > free:
        raise ResourceError(
            f"Downloading {repo.id} needs {format_bytes(needed)}, and the disk of {cache} has "
            f"{format_bytes(free)} free. Make room, or pass cache_dir=."
        )


class HubFile(File):
    """Read from the cache if it is there, and otherwise by range request."""

    def __init__(self, repo: Repo, name: str):
        self._repo = repo
        self._name = name
        self._cached: LocalFile | None = None
        self._head: bytes | None = None
        self.name = f"{repo.id}/{name}"

    @property
    def path(self) -> Path:
        return self._repo.path(self._name)

    @property
    def _listed(self) -> Listed:
        listed = self._repo.snapshot.files.get(self._name)
        if listed is None:
            raise CheckpointError(f"{self._repo.id} has no file {self._name}.")
        return listed

    @property
    def _url(self) -> str:
        return hf_hub_url(self._repo.id, self._name, revision=self._repo.snapshot.commit)

    @property
    def request_cost(self) -> int:  # type: ignore[override]
        return File.request_cost if self._cached or self.path.is_file() else 1 << 20

    @property
    def sha256(self) -> str | None:
        # The cache names a large file after its hash.
        blob = self.path.readlink().name if self.path.is_symlink() else ""
        return self._listed.sha256 or (blob if len(blob) == 64 else None)

    def _local(self) -> LocalFile | None:
        if self._cached is None and self._listed:
            if self._name.endswith(_SMALL_FILES) and not self.path.is_file():
                self.download()
            if self.path.is_file():
                self._cached = LocalFile(self.path)
        return self._cached

    @functools.cached_property
    def size(self) -> int:
        if local := self._local():
            return local.size
        if self._listed.size is not None:
            return self._listed.size
        with self._repo.explaining():
            token = self._repo.request.token
            size = get_hf_file_metadata(self._url, token=token, timeout=TIMEOUT_SECONDS).size
        return self._without_ranges().size if size is None else size

    def download(self) -> None:
        self._repo.download(self._name, quietly=self._name.endswith(_SMALL_FILES))

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        if local := self._local():
            local.read_into(ranges)
            return
        if self._head is None:
            self._head = self._request(0, min(self.size, _HEAD_BYTES))
        for offset, buffer in ranges:
            stop = offset + len(buffer)
            within = stop <= len(self._head)
            buffer[:] = self._head[offset:stop] if within else self._request(offset, stop)

    def _request(self, start: int, stop: int, attempt: int = 1) -> bytes:
        if local := self._local():
            return local.read(start, stop - start)
        try:
            with self._repo.explaining():
                headers = build_hf_headers(token=self._repo.request.token)
                headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
                with get_session().stream(
                    "GET",
                    self._url,
                    headers=headers,
                    timeout=TIMEOUT_SECONDS,
                    follow_redirects=True,
                ) as response:
                    hf_raise_for_status(response)
                    if response.status_code == 206 or stop - start == self.size:
                        data: bytes = response.read()
                        if len(data) != stop - start:
                            raise ConnectionError(f"got {len(data)} of {stop - start} bytes")
                        return data
        except Unreachable:
            if attempt == _ATTEMPTS:
                raise
            return self._request(start, stop, attempt + 1)
        return self._without_ranges().read(start, stop - start)

    def _without_ranges(self) -> LocalFile:
        if self._repo.request.headers_only:
            raise CheckpointError(
                f"Cannot read the header of {self.name} alone, because the server does not answer "
                "range requests. Download the model first, or plan with weights=False."
            )
        if self._listed.size is not None:
            _check_space(self._repo, [self])
        self.download()
        self._cached = LocalFile(self.path)
        return self._cached
