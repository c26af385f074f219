"""The upload path that accelerators share.

Each worker thread has an upload stream: a side stream and a ring of pinned buffers. It reads a file
into one buffer while the device is still copying from another, and queues casting and quantizing
behind the copy. The streams share nothing, so they need no lock and none waits for another.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from loadstone.base.errors import ResourceError
from loadstone.base.tensor_bytes import as_bytes
from loadstone.base.units import format_bytes
from loadstone.devices.backend import Backend
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.stored import bytes_of

_BUFFERS = 2
_MAX_BUFFER_BYTES = 64 << 20
# Every accelerator converts among these dtypes as the CPU does. Some lack float64 or float8.
_CONVERTIBLE = (torch.float32, torch.bfloat16, torch.float16)


class UploadStream:
    """One thread's uploads. Creating it makes its side stream that thread's current stream."""

    def __init__(self, backend: Backend, buffer_bytes: int):
        runtime: Any = backend.runtime
        self.device = backend.device
        self._dtypes = [d for d in _CONVERTIBLE if backend.dtypes is None or d in backend.dtypes]
        # This comes first, or pinning memory would open a context on device 0.
        runtime.set_device(self.device)
        self.stream = runtime.Stream(self.device)
        runtime.set_stream(self.stream)
        self._capacity = buffer_bytes
        # Each buffer, oldest first, with the event that follows the last copy from it.
        self._ring: deque[tuple[torch.Tensor, Any]] = deque()

    def can_convert(self, *dtypes: torch.dtype) -> bool:
        return all(dtype in self._dtypes for dtype in dtypes)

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

    def __init__(self, backend: Backend, budget: int):
        """`budget` is the pinned memory that one thread may take."""
        self._backend = backend
        self._runtime: Any = backend.runtime
        # torch rounds pinned allocations up to a power of two.
        self.buffer_bytes = min(1 << (budget // _BUFFERS).bit_length() - 1, _MAX_BUFFER_BYTES)
        self._streams: dict[int, UploadStream] = {}
        self._closed = False

    def __enter__(self) -> UploadStreams:
        # Side streams do not wait for what was queued earlier on the memory that they will fill.
        self._runtime.synchronize(self._backend.device)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        for uploader in list(self._streams.values()):
            uploader.stream.synchronize()
        self._streams.clear()
        # The allocator reserves freed blocks for the stream that used them, which is now finished.
        with self._runtime.device(self._backend.device):
            self._runtime.empty_cache()

    @contextmanager
    def for_thread(self) -> Iterator[UploadStream]:
        """The calling thread's stream, which is made on first use."""
        thread = threading.get_ident()
        if (uploader := self._streams.get(thread)) is None:
            uploader = self._streams[thread] = UploadStream(self._backend, self.buffer_bytes)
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
