"""Where the bytes of an offloaded tensor are kept."""

from __future__ import annotations

import bisect
import itertools
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from loadstone.base.errors import CheckpointError, ResourceError
from loadstone.files.file import LocalFile
from loadstone.lazy.stored import bytes_of

_PAGE = 4096

LocalSpan = tuple[LocalFile, int, int]


class FileStore:
    """Spans of files, which give the tensor when they are joined.

    `owner` is kept alive with it, and `alignment` is what the tensor's address needs.
    """

    def __init__(self, spans: Sequence[LocalSpan], alignment: int, owner: object = None):
        self._spans, self._owner = spans, owner
        self._starts = [0, *itertools.accumulate(length for _, _, length in spans)]
        self._files = {file for file, _, _ in spans}
        self.nbytes = self._starts[-1]
        #: A disk fills memory by itself only if that lies as far into a page as the bytes do.
        self.page_offset = 0 if spans[0][1] % alignment else spans[0][1] % _PAGE

    def spans(self, start: int, length: int) -> Iterator[LocalSpan]:
        """Where a range of the tensor's bytes lies."""
        index = bisect.bisect_right(self._starts, start) - 1
        while length:
            (file, offset, size), skipped = self._spans[index], start - self._starts[index]
            count = min(length, size - skipped)
            yield file, offset + skipped, count
            start, length, index = start + count, length - count, index + 1

    def check_unchanged(self) -> None:
        for file in self._files:
            if not file.is_unchanged():
                raise CheckpointError(
                    f"{file.name} has changed or gone since the model was loaded, and its "
                    "offloaded weights are read from there. Load the model again."
                )


@dataclass(frozen=True, eq=False)
class MemoryStore:
    """Flat bytes in the CPU's memory, for a model that computes on an accelerator."""

    data: torch.Tensor

    @property
    def nbytes(self) -> int:
        return len(self.data)


Store = FileStore | MemoryStore


class OffloadFile:
    """A file of converted weights in the offload folder. It is deleted with the last of them."""

    def __init__(self, folder: Path):
        try:
            folder.mkdir(parents=True, exist_ok=True)
            handle, name = tempfile.mkstemp(".offload", "loadstone-", folder)
        except OSError as error:
            raise ResourceError(f"Cannot write to offload_folder={folder}: {error}") from error
        os.close(handle)
        #: Pin it after the last `append`.
        self.file = LocalFile(name)
        self.remove = weakref.finalize(self, _remove, self.file.path, os.getpid())
        self._end = 0

    def append(self, tensor: torch.Tensor) -> FileStore:
        offset = -(-self._end // _PAGE) * _PAGE
        try:
            with self.file.path.open("r+b") as stream:
                stream.seek(offset)
                stream.write(bytes_of(tensor))
        except OSError as error:
            raise ResourceError(f"Cannot write {self.file.name}: {error.strerror}.") from error
        self._end = offset + tensor.nbytes
        return FileStore([(self.file, offset, tensor.nbytes)], 1, self)


def _remove(path: Path, pid: int) -> None:
    if os.getpid() == pid:  # A forked child shares the file with its parent.
        path.unlink(missing_ok=True)
