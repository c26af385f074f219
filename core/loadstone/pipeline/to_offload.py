"""Giving the offloaded jobs of a load their stores, and the tensors that stand for them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from loadstone.base.device_map import CPU, DISK
from loadstone.base.errors import ResourceError
from loadstone.base.units import format_bytes
from loadstone.checksums.known import KnownChecksums
from loadstone.execution.executor import Transfer, execute
from loadstone.execution.sinks import Sink
from loadstone.files.disks import free_bytes, is_in_hub_cache
from loadstone.files.file import File, LocalFile
from loadstone.lazy.node import Node
from loadstone.lazy.region import Region
from loadstone.offload.pager import Pager
from loadstone.offload.stores import FileStore, MemoryStore, OffloadFile, Store
from loadstone.offload.tensor import OffloadedTensor
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job, stored_as_held
from loadstone.planning.memory import available_memory
from loadstone.planning.offloading import count_bytes, needs_writing, offloaded_blocks
from loadstone.sources.resolve import weight_files

#: Streams jobs into the CPU's memory, and returns each one's tensors.
Stream = Callable[[Sequence[Job]], list[list[torch.Tensor]]]


class _Discard(Sink):
    """Reading is all that a checksum needs."""

    def move(self, source: Node, region: Region) -> None:
        source.read(region)


def check_offload_space(jobs: Sequence[Job], inputs: LoadInputs) -> None:
    if needed := count_bytes(filter(needs_writing, jobs)):
        folder = _folder(inputs)
        if needed > (free := free_bytes(folder)):
            raise ResourceError(
                f"Offloading needs {format_bytes(needed)} in {folder}, which has "
                f"{format_bytes(free)} free."
            )


def fits_in_page_cache(jobs: Sequence[Job]) -> bool:
    """Ask before any weight is allocated."""
    resident = count_bytes(job for job in jobs if job.entry.device == CPU)
    fetched = count_bytes(job for job in jobs if job.entry.device == DISK and not job.is_sparse)
    return resident + fetched <= available_memory()[0]


def offload(
    jobs: Sequence[Job], inputs: LoadInputs, stream: Stream, is_cached: bool
) -> list[list[torch.Tensor]]:
    """The tensors of each job. The checkpoint's files must have been downloaded."""
    stores = _in_checkpoint([job for job in jobs if job.spans is not None], inputs)
    in_memory = [job for job in jobs if job.entry.device == CPU]
    for job, tensors in zip(in_memory, stream(in_memory), strict=True):
        stores[job.param.name] = [MemoryStore(each.view(-1).view(torch.uint8)) for each in tensors]
    if written := list(filter(needs_writing, jobs)):
        stores |= _in_folder(written, inputs, stream)
    blocks = [
        [s for job in block for s in stores[job.param.name]] for block in offloaded_blocks(jobs)
    ]
    pager = Pager(inputs.backend, blocks, direct=sys.platform == "linux" and not is_cached)
    return [
        [
            OffloadedTensor.of(pager, store, *spec)
            for store, spec in zip(stores[job.param.name], job.tensor_specs, strict=True)
        ]
        for job in jobs
    ]


def _folder(inputs: LoadInputs) -> Path:
    assert inputs.request.offload_folder is not None
    return Path(inputs.request.offload_folder).expanduser().absolute()


def _in_checkpoint(jobs: Sequence[Job], inputs: LoadInputs) -> dict[str, list[Store]]:
    @functools.cache
    def pinned(file: File) -> LocalFile:
        """The checkpoint's own object may hold a token or a connection."""
        assert file.path is not None
        local = LocalFile(file.path).pinned()
        file.check_unchanged()
        return local

    stores: dict[str, list[Store]] = {}
    for job in jobs:
        # float32 matmul sums in another order for a weight that is not aligned to 16 bytes.
        alignment = 16 if job.param.dtype.itemsize >= 4 else 8
        stores[job.param.name] = [
            FileStore([(pinned(file), at, length) for file, at, length in spans], alignment)
            for spans in job.spans or ()
        ]
    if jobs and _has_checksums_to_check(inputs):
        sources = (each for job in jobs for each in stored_as_held(job.source, job.packing))
        transfers = [Transfer(source, _Discard()) for source in sources]
        execute(transfers, inputs.request.staging_bytes, lambda _: None)
    return stores


def _has_checksums_to_check(inputs: LoadInputs) -> bool:
    """As with mapped weights, the Hub cache and ``mmap=True`` are taken on trust."""
    folder = inputs.checkpoint.folder
    if folder is None or inputs.request.mmap is True:
        return False
    known = KnownChecksums(folder)
    return any(
        (file.crc_checker.ranges or known.hashes(name)) and not is_in_hub_cache(file.path)
        for name, file in weight_files(inputs.checkpoint).items()
        if file.path is not None
    )


def _in_folder(jobs: Sequence[Job], inputs: LoadInputs, stream: Stream) -> dict[str, list[Store]]:
    file, stores = OffloadFile(_folder(inputs)), dict[str, list[Store]]()
    try:
        for batch in _batches(jobs, inputs.request.staging_bytes // 2):
            for job, tensors in zip(batch, stream(batch), strict=True):
                stores[job.param.name] = [file.append(tensor) for tensor in tensors]
            del tensors
    except BaseException:
        file.remove()
        raise
    file.file.pinned()
    return stores


def _batches(jobs: Sequence[Job], limit: int) -> Iterator[list[Job]]:
    """Runs of jobs within `limit` bytes, unless one alone is larger."""
    batch, size = list[Job](), 0
    for job in jobs:
        if batch and size + job.entry.memory_bytes > limit:
            yield batch
            batch, size = [], 0
        batch.append(job)
        size += job.entry.memory_bytes
    yield batch
