"""Fetching offloaded weights a block at a time, with the next block on its way meanwhile."""

from __future__ import annotations

import functools
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from loadstone.devices.backend import Backend
from loadstone.execution.huge_pages import allocate
from loadstone.files.direct import DirectFile
from loadstone.files.file import File
from loadstone.files.mapped import Memory
from loadstone.offload.stores import FileStore, MemoryStore, Store

# The kernel cuts a large request into many, which fill the disk's queue. More threads than these
# only take turns with the ones that compute. Scattered reads are small, and need more.
_BLOCK_THREADS, _SCATTERED_THREADS = 3, 8
_REQUEST_BYTES = 16 << 20
_UNTHREADED_BYTES = 1 << 20
_PAGE = 4096

#: The start and the length of some bytes of a store.
Range = tuple[int, int]
#: The stores that a model uses together, such as those of one layer.
Block = Sequence[Store]
_Task = Callable[[], None]


class Pager:
    """Holds the block that is computing, and the one that came after it the last time.

    Args:
        blocks: in the order that is expected of the first pass. A store that is in none, such as a
            stack of experts, is read when it is needed, and only as far as it is needed.
        direct: whether blocks bypass the page cache. A cache that cannot hold them all would drop
            each one just before its next use, and the model's mapped weights with it.
    """

    def __init__(self, backend: Backend, blocks: Sequence[Block], direct: bool):
        self.device, self._runtime = backend.device, backend.runtime
        self._blocks = blocks
        self._block_of = {store: index for index, block in enumerate(blocks) for store in block}
        self._successors = dict(itertools.pairwise(range(len(blocks))))
        self._open: Callable[[File], File] = functools.cache(DirectFile) if direct else _as_it_is
        self._arena_bytes = max((sum(map(_room, block)) for block in blocks), default=0)
        self._forget()

    def _forget(self) -> None:
        self._pid, self._lock = os.getpid(), threading.Lock()
        self._current: int | None = None
        self._held: dict[int, dict[Store, Future[torch.Tensor]]] = {}
        self._spare: deque[torch.Tensor] = deque(maxlen=1)

    def fetch(self, store: Store) -> torch.Tensor:
        """All of a store's bytes on the device, for a model that is computing with them now."""
        if (index := self._block_of.get(store)) is None:
            return self.read(store, [(0, store.nbytes)])
        if self._pid != os.getpid():  # A forked child has none of the threads that were reading.
            self._forget()
        with self._lock:
            if index != self._current:
                self._move_to(index)
            arrival = self._held[index][store]
        try:
            data = arrival.result()
        except Exception:
            with self._lock:  # The next pass tries again.
                self._current, self._held = None, {}
            raise
        finally:
            _check(store)
        if self._runtime is not None:
            data.record_stream(self._runtime.current_stream(self.device))
        return data.to(self.device)

    def read(self, store: Store, ranges: Sequence[Range]) -> torch.Tensor:
        """Some ranges of a store, joined, on the device. The page cache keeps the popular ones."""
        if isinstance(store, MemoryStore):
            parts = [store.data[start : start + length] for start, length in ranges]
            return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(self.device)
        total = sum(length for _, length in ranges)
        data = allocate([total], torch.uint8)
        tasks = list(_reads(store, ranges, data.numpy(), _as_it_is))
        try:
            if total <= _UNTHREADED_BYTES:
                deque(map(_call, tasks), 0)
            else:
                with ThreadPoolExecutor(_SCATTERED_THREADS, "loadstone-pager") as pool:
                    deque(pool.map(_call, tasks), 0)
        finally:
            _check(store)
        return data.to(self.device)

    def _move_to(self, index: int) -> None:
        if self._current is not None:
            self._successors[self._current] = index
        self._current = None
        wanted = (index, self._successors.get(index, index))
        # What is dropped goes first, so that its memory serves the next block.
        self._held = {each: self._held[each] for each in wanted if each in self._held}
        for each in wanted:
            if each not in self._held:
                self._held[each] = self._start(self._blocks[each])
        self._current = index

    def _start(self, block: Block) -> dict[Store, Future[torch.Tensor]]:
        """The threads end with the block's last read, so an idle model has none."""
        pool = ThreadPoolExecutor(_BLOCK_THREADS, "loadstone-pager")
        arena, end = self._take_arena() if any(map(_room, block)) else None, 0
        arrivals = {}
        for store in block:
            reads: list[Future[None]] = []
            if isinstance(store, MemoryStore):
                data = store.data
            else:
                assert arena is not None
                memory = arena[end + store.page_offset :][: store.nbytes]
                tasks = _reads(store, [(0, store.nbytes)], memory, self._open)
                reads, end = [pool.submit(task) for task in tasks], end + _room(store)
                with torch.inference_mode(False):
                    data = torch.from_numpy(memory)
            arrivals[store] = pool.submit(_arrive, data, reads, self.device, self._runtime)
        pool.shutdown(wait=False)
        return arrivals

    def _take_arena(self) -> Memory:
        """Memory for a block. It is used again once no tensor views it, and never before."""
        memory = self._spare.pop() if self._spare else allocate([self._arena_bytes], torch.uint8)
        arena: Memory = memory.numpy()
        weakref.finalize(arena, self._spare.append, memory).atexit = False
        return arena


def _as_it_is(file: File) -> File:
    return file


def _call(task: _Task) -> None:
    task()


def _check(store: Store) -> None:
    if isinstance(store, FileStore):
        store.check_unchanged()


def _room(store: Store) -> int:
    """The whole pages that a store takes in an arena."""
    if isinstance(store, MemoryStore):
        return 0
    return -(-(store.page_offset + store.nbytes) // _PAGE) * _PAGE


def _reads(
    store: FileStore, ranges: Sequence[Range], memory: Memory, opened: Callable[[File], File]
) -> Iterator[_Task]:
    end = 0
    for file, offset, length in itertools.chain(*(store.spans(*each) for each in ranges)):
        for at in range(0, length, _REQUEST_BYTES):
            target = memory[end + at : end + min(at + _REQUEST_BYTES, length)]
            yield functools.partial(opened(file).read_into, [(offset + at, target.data)])
        end += length


def _arrive(
    data: torch.Tensor, reads: Sequence[Future[None]], device: torch.device, runtime: Any
) -> torch.Tensor:
    """A device that has streams gets its copy from this thread, beside the one that computes."""
    for read in reads:
        read.result()
    if runtime is None:
        return data
    stream = runtime.Stream(device)
    with runtime.stream(stream):
        data = data.to(device, non_blocking=True)
    stream.synchronize()
    return data
