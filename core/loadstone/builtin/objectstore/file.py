"""One object, pinned to the version that was first seen."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from loadstone import CheckpointError, File
from loadstone.builtin.objectstore.connection import Connection
from loadstone.builtin.objectstore.errors import NotFoundError, changed_error
from loadstone.builtin.objectstore.store import Stat

# One request serves the several small reads that a header takes.
_HEAD_BYTES = 1 << 16
# This bounds what a retry repeats, and the copy that some file systems make.
_REQUEST_BYTES = 16 << 20


class ObjectFile(File):
    # This is a round trip of 20 ms, on a connection of 50 MB/s.
    request_cost = 1 << 20

    def __init__(self, connection: Connection, path: str, name: str):
        self._connection = connection
        self._path = path
        self._head: bytes | None = None
        self.name = name

    @functools.cached_property
    def _stat(self) -> Stat:
        stat = self._connection.retry(self.name, self._connection.store.stat, self._path)
        if stat.is_folder:
            raise NotFoundError(f"Cannot read {self.name}: it is a folder or a web page.")
        return stat

    @property
    def size(self) -> int:
        return self._stat.size

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        for offset, buffer in ranges:
            stop = offset + len(buffer)
            if stop > self.size:
                raise CheckpointError(f"{self.name} ended early: it is cut off.")
            if stop <= _HEAD_BYTES:
                buffer[:] = self._read_head()[offset:stop]
                continue
            for at in range(0, len(buffer), _REQUEST_BYTES):
                self._request(offset + at, buffer[at : at + _REQUEST_BYTES])

    def _read_head(self) -> bytes:
        if self._head is None:
            head = bytearray(min(self.size, _HEAD_BYTES))
            if head:
                self._request(0, memoryview(head))
            self._head = bytes(head)
        return self._head

    def _request(self, offset: int, buffer: memoryview) -> None:
        read, stat = self._connection.store.read, self._stat
        try:
            unchanged = self._connection.retry(self.name, read, self._path, offset, buffer, stat)
        except NotFoundError:
            raise CheckpointError(f"{self.name} was deleted while it was being read.") from None
        if not unchanged:
            raise changed_error(self.name)
