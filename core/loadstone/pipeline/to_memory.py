"""Mapping or streaming the weights of some jobs into memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from loadstone.base.errors import ResourceError
from loadstone.base.request import LoadRequest
from loadstone.base.units import format_bytes
from loadstone.devices.backend import Backend
from loadstone.execution import huge_pages
from loadstone.execution.block_reader import BlockReader
from loadstone.execution.executor import Transfer, execute, spans_of
from loadstone.execution.mapping import MappedFiles
from loadstone.execution.readahead import ReadAhead
from loadstone.execution.sinks import DenseSink, PackedSink
from loadstone.lowbit.packed import Packed
from loadstone.pipeline.downloads import Downloads
from loadstone.planning.jobs import Job, stored_as_held
from loadstone.planning.memory import available_memory
from loadstone.planning.offloading import count_bytes


class ToMemory:
    """Making one allocates the tensors, and finishes the downloads. `run` then fills them."""

    def __init__(
        self,
        jobs: Sequence[Job],
        backend: Backend,
        request: LoadRequest,
        downloads: Downloads,
        mappings: MappedFiles,
    ):
        self._jobs, self._backend, self._request = jobs, backend, request
        self._windows = BlockReader(backend.device.type == "cpu" and request.mmap)
        self._tensors: dict[int, list[torch.Tensor]] = {}
        copied = [self._allocate(index) for index, job in enumerate(jobs) if not job.entry.mapped]
        self._transfers = downloads.finish_while_running(copied)
        for index, job in enumerate(jobs):
            if job.entry.mapped:
                self._tensors[index] = mappings.tensors(stored_as_held(job.source, job.packing))
                if not self._tensors[index]:  # The system refused the mapping.
                    self._transfers.append(self._allocate(index))

    def _allocate(self, index: int) -> Transfer:
        job = self._jobs[index]
        self._tensors[index], transfer = _allocate_job(job, self._backend, self._windows)
        return transfer

    def run(self, advance: Callable[[int], None]) -> list[list[torch.Tensor]]:
        """Each job's tensors. `advance` is given the checkpoint's bytes as they are read."""
        mapped = [job for job in self._jobs if job.entry.mapped]
        if self._request.mmap is True or count_bytes(mapped) > available_memory()[0]:
            mapped = [job for job in mapped if not job.is_stack]  # Experts come when they are used.
        with ReadAhead(span for job in mapped for span in spans_of(job.source)) as ahead:
            execute(self._transfers, self._request.staging_bytes, advance, self._backend)
            ahead.finish()
            streamed = sum(transfer.total for transfer in self._transfers)
            advance(sum(job.progress_bytes for job in self._jobs) - streamed)
            self._windows.check()
        self._backend.synchronize()
        return [self._tensors[index] for index in range(len(self._jobs))]


def _allocate_job(
    job: Job, backend: Backend, windows: BlockReader
) -> tuple[list[torch.Tensor], Transfer]:
    """A job's final tensors, still uninitialised, and the transfer that fills them."""
    if job.target is not None:
        tensors = [job.target]
    else:
        tensors = [_allocate(job, backend, *spec) for spec in job.tensor_specs]
    return tensors, transfer_into(job, tensors, backend, windows)


def transfer_into(
    job: Job, tensors: Sequence[torch.Tensor], backend: Backend, windows: BlockReader
) -> Transfer:
    """A low-bit weight has one of the `tensors` for each spec of its packing."""
    source, name, packing = job.source, job.param.name, job.packing
    if packing is None:
        dense = DenseSink(name, tensors[0], backend.upload, windows.read)
        return Transfer(source, dense, counts_as=job.progress_bytes)
    packed = Packed(packing, dict(zip(packing.specs(), tensors, strict=True)), source.shape[:-2])
    first, columns = job.first_column, packing.columns
    cut = None if columns == source.shape[-1] else (first, first + columns)
    sink = PackedSink(name, backend.upload, packed, cut, read=windows.read)
    return Transfer(source, sink, counts_as=job.progress_bytes)


def _allocate(job: Job, backend: Backend, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    try:
        if job.device == backend.device and backend.allocate is not None:
            return backend.allocate(shape, dtype)
        if job.device.type == "cpu":
            return huge_pages.allocate(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=job.device)
    except (MemoryError, RuntimeError) as error:
        raise ResourceError(
            f"Cannot allocate {format_bytes(job.entry.memory_bytes)} on {job.device} for "
            f"{job.param.name}: {error}"
        ) from error
