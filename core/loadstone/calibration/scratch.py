"""A temporary file for tensors, so that memory does not grow with a model's depth."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import torch

from loadstone.base.errors import ResourceError
from loadstone.files.file import File
from loadstone.lazy.stored import Stored, bytes_of


class ScratchFile(File):
    name = "a temporary file"

    def __init__(self, stream: IO[bytes]):
        self._stream, self._size, self._lock = stream, 0, threading.Lock()

    @property
    def size(self) -> int:
        return self._size

    def append(self, tensor: torch.Tensor) -> Stored:
        """Write a tensor, and return the lazy one that reads it back."""
        data = bytes_of(tensor.detach().cpu().clone(memory_format=torch.contiguous_format))
        with self._lock:
            offset = self._stream.seek(self._size)
            try:
                self._stream.write(data)
                self._stream.flush()
            except OSError as error:
                raise ResourceError(
                    f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
                    "Make room there, or set TMPDIR to another disk."
                ) from error
            self._size += len(data)
        return Stored(self, offset, tensor.shape, tensor.dtype, None, None)

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        with self._lock:
            for offset, buffer in ranges:
                self._stream.seek(offset)
                self._stream.readinto(buffer)  # type: ignore[attr-defined]


@contextmanager
def scratch_file() -> Iterator[ScratchFile]:
    """The system deletes the file when it is closed, also if the process is killed."""
    with tempfile.TemporaryFile(prefix="loadstone-") as stream:
        yield ScratchFile(stream)
