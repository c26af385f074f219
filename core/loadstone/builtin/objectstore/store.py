"""The four requests that a folder makes of a file system, each tried once."""

from __future__ import annotations

import posixpath
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

# These fields of a file system's `info` change when a file is written again.
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "created")
# Other blocking file systems, such as ftp and tar, share one cursor among all threads.
_THREAD_SAFE = {"hf", "hdfs", "webhdfs"}
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Stat:
    """Two of these are equal only if they describe the same contents."""

    size: int
    version: tuple[object, ...] = ()
    is_folder: bool = False


class Store:
    """Any fsspec file system. A subclass does better where it knows the protocol."""

    def __init__(self, fs: Any):
        self.fs = fs
        self.protocols = {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)
        is_safe = fs.async_impl or self.protocols & _THREAD_SAFE
        self._lock: AbstractContextManager[object] = nullcontext() if is_safe else threading.Lock()

    def stat(self, path: str) -> Stat:
        with self._lock:
            self.fs.invalidate_cache()
            info = self.fs.info(path)
        if info["type"] == "directory":
            return Stat(0, is_folder=True)
        return Stat(int(info["size"]), tuple(info.get(key) for key in _VERSION_KEYS))

    def names(self, path: str) -> list[str] | None:
        """What is directly in a folder, with a ``/`` after subfolders; None if it cannot say."""
        with self._lock:
            entries = self.fs.ls(path, detail=True)
        names = set()
        for entry in entries:
            # Consoles mark a folder with an empty object of the same name.
            if entry["name"].strip("/") != path.strip("/"):
                name = posixpath.basename(entry["name"].rstrip("/"))
                names.add(f"{name}/" if entry["type"] == "directory" else name)
        return sorted(names)

    def glob(self, pattern: str) -> list[str]:
        with self._lock:
            found = self.fs.glob(pattern, detail=True)
        return sorted(path for path, entry in found.items() if entry["type"] != "directory")

    def read(self, path: str, offset: int, buffer: memoryview, expected: Stat) -> bool:
        """Fill `buffer`, and say whether it came from the version of the file that is expected."""
        with self._lock:
            data = self.fs.cat_file(path, start=offset, end=offset + len(buffer))
        if self.stat(path) != expected:
            return False
        if len(data) != len(buffer):
            raise ConnectionError(f"got {len(data):,} of {len(buffer):,} bytes")
        buffer[:] = data
        return True


async def read_body(buffer: memoryview, read: Callable[[int], Awaitable[bytes]]) -> None:
    """Stream a response into its final memory."""
    done = 0
    while done < len(buffer):
        chunk = await read(min(len(buffer) - done, _CHUNK_BYTES))
        if not chunk:
            raise ConnectionError(f"got {done:,} of {len(buffer):,} bytes")
        buffer[done : done + len(chunk)] = chunk
        done += len(chunk)
