"""The upload path that accelerators share.

Each worker thread has an upload stream: a side stream and a ring of pinned buffers. It reads a file
into one buffer while the device is still copying from another, and queues casting and quantizing
behind the copy. The streams share nothing, so they need no lock and none waits for another.
The host waits only for a buffer to come free: it reads the checks for NaN when all work is done.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from loadstone.base.errors import CheckpointError, ResourceError
from loadstone.base.tensor_bytes import as_bytes
from loadstone.base.units import format_bytes
from loadstone.devices.backend import Backend
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.stored import bytes_of
from loadstone.lowbit.finite import Peaks

_BUFFERS = 2
_MAX_BUFFER_BYTES = 64 << 20
# Every accelerator converts among these dtypes as the CPU does. Some lack float64 or float8.
_CONVERTIBLE = (torch.float32, torch.bfloat16, torch.float16)
# Quantizing a block takes dozens of launches, so a block spans several buffers if there is room.
_BLOCK_BUFFERS, _MAX_BLOCK_ELEMENTS = 4, 1 << 24
# The room that each value of a block is given for its working copies.
_WORKING_BYTES = 64


def can_convert(backend: Backend, *dtypes: torch.dtype) -> bool:
    known = backend.dtypes
    return all(dtype in _CONVERTIBLE and (known is None or dtype in known) for dtype in dtypes)


class UploadStream:
    """One thread's uploads. Creating it makes its side stream that thread's current stream."""

    def __init__(self, backend: Backend, buffer_bytes: int):
        runtime: Any = backend.runtime
        self.backend, self.device = backend, backend.device
        #: What the deferred checks have seen of each weight that this stream has quantized.
        self.peaks: dict[str, Peaks] = {}
        # This comes first, or pinning memory would open a context on device 0.
        runtime.set_device(self.device)
        self.stream = runtime.Stream(self.device)
        runtime.set_stream(self.stream)
        self._capacity = buffer_bytes
        # Each buffer, oldest first, with the event that follows the last copy from it.
        self._ring: deque[tuple[torch.Tensor, Any]] = deque()

    def read(self, source: Node, region: Region) -> torch.Tensor:
        """Read a region onto the device, for work that is queued on this stream."""
        block = torch.empty(region.shape, dtype=source.dtype, device=self.device)
        self.read_into(block, source, region)
        return block

    def read_into(self, target: torch.Tensor, source: Node, region: Region) -> None:
        """Queue the copy of a region into contiguous device memory of the same dtype."""
        if (extent := source.extent(region)) is None:
            self._copy_values(target, source.read(region))
            return
        file, offset = extent
        self._copy(target, lambda at, buffer: file.read_checked([(offset + at, bytes_of(buffer))]))

    def upload(self, values: torch.Tensor) -> torch.Tensor:
        """Like `read`, for values that are already in CPU memory."""
        block = torch.empty(values.shape, dtype=values.dtype, device=self.device)
        self._copy_values(block, values)
        return block

    def _copy_values(self, target: torch.Tensor, values: torch.Tensor) -> None:
        data = as_bytes(values.contiguous())
        self._copy(target, lambda at, buffer: buffer.copy_(data[at : at + len(buffer)]))

    def _copy(self, target: torch.Tensor, fill: Callable[[int, torch.Tensor], object]) -> None:
        """Copy through the ring. `fill` writes the bytes from an offset into a pinned buffer."""
        data = as_bytes(target)
        for start in range(0, len(data), self._capacity):
            chunk = data[start : start + self._capacity]
            if len(self._ring) < _BUFFERS:
                self._ring.appendleft((self._allocate_pinned(), None))
            buffer, last_copy = self._ring[0]
            if last_copy is not None:
                last_copy.synchronize()
            staged = buffer[: len(chunk)]
            fill(start, staged)
            chunk.copy_(staged, non_blocking=True)
            self._ring.append((self._ring.popleft()[0], self.stream.record_event()))

    def _allocate_pinned(self) -> torch.Tensor:
        pin = self.device.type != "cpu"
        try:
            return torch.empty(self._capacity, dtype=torch.uint8, device="cpu", pin_memory=pin)
        except RuntimeError as error:
            raise ResourceError(
                f"Cannot pin {format_bytes(self._capacity)} of memory for uploads to "
                f"{self.device}. Lower staging_bytes=, or raise the limit on locked memory. {error}"
            ) from error


class UploadStreams:
    """The upload streams of one load. Leaving it waits for their work, even after an error."""

    def __init__(self, backend: Backend, budget: int, threads: int):
        """`budget` is the pinned memory that each of the `threads` may take."""
        self.backend = backend
        self._runtime: Any = backend.runtime
        # torch rounds pinned allocations up to a power of two.
        self.buffer_bytes = min(1 << (budget // _BUFFERS).bit_length() - 1, _MAX_BUFFER_BYTES)
        self._streams: dict[int, UploadStream] = {}
        self._closed = False
        room = (backend.free_memory() or 0) // (threads * _WORKING_BYTES)
        self._block_limit = min(room, _MAX_BLOCK_ELEMENTS)

    def block_elements(self, dtype: torch.dtype, quantized: bool) -> int:
        """How many values of a contiguous tensor a thread moves at a time."""
        one = self.buffer_bytes // dtype.itemsize
        return max(one, min(_BLOCK_BUFFERS * one, self._block_limit)) if quantized else one

    def __enter__(self) -> UploadStreams:
        # Side streams do not wait for what was queued earlier on the memory that they will fill.
        self._runtime.synchronize(self.backend.device)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._closed = True
        for uploader in list(self._streams.values()):
            uploader.stream.synchronize()
        failure = None if error else self._failed_check()
        self._streams.clear()
        # The allocator reserves freed blocks for the stream that used them, which is now finished.
        with self._runtime.device(self.backend.device):
            self._runtime.empty_cache()
        if failure:
            raise CheckpointError(failure)

    def _failed_check(self) -> str | None:
        """Read every deferred check in one copy, and describe a weight that failed one."""
        checks = [
            (name, message, peak)
            for uploader in self._streams.values()
            for name, peaks in uploader.peaks.items()
            for message, peak in peaks.items()
        ]
        values = torch.stack([peak for *_, peak in checks]).tolist() if checks else []
        for (name, message, _), value in zip(checks, values, strict=True):
            if not math.isfinite(value):
                return f"Cannot quantize {name}: {message}."
        return None

    @contextmanager
    def for_thread(self) -> Iterator[UploadStream]:
        """The calling thread's stream, which is made on first use."""
        thread = threading.get_ident()
        if (uploader := self._streams.get(thread)) is None:
            uploader = self._streams[thread] = UploadStream(self.backend, self.buffer_bytes)
        try:
            yield uploader
        except torch.OutOfMemoryError as error:
            raise ResourceError(
                f"The weights fit on {uploader.device}, but the blocks that are being converted "
                f"there do not. Lower staging_bytes=. {error}"
            ) from error
        finally:
            # An interrupt does not wait for a stuck read, whose copy must not outlive its target.
            if self._closed:
                uploader.stream.synchronize()
