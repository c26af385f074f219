"""Changing the empty model as the plan says, and filling it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from loadstone.backend import Backend
from loadstone.errors import ResourceError
from loadstone.execution import pages
from loadstone.execution.checksums import check_read, leave_for_save
from loadstone.execution.downloads import Downloads, checkpoints_of
from loadstone.execution.executor import Transfer, execute, spans_of
from loadstone.execution.progress import progress_bar
from loadstone.execution.sinks import DenseSink, PackedSink
from loadstone.execution.windows import Windows
from loadstone.files.mapping import Mappings
from loadstone.files.readahead import ReadAhead
from loadstone.lowbit.module import make_low_bit
from loadstone.lowbit.packed import Packed, stored_specs
from loadstone.model import bridge
from loadstone.model.slots import Slot, fill, rebind, slot_groups
from loadstone.planning.draft import Draft
from loadstone.planning.matching import check_nothing_is_left_empty
from loadstone.planning.planner import Job, Work, stored_as_held
from loadstone.plugins.claims import Claim, blaming
from loadstone.ranks.holding import record_shard
from loadstone.ranks.team import Team
from loadstone.request import matches
from loadstone.strategy import ModelChange
from loadstone.units import format_bytes


def assemble(draft: Draft, work: Work, downloads: Downloads, team: Team) -> nn.Module:
    model, request, backend = draft.model, draft.request, draft.backend
    before = [(job.match.slots[0].get(), job) for job in work.jobs]
    for job in work.jobs:
        _prepare(job, request.freeze)
    bridge.mark_quantized(model, {job.param.module for job in work.jobs if job.packing})
    team.exchange(None)  # A change may wait for the other ranks without noticing a failure.
    model = _apply(model, (claim for claim in work.changes if claim.answer.stage != "loaded"))
    check_nothing_is_left_empty(
        model, (s for job in work.jobs for tied in _slots(job) for s in tied)
    )

    mappings, windows = Mappings(), Windows(backend.device.type == "cpu" and request.mmap)
    results: dict[int, list[torch.Tensor]] = {}

    def copied(index: int, job: Job) -> Transfer:
        results[index], transfer = _destination(job, backend, windows)
        return transfer

    jobs = list(enumerate(work.jobs))
    transfers = downloads.finish_beside([copied(i, j) for i, j in jobs if not j.entry.mapped])
    for index, job in jobs:
        if job.entry.mapped:
            results[index] = mappings.tensors(stored_as_held(job.source, job.packing))
            if not results[index]:
                transfers.append(copied(index, job))
    mapped = (span for job in work.jobs if job.entry.mapped for span in spans_of(job.source))
    total = sum(job.source.nbytes for job in work.jobs)
    with (
        ReadAhead(mapped) as ahead,
        progress_bar("Loading", total, request.progress, team) as advance,
    ):
        execute(transfers, request.staging_bytes, advance, backend)
        ahead.finish()
        advance(total - sum(transfer.source.nbytes for transfer in transfers))
    windows.check()
    backend.synchronize()

    for index, job in jobs:
        for slots, tensor in zip(_slots(job), results[index], strict=True):
            for place in filter(None, (shard.place for shard in job.share.shards)):
                tensor = place(tensor, slots[0].get())
            fill(slots, tensor)
    rebind(model, {id(old): getattr(j.param.module, j.param.attribute) for old, j in before})
    for slots in slot_groups(model, saved=False):
        fill(slots, slots[0].get().to(backend.device))
    team.exchange(None)
    model = _apply(model, (claim for claim in work.changes if claim.answer.stage == "loaded"))
    # Last, since attaching an adapter reads its file.
    if not draft.own_values:
        leave_for_save(draft.model, check_read(checkpoints_of(draft), team=team), mappings)
    return model


def _prepare(job: Job, freeze: Sequence[str]) -> None:
    """Give a slot, still on the meta device, its final kind, shape, dtype and trainability."""
    param, slots, share = job.param, job.match.slots, job.share
    for slot in slots if share.split else ():
        assert share.split is not None
        record_shard(slot.module, slot.attribute, param.shape, share.split)
    if job.held is not None:
        make_low_bit(param.module, param.attribute, job.held)
        return
    if share.shards or (slots[0].get().is_meta and slots[0].get().dtype != param.dtype):
        fill(slots, torch.empty(share.shape, dtype=param.dtype, device="meta"))
    if not param.is_buffer and any(matches(slot.name, freeze) for slot in slots):
        slots[0].get().requires_grad_(False)


def _slots(job: Job) -> list[tuple[Slot, ...]]:
    """The tied slots of each tensor that a job makes."""
    if job.packing is None:
        return [job.match.slots]
    param = job.param
    return [
        (Slot(f"{param.name}_{key}", param.module, f"{param.attribute}_{key}"),)
        for key in job.packing.specs()
    ]


def _apply(model: nn.Module, changes: Iterable[Claim[ModelChange]]) -> nn.Module:
    for claim in changes:
        with blaming(claim.plugin, f"the change {claim.answer.name!r}"):
            wrapper = claim.answer.apply(model)
        model = model if wrapper is None else wrapper
    return model


def _destination(
    job: Job, backend: Backend, windows: Windows
) -> tuple[list[torch.Tensor], Transfer]:
    source, name = job.source, job.param.name
    if job.packing is not None:
        stack, columns = source.shape[:-2], job.packing.columns
        specs = stored_specs(job.packing, stack).items()
        stored = {key: _allocate(job, backend, *spec) for key, spec in specs}
        cut = (
            None if columns == source.shape[-1] else (job.first_column, job.first_column + columns)
        )
        sink = PackedSink(
            name, backend.upload, Packed(job.packing, stored, stack), cut, read=windows.read
        )
        return list(stored.values()), Transfer(source, sink)
    tensor = job.target
    if tensor is None:
        tensor = _allocate(job, backend, source.shape, job.param.dtype)
    return [tensor], Transfer(source, DenseSink(name, tensor, backend.upload, windows.read))


def _allocate(job: Job, backend: Backend, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    try:
        if job.share.offloaded and backend.device.type != "cpu":
            return pages.allocate(shape, dtype)
        if backend.allocate is not None:
            return backend.allocate(shape, dtype)
        if backend.device.type == "cpu":
            return pages.allocate(shape, dtype)
        return torch.empty(shape, dtype=dtype, device=backend.device)
    except (MemoryError, RuntimeError) as error:
        raise ResourceError(
            f"Cannot allocate {format_bytes(job.entry.memory_bytes)} on {backend.device} for "
            f"{job.param.name}: {error}"
        ) from error
