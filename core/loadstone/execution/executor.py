"""The thread pool that streams lazy tensors into sinks within a staging budget."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

import torch
from threadpoolctl import ThreadpoolController

from loadstone.devices.backend import Backend
from loadstone.devices.upload import UploadStreams
from loadstone.execution.readahead import ReadAhead
from loadstone.execution.sinks import BLOCK_ELEMENTS, MemorySink, Sink, is_quantized_on
from loadstone.files.file import File
from loadstone.lazy.encoded import Encoded
from loadstone.lazy.node import InMemory, Node
from loadstone.lazy.region import Region, blocks
from loadstone.lazy.spans import Span
from loadstone.lazy.stored import Stored

_MAX_THREADS = 32
_REMOTE_THREADS = 8
_UNSTAGED_THREADS = 16  # Threads that need no staging memory only wait for a disk.
# One reader cannot fill a PCIe link, and a launcher often gives torch just one thread.
_UPLOAD_THREADS = 8
_MIN_STAGING_PER_THREAD = 8 << 20
# A contiguous read has no working copies to keep in cache, and each read costs interpreter time.
_PLAIN_READ_ELEMENTS = 4 * BLOCK_ELEMENTS
_WASTE = 0.25  # A read may lose this share of its bytes to requests and gaps.
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.5

#: Does some work, and may return the bytes that count as progress.
Task = Callable[[], int | None]


@dataclass(frozen=True)
class Transfer:
    """`block_bytes` is how much to move at once, where that takes no staging memory.

    Progress counts it as `counts_as` bytes, and by default as those of its source.
    """

    source: Node
    sink: Sink
    block_bytes: int | None = None
    counts_as: int | None = None

    @property
    def total(self) -> int:
        return self.source.nbytes if self.counts_as is None else self.counts_as


@dataclass(frozen=True)
class _UploadSink(Sink):
    """Fills a sink on an accelerator through the upload stream of the calling thread."""

    sink: MemorySink
    streams: UploadStreams

    @property
    def row_unit(self) -> int | None:
        return self.sink.row_unit

    def move(self, source: Node, region: Region) -> None:
        with self.streams.for_thread() as uploader:
            self.sink.move_through(uploader, source, region)


def execute(
    transfers: Sequence[Transfer],
    staging_bytes: int,
    advance: Callable[[int], None],
    backend: Backend | None = None,
) -> None:
    """Run transfers, and call `advance` on this thread with the bytes that are done.

    Transfers to `backend`'s device take the upload path that the backend asks for.
    """
    if not transfers:
        return
    threads = min(torch.get_num_threads(), _MAX_THREADS)
    with ReadAhead(span for transfer in transfers for span in spans_of(transfer.source)):
        if any(_is_remote(transfer.source) for transfer in transfers):
            threads = max(threads, _REMOTE_THREADS)
        if any(transfer.block_bytes for transfer in transfers):
            threads = max(threads, _UNSTAGED_THREADS)
        if backend is not None and backend.runtime is not None:
            _run_uploads(transfers, max(threads, _UPLOAD_THREADS), staging_bytes, advance, backend)
            return
        threads, budget = _divide_staging(staging_bytes, threads)
        with Workers(threads, advance) as workers:
            if backend is not None and backend.whole_tensors:
                for transfer in transfers:
                    _run_on_host(transfer, workers, budget)
            else:
                _run(transfers, workers, budget)


def spans_of(source: Node) -> Iterator[Span]:
    """The contiguous spans of files that a source reads. Strided reads are left out."""
    whole = Region.whole(source.shape)
    pending = [(source, whole)] if whole.numel else []
    while pending:
        node, region = pending.pop()
        if isinstance(node, Stored):
            if extent := node.extent(region):
                yield *extent, region.numel * node.dtype.itemsize
        else:
            pending += [part for part in reversed(node.parts(region)) if part[1].numel]


def _divide_staging(staging_bytes: int, max_threads: int) -> tuple[int, int]:
    """The number of threads that the staging memory allows, and the budget of each."""
    threads = max(1, min(max_threads, staging_bytes // _MIN_STAGING_PER_THREAD))
    return threads, staging_bytes // threads


def _run(transfers: Sequence[Transfer], workers: Workers, budget: int) -> None:
    unsplit = [transfer for transfer in transfers if transfer.source.unsplit_bytes()]
    streamed = [transfer for transfer in transfers if not transfer.source.unsplit_bytes()]
    workers.run(task for transfer in streamed for task in _tasks(transfer, budget))
    # These run one at a time, so that only the largest of them adds to the peak.
    for transfer in unsplit:
        _run_unsplit(transfer, workers, budget)


def _run_uploads(
    transfers: Sequence[Transfer],
    threads: int,
    staging_bytes: int,
    advance: Callable[[int], None],
    backend: Backend,
) -> None:
    # Half of a thread's share is pinned, and half is for blocks that are put together on the CPU.
    threads, budget = _divide_staging(staging_bytes // 2, threads)
    with UploadStreams(backend, budget, threads) as streams, Workers(threads, advance) as workers:
        routed = [
            replace(each, sink=_UploadSink(each.sink, streams))
            if isinstance(each.sink, MemorySink) and each.sink.tensors[0].device == backend.device
            else each
            for each in transfers
        ]
        _run(routed, workers, budget)


def _run_on_host(transfer: Transfer, workers: Workers, budget: int) -> None:
    """Fill a copy on the CPU, and hand it over in one piece from the calling thread."""
    sink = transfer.sink
    assert isinstance(sink, MemorySink)
    copies = [torch.empty(each.shape, dtype=each.dtype, device="cpu") for each in sink.tensors]
    _run([replace(transfer, sink=sink.into(copies))], workers, budget)
    for target, values in zip(sink.tensors, copies, strict=True):
        target.copy_(values)


def _is_remote(source: Node) -> bool:
    return any(
        isinstance(node, Stored) and node.file.request_cost > File.request_cost
        for node in source.walk()
    )


def _is_contiguous(source: Node) -> bool:
    nodes = source.inputs if isinstance(source, Encoded) else [source]
    return all(node.extent(Region.whole(node.shape)) for node in nodes)


def _read_into_memory(source: Node) -> Node:
    if isinstance(source, Encoded):
        return source.with_inputs([_read_into_memory(node) for node in source.inputs])
    return InMemory(source.read(Region.whole(source.shape)))


def _run_unsplit(transfer: Transfer, workers: Workers, budget: int) -> None:
    # A worker does the read, so that Ctrl-C still reaches this thread.
    loaded: list[Node] = []
    workers.run([lambda: loaded.append(_read_into_memory(transfer.source))])
    workers.run(_tasks(Transfer(loaded.pop(), transfer.sink, None, transfer.total), budget))


def _regions(transfer: Transfer, elements: int) -> Iterator[Region]:
    shape, unit = transfer.source.shape, transfer.sink.row_unit
    if unit is None:
        return blocks(shape, elements)
    row = max(1, shape[-1])
    return blocks(shape, max(1, elements // (row * unit)) * unit * row)


def _tasks(transfer: Transfer, budget: int) -> Iterator[Task]:
    source = transfer.source
    # A block is held as it was read, and in a working copy or two of up to four bytes an element.
    ceiling = budget // (source.dtype.itemsize + 8)
    elements = min(BLOCK_ELEMENTS, ceiling)
    if transfer.block_bytes is not None:
        elements = ceiling = transfer.block_bytes // source.dtype.itemsize
    elif _is_contiguous(source):
        elements = min(_PLAIN_READ_ELEMENTS, ceiling)
        if isinstance(transfer.sink, _UploadSink):
            # The file is read straight into the ring, and a device prefers few large operations.
            streams = transfer.sink.streams
            quantized = is_quantized_on(streams.backend, source)
            elements = ceiling = streams.block_elements(source.dtype, quantized)
    elif isinstance(source, Encoded) and not source.is_pending:
        # Stored codes take a byte each at most, so as many more of them fit in the cache.
        elements = min(_PLAIN_READ_ELEMENTS, ceiling)
    moved, count = 0, math.prod(source.shape)
    for region in _regions(transfer, _grow(transfer, elements, ceiling)):
        before, moved = moved, moved + region.numel
        share = transfer.total * moved // count - transfer.total * before // count
        yield functools.partial(_move, transfer, region, share)


def _grow(transfer: Transfer, elements: int, ceiling: int) -> int:
    """Grow the reads while requests and gaps outweigh them, as for columns or an object store.

    The gaps in a rank's part of each row grow with the read, which would only leave the cache.
    """
    source, waste = transfer.source, {elements: 0.0}
    while first := next(_regions(transfer, elements), None):
        cost = source.cost(first)
        waste[elements] = cost.waste / max(1, cost.needed)
        if waste[elements] <= _WASTE or first.shape == source.shape or elements * 2 > ceiling:
            break
        elements *= 2
    return min(size for size in waste if waste[size] <= waste[elements] * 1.05)


def _move(transfer: Transfer, region: Region, share: int) -> int:
    transfer.sink.move(transfer.source, region)
    return share


@functools.cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _use_one_core() -> None:
    """Keep this thread's torch operators on this thread. OpenMP's limit is per thread, whereas
    ``torch.set_num_threads`` would change the whole process."""
    torch.get_num_threads()  # torch applies its own setting on a thread's first call.
    _openmp().limit(limits=1)


class Workers:
    """Threads that draw tasks from one iterator, and stop at the first error or interrupt."""

    def __init__(self, count: int, advance: Callable[[int], None]):
        _openmp()
        self._count = count
        self._advance = advance
        self._pool = ThreadPoolExecutor(count, "loadstone", _use_one_core)
        self._lock = threading.Lock()
        self._stopped = False
        self._done = 0

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stopped = True
        # After an interrupt, a thread that is stuck on the network must not hold the caller up.
        self._pool.shutdown(wait=kind is not KeyboardInterrupt)

    def run(self, tasks: Iterable[Task]) -> None:
        queue = iter(tasks)
        pending = {self._pool.submit(self._drain, queue) for _ in range(self._count)}
        try:
            while pending:
                finished, pending = wait(pending, _POLL_SECONDS, FIRST_EXCEPTION)
                while finished:
                    finished.pop().result()
                with self._lock:
                    done, self._done = self._done, 0
                self._advance(done)
        except BaseException:
            self._stopped = True
            wait(pending, _GRACE_SECONDS)
            pending = finished = set()  # Or their errors would keep the weights, in a cycle.
            raise

    def _drain(self, queue: Iterator[Task]) -> None:
        done = 0
        with torch.no_grad():
            while True:
                with self._lock:
                    self._done += done
                    task = None if self._stopped else next(queue, None)
                if task is None:
                    return
                done = task() or 0
