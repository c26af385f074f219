"""The upload path that accelerators share.

Each worker thread has a lane: a side stream, and a ring of pinned buffers. It reads a file into one
buffer while the device is still copying from another, and queues casting and quantizing behind
the copy. Lanes share nothing, so they need no lock and one's wait holds up no other.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from loadstone.base.errors import ResourceError
from loadstone.base.units import format_bytes
from loadstone.devices.backend import Backend
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.lazy.stored import bytes_of

_BUFFERS = 2
_MAX_BUFFER_BYTES = 64 << 20
# Every accelerator converts among these as the CPU does. Some have no float64 or float8 at all.
_CONVERTIBLE = (torch.float32, torch.bfloat16, torch.float16)


class UploadStream:
    """One thread's way to the device. Creating it makes its stream that thread's current one."""

    def __init__(self, backend: Backend, buffer_bytes: int):
        runtime: Any = backend.runtime
        self.device = backend.device
        self._dtypes = [d for d in _CONVERTIBLE if backend.dtypes is None or d in backend.dtypes]
        # First, or pinning memory would open a context on device 0.
        runtime.set_device(self.device)
        self.stream = runtime.Stream(self.device)
        runtime.set_stream(self.stream)
        self._size = buffer_bytes
        # Each buffer, oldest first, with the event that follows the last copy from it.
        self._ring: deque[tuple[torch.Tensor, Any]] = deque()

    def converts(self, *dtypes: torch.dtype) -> bool:
        return all(dtype in self._dtypes for dtype in dtypes)

    def fetch(self, source: Node, region: Region) -> torch.Tensor:
        """A region on the device, for work on this lane's stream."""
        block = torch.empty(region.shape, dtype=source.dtype, device=self.device)
        self.fill(block, source, region)
        return block

    def fill(self, target: torch.Tensor, source: Node, region: Region) -> None:
        """Queue the copy of a region into contiguous device memory of the same dtype."""
        extent = source.extent(region)
        if extent is None:
            self._send(target, source.read(region))
            return
        for start, buffer, piece in self._pieces(target):
            extent[0].read_checked([(extent[1] + start, bytes_of(buffer))])
            self._copy(piece, buffer)

    def upload(self, values: torch.Tensor) -> torch.Tensor:
        """`fetch`, for values that are on the CPU already."""
        block = torch.empty(values.shape, dtype=values.dtype, device=self.device)
        self._send(block, values)
        return block

    def _send(self, target: torch.Tensor, values: torch.Tensor) -> None:
        data = _as_bytes(values.contiguous())
        for start, buffer, piece in self._pieces(target):
            buffer.copy_(data[start : start + len(buffer)])
            self._copy(piece, buffer)

    def _pieces(self, target: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Each piece of `target` with its offset, and a buffer that no copy is reading."""
        data = _as_bytes(target)
        for start in range(0, len(data), self._size):
            piece = data[start : start + self._size]
            if len(self._ring) < _BUFFERS:
                self._ring.appendleft((self._pinned(), None))
            buffer, copied = self._ring[0]
            if copied is not None:
                copied.synchronize()
            yield start, buffer[: len(piece)], piece

    def _copy(self, piece: torch.Tensor, buffer: torch.Tensor) -> None:
        piece.copy_(buffer, non_blocking=True)
        self._ring.append((self._ring.popleft()[0], self.stream.record_event()))

    def _pinned(self) -> torch.Tensor:
        pin = self.device.type != "cpu"
        try:
            return torch.empty(self._size, dtype=torch.uint8, device="cpu", pin_memory=pin)
        except RuntimeError as error:
            raise ResourceError(
                f"Cannot pin {format_bytes(self._size)} of memory for uploads to {self.device}. "
                f"Lower staging_bytes=, or raise the limit on locked memory. {error}"
            ) from error


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    # Not view(-1): a contiguous tensor of one element may have any stride.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


class UploadStreams:
    """The lanes of one load. Leaving it waits for all that they queued, after an error too."""

    def __init__(self, backend: Backend, budget: int):
        """`budget` is the pinned memory that one thread may take."""
        self._backend = backend
        self._runtime: Any = backend.runtime
        # torch rounds pinned allocations up to a power of two.
        self.buffer_bytes = min(1 << (budget // _BUFFERS).bit_length() - 1, _MAX_BUFFER_BYTES)
        self._lanes: dict[int, UploadStream] = {}
        self._closed = False

    def __enter__(self) -> UploadStreams:
        # Side streams do not wait for what was queued earlier on the memory that they will fill.
        self._runtime.synchronize(self._backend.device)
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        for lane in list(self._lanes.values()):
            lane.stream.synchronize()
        self._lanes.clear()
        # The allocator keeps freed working blocks for their own stream, which is now done with.
        with self._runtime.device(self._backend.device):
            self._runtime.empty_cache()

    @contextmanager
    def own(self) -> Iterator[UploadStream]:
        """The calling worker's lane."""
        lane = self._lanes.get(threading.get_ident())
        if lane is None:
            lane = self._lanes[threading.get_ident()] = UploadStream(
                self._backend, self.buffer_bytes
            )
        try:
            yield lane
        except torch.OutOfMemoryError as error:
            raise ResourceError(
                f"The weights fit on {lane.device}, but the blocks that are being converted there "
                f"do not. Lower staging_bytes=. {error}"
            ) from error
        finally:
            # An interrupt does not wait for a stuck read, whose copy must not outlive its target.
            if self._closed:
                lane.stream.synchronize()
