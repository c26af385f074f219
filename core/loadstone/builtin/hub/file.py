"""One file of a repository, in the cache or still on the Hub."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, get_session, hf_hub_url, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from loadstone import CheckpointError, File, LocalFile, ResourceError, format_bytes
from loadstone.builtin.hub.download import Download
from loadstone.builtin.hub.errors import UnreachableError
from loadstone.builtin.hub.repo import TIMEOUT_SECONDS, FileInfo, Repo, read_blob_sha256

# Configs and tokenizers are needed whole, and are worth having in the cache.
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken", ".spm")
_HEAD_BYTES = 1 << 16


def check_space(repo: Repo, files: Sequence[HubFile]) -> None:
    # A file that another commit shares is in the cache already, under its hash.
    needed = sum(f.size for f in files if not (f.sha256 and repo.has_blob(f.sha256)))
    if not needed:
        return
    cache = repo.cache.absolute()
    usage = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists()))
    if usage.total and needed > usage.free:  # Some network file systems report no size.
        raise ResourceError(
            f"Downloading {repo.id} needs {format_bytes(needed)}, and the disk of {cache} has "
            f"{format_bytes(usage.free)} free. Make room, or pass cache_dir=."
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
    def _info(self) -> FileInfo:
        info = self._repo.snapshot.files.get(self._name)
        if info is None:
            raise CheckpointError(f"{self._repo.id} has no file {self._name}.")
        return info

    @property
    def _url(self) -> str:
        return hf_hub_url(self._repo.id, self._name, revision=self._repo.snapshot.commit)

    @property
    def request_cost(self) -> int:  # type: ignore[override]
        return File.request_cost if self._cached or self.path.is_file() else 1 << 20

    @property
    def sha256(self) -> str | None:
        return self._info.sha256 or read_blob_sha256(self.path)

    @functools.cached_property
    def _download(self) -> Download:
        return Download(self._repo, self._name)

    def is_cached(self) -> bool:
        return self._download.is_done()

    def _open_cached(self) -> LocalFile | None:
        if self._cached is None and self._info:
            if self._name.endswith(_SMALL_FILES) or self._repo.snapshot.offline:
                self.download()
            if self._download.verify():
                self._cached, self.has_arrived = LocalFile(self.path), True
        return self._cached

    @functools.cached_property
    def size(self) -> int:
        if local := self._open_cached():
            return local.size
        if self._info.size is not None:
            return self._info.size
        size = self._request_size()
        return self._download_whole().size if size is None else size

    def _request_size(self) -> int | None:
        url, token = self._url, self._repo.token
        head = functools.partial(get_hf_file_metadata, url, token=token, timeout=TIMEOUT_SECONDS)
        size = self._repo.retry(head).size
        self._repo.has_access = True
        return size

    def download(self) -> None:
        self._download.run(self._info, quiet=self._name.endswith(_SMALL_FILES))
        self.has_arrived = True

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        repo = self._repo
        if not repo.opened_as.shares_answers or self._name.endswith(_SMALL_FILES):
            self._read_into(ranges)
            return

        def read() -> bytes:
            self._read_into(ranges)
            return b"".join(buffer for _, buffer in ranges)

        is_local = self._open_cached() is not None
        spans = [(offset, len(buffer)) for offset, buffer in ranges]
        question = f"hub {self.name} {repo.snapshot.commit} {spans}"
        data = memoryview(repo.opened_as.ask_once(question, read, is_local))
        for _, buffer in ranges:
            buffer[:], data = data[: len(buffer)], data[len(buffer) :]
        # A rank with no network or no token must fail now, while the main rank can still take over.
        with repo.access_lock:
            if not is_local and not repo.has_access:
                self._request_size()

    def _read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        if local := self._open_cached():
            local.read_into(ranges)
            return
        if self._head is None:
            self._head = self._read_range(0, min(self.size, _HEAD_BYTES))
        for offset, buffer in ranges:
            stop = offset + len(buffer)
            in_head = stop <= len(self._head)
            buffer[:] = self._head[offset:stop] if in_head else self._read_range(offset, stop)

    def _read_range(self, start: int, stop: int) -> bytes:
        if start == stop:
            return b""
        if local := self._open_cached():
            return local.read(start, stop - start)
        data = self._repo.retry(lambda: self._request_range(start, stop), on=UnreachableError)
        self._repo.has_access = True
        return self._download_whole().read(start, stop - start) if data is None else data

    def _request_range(self, start: int, stop: int) -> bytes | None:
        """A range, or None if the server sends only whole files and the range lies far in."""
        headers = build_hf_headers(token=self._repo.token)
        headers |= {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        # The client drops the token when a redirect leads to another host or port.
        with get_session().stream(
            "GET", self._url, headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True
        ) as response:
            hf_raise_for_status(response)
            first = 0
            if response.status_code == 206:
                sent = response.headers.get("Content-Range", "")
                if not sent.startswith(f"bytes {start}-"):
                    raise ConnectionError(f"asked for bytes {start}-{stop - 1}, and got {sent!r}")
                first = start
            elif start > _HEAD_BYTES:
                return None
            # A header at the start of a file needs no ranges: hang up once it has arrived.
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if first + len(data) > stop:
                    break
        if first + len(data) < stop:
            raise ConnectionError(f"got {len(data):,} of {stop - first:,} bytes")
        return bytes(data[start - first : stop - first])

    def _download_whole(self) -> LocalFile:
        if self._repo.request.headers_only:
            raise CheckpointError(
                f"Cannot read the header of {self.name} alone, because the server does not answer "
                "range requests. Download the model first, or plan with weights=False."
            )
        if self._info.size is not None:
            check_space(self._repo, [self])
        self.download()
        self._cached = LocalFile(self.path)
        return self._cached
