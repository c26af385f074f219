"""A file that can be read by byte range, wherever it is."""

from __future__ import annotations

import functools
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from io import FileIO
from pathlib import Path

from zlib_ng.zlib_ng import crc32

from loadstone.base.errors import CheckpointError
from loadstone.files.crc import Tally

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

    def chunks(self, start: int, stop: int) -> Iterator[memoryview]:
        """A range from start to end. Each chunk is valid until the next is taken."""
        step = max(_CHUNK_BYTES, 8 * self.request_cost)
        buffer = memoryview(bytearray(min(stop - start, step)))
        for offset in range(start, stop, step):
            self.read_into([(offset, buffer[: stop - offset])])
            yield buffer[: stop - offset]

    def crc32(self, start: int, stop: int) -> int:
        """The CRC-32 of a range, which is read for it."""
        return functools.reduce(lambda crc, chunk: crc32(chunk, crc), self.chunks(start, stop), 0)

    def expect_crc32(self, offset: int, count: int, crc: int, complaint: str) -> None:
        """For a format that stores checksums. If these bytes differ, reading the tensors in them
        raises `CheckpointError` with the `complaint`."""
        self.tally.expect(offset, offset + count, crc, complaint)

    @property
    def tally(self) -> Tally:
        # A subclass need not call a constructor, and two threads must get the same one.
        tally: Tally = vars(self).get("_tally") or vars(self).setdefault("_tally", Tally())
        return tally

    def read_checked(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        """`read_into` for the bytes of tensors, which count towards the file's checksums."""
        self.read_into(ranges)
        self.tally.add(ranges, self.crc32)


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
        """This file, as it is now if it has not been looked at yet."""
        _ = self._status
        return self

    def is_unchanged(self) -> bool:
        try:
            return _identity(self._path.stat()) == _identity(self._status)
        except OSError:
            return False

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        with self._open() as handle:
            for offset, buffer in ranges:
                handle.seek(offset)
                while buffer:
                    count = handle.readinto(buffer)
                    if not count:
                        raise CheckpointError(f"{self.name} ended early: it is cut off.")
                    buffer = buffer[count:]

    @contextmanager
    def _open(self) -> Iterator[FileIO]:
        expected = _identity(self._status)
        try:
            with FileIO(self._path) as handle:
                yield handle
                if _identity(os.fstat(handle.fileno())) != expected:
                    raise CheckpointError(
                        f"{self.name} changed while it was being read. "
                        "Wait for its writer to finish, then load again."
                    )
        except OSError as error:
            raise CheckpointError(f"Cannot read {self.name}: {error.strerror}.") from error


def _identity(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns
