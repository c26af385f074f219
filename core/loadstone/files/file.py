"""A file that can be read by byte range, wherever it is."""

from __future__ import annotations

import functools
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from io import FileIO
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from loadstone.base.errors import CheckpointError
from loadstone.files.crc import CrcChecker, CrcRange

_CHUNK_BYTES = 2 << 20


class File(ABC):
    """A file that several threads can read by byte range."""

    #: How messages name this file.
    name: str
    #: What one more request costs, as the bytes that could be read in that time. Gaps smaller
    #: than this are read through, and reads are made large enough to hide it.
    request_cost = 1 << 14
    #: Set it once the file is whole at its `path`, and a load may convert it while its folder
    #: fetches others. That it exists there is no proof: it may be half written.
    has_arrived = False

    @property
    @abstractmethod
    def size(self) -> int:
        """The length in bytes."""

    @abstractmethod
    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        """Fill each buffer from its offset, whole, or raise `CheckpointError`."""

    @property
    def path(self) -> Path | None:
        """Where the file is on this machine, or will be once its folder has fetched it."""
        return None

    @property
    def sha256(self) -> str | None:
        """The hash that the file should have, if its source publishes one."""
        return None

    def read(self, offset: int, count: int) -> bytes:
        """Exactly `count` bytes from `offset`."""
        if offset < 0 or count < 0 or offset + count > self.size:
            raise CheckpointError(
                f"{self.name} has {self.size:,} bytes, but its contents reach to byte "
                f"{offset + count:,}. It is cut off or damaged: download or copy it again."
            )
        buffer = bytearray(count)
        if count:
            self.read_into([(offset, memoryview(buffer))])
        return bytes(buffer)

    def read_prefix(self, limit: int) -> bytes:
        """The first `limit` bytes, or all of a shorter file."""
        return self.read(0, min(self.size, limit))

    def check_unchanged(self) -> None:
        """Raise if the file has changed since its header was read, which every read notices."""
        self.read(0, 1)

    def chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        """Read a range in order. Each chunk is valid only until the next one is taken."""
        step = max(_CHUNK_BYTES, 8 * self.request_cost)
        buffer = memoryview(bytearray(min(stop - start, step)))
        for offset in range(start, stop, step):
            self.read_into([(offset, buffer[: stop - offset])])
            yield buffer[: stop - offset]

    def crc32(self, start: int, stop: int) -> int:
        """Read a range and return its CRC-32."""
        return functools.reduce(lambda crc, chunk: crc32(chunk, crc), self.chunks(start, stop), 0)

    def expect_crc32(self, offset: int, count: int, crc: int, complaint: str) -> None:
        """Declare a checksum that the format stores. If these bytes differ from it, reading the
        tensors in them raises `CheckpointError` with `complaint` as its message."""
        self.crc_checker.expect(CrcRange(offset, offset + count, crc, complaint))

    @property
    def crc_checker(self) -> CrcChecker:
        # A subclass need not call a constructor, and two threads must get the same checker.
        state: dict[str, CrcChecker] = vars(self)
        return state.get("_crc_checker") or state.setdefault("_crc_checker", CrcChecker())

    def read_checked(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        """`read_into` for the bytes of tensors, which count towards the file's checksums."""
        self.read_into(ranges)
        self.crc_checker.update(ranges, self.crc32)


class LocalFile(File):
    """A file on this machine. No handle stays open, and a file that changes is noticed."""

    has_arrived = True

    def __init__(self, path: str | os.PathLike[str]):
        self._path = Path(path).absolute()
        self.name = os.fspath(path)

    @property
    def path(self) -> Path:
        return self._path

    @functools.cached_property
    def _status(self) -> os.stat_result:
        try:
            status = self._path.stat()
        except OSError as error:
            cause = "it is a broken link" if self._path.is_symlink() else error.strerror
            raise CheckpointError(f"Cannot read {self.name}: {cause}.") from error
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"Cannot read {self.name}: it is not a regular file.")
        return status

    @property
    def size(self) -> int:
        return self._status.st_size

    def pinned(self) -> LocalFile:
        """Record the file's state now, unless it is recorded, so that a later change is noticed."""
        _ = self._status
        return self

    def is_unchanged(self) -> bool:
        try:
            return _identity(self._path.stat()) == _identity(self._status)
        except OSError:
            return False

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        expected = _identity(self._status)
        try:
            with FileIO(self._path) as handle:
                for offset, buffer in ranges:
                    handle.seek(offset)
                    while buffer:
                        count = handle.readinto(buffer)
                        if not count:
                            raise CheckpointError(f"{self.name} ended early: it is cut off.")
                        buffer = buffer[count:]
                if _identity(os.fstat(handle.fileno())) != expected:
                    raise CheckpointError(
                        f"{self.name} changed while it was being read. "
                        "Wait for its writer to finish, then load again."
                    )
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.name}: {error.strerror}.") from error


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
