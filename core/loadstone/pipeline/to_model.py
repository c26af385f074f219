"""The destination of `load`, `load_into` and `distribute`: a model in memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from loadstone.base.device_map import DISK
from loadstone.base.errors import LoadstoneError
from loadstone.base.request import matches_glob
from loadstone.devices.backend import Backend
from loadstone.execution.checksums import check_read
from loadstone.execution.mapping import MappedFiles
from loadstone.execution.progress import progress_bar
from loadstone.lora.save.hooks import remember_base
from loadstone.lowbit.head import give_kernel
from loadstone.lowbit.module import make_low_bit
from loadstone.model import bridge
from loadstone.model.from_pretrained import load_extras
from loadstone.model.holding import record_ranks, record_shard
from loadstone.model.slots import Slot, assign, rebind, tied_slots
from loadstone.model.state_dict_hooks import accept_saved_tensors
from loadstone.pipeline.context import LoadContext
from loadstone.pipeline.destination import Result
from loadstone.pipeline.downloads import Downloads
from loadstone.pipeline.report import attach_report
from loadstone.pipeline.to_memory import ToMemory
from loadstone.pipeline.to_offload import check_offload_space, fits_in_page_cache, offload
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.jobs import Job
from loadstone.planning.matching import check_nothing_is_left_empty
from loadstone.planning.memory import check_memory, check_placed_memory
from loadstone.planning.offloading import count_bytes
from loadstone.planning.planner import BoundPlan
from loadstone.plugins.claims import Claim, blame_plugin
from loadstone.plugins.strategy import ModelChange
from loadstone.saving.deferred_checks import defer_checks
from loadstone.saving.model_methods import give_methods
from loadstone.saving.source_record import SourceRecord, record_source, remember_source

_MIXED = "The model now holds a mix of old and new weights. Fill it again before you use it."


class ToModel:
    """Fills the model of the inputs."""

    def __init__(self, context: LoadContext, inputs: LoadInputs):
        self._context, self._inputs = context, inputs
        self._model = inputs.model  # A plugin's change may replace this with a wrapper.
        self._mappings = MappedFiles()
        self._source_record: SourceRecord | None = None
        self._empty: list[torch.Tensor] = []

    def check(self, plan: BoundPlan) -> None:
        backend, jobs = self._inputs.backend, plan.jobs
        check_offload_space(jobs, self._inputs)
        if not self._inputs.request.check_memory:
            return
        if plan.summary.device_map is not None:
            backends = [backend, *(job.place.backend for job in jobs if job.place)]
            accelerators = {str(b.device): b for b in backends if b.device.type != "cpu"}
            check_placed_memory(plan.summary, accelerators)
            return
        held = count_bytes(job for job in jobs if job.target is not None)
        offloaded = count_bytes(job for job in jobs if job.device != backend.device)
        check_memory(plan.summary, backend, held, offloaded)

    def prepare(self, plan: BoundPlan) -> None:
        """On the meta device, put in low-bit modules and shards, and apply the plugins' changes."""
        inputs, group = self._inputs, self._context.group
        if group.is_main and not inputs.values_from_model:
            self._source_record = record_source(inputs)
        self._empty = [job.match.slots[0].get() for job in plan.jobs]
        for job in plan.jobs:
            _prepare_slot(job, inputs.request.freeze)
        packed = [slot for job in plan.jobs if job.packing for slot in job.match.slots]
        bridge.mark_quantized(inputs.model, {slot.module for slot in packed})
        group.barrier()  # A change may wait for the other ranks without noticing a failure.
        self._apply(claim for claim in plan.changes if claim.answer.stage != "loaded")
        planned = (slot for job in plan.jobs for tied in _slots(job) for slot in tied)
        check_nothing_is_left_empty(self._model, planned)

    def fill(self, jobs: Sequence[Job], downloads: Downloads) -> None:
        """Map, stream or offload the weights, and bind them to their modules."""
        request, main = self._inputs.request, self._inputs.backend
        offloaded = [job for job in jobs if job.is_offloaded]
        is_cached = not offloaded or fits_in_page_cache(jobs)
        by_device: dict[torch.device, tuple[Backend, list[Job]]] = {main.device: (main, [])}
        for job in (job for job in jobs if not job.is_offloaded):
            backend = job.place.backend if job.place else main
            by_device.setdefault(backend.device, (backend, []))[1].append(job)

        def to_memory(backend: Backend, some: Sequence[Job]) -> ToMemory:
            return ToMemory(some, backend, request, downloads, self._mappings)

        streams = [(some, to_memory(backend, some)) for backend, some in by_device.values()]
        total = sum(job.progress_bytes for job in jobs if job.spans is None)
        with (
            mixed_on_failure(self._is_in_place(jobs)),
            progress_bar("Loading", total, request.progress, self._context.group) as advance,
        ):
            filled = [
                pair for some, to in streams for pair in zip(some, to.run(advance), strict=True)
            ]
            if offloaded:
                stand_ins = offload(
                    offloaded,
                    self._inputs,
                    lambda some: to_memory(main, some).run(advance),
                    is_cached,
                )
                filled += zip(offloaded, stand_ins, strict=True)
        for job, tensors in filled:
            _bind(job, tensors)

    def finish(self, plan: BoundPlan) -> Result:
        """Apply the changes that need the weights, check what was read, and attach the report."""
        inputs, group = self._inputs, self._context.group
        loaded = [getattr(job.param.module, job.param.attribute) for job in plan.jobs]
        rebind(self._model, dict(zip(map(id, self._empty), loaded, strict=True)))
        devices = {entry.name: entry.device for entry in plan.summary.entries}
        for slots in tied_slots(self._model, saved=False):
            assign(slots, slots[0].get().to(devices.get(slots[0].name) or inputs.backend.device))
        group.barrier()
        self._apply(claim for claim in plan.changes if claim.answer.stage == "loaded")
        # This follows the changes, which may know a plain head by its class.
        kernel, model = inputs.backend.head_linear, inputs.model
        rounds = any(job.entry.inference_dtype for job in plan.jobs)
        if kernel is not None and rounds and isinstance(model, PreTrainedModel):
            give_kernel(model.get_output_embeddings(), kernel)
        if len(places := set((plan.summary.device_map or {}).values())) > 1 or DISK in places:
            # accelerate takes a second to import, and most loads have no use for it.
            from loadstone.model.device_hooks import dispatch

            dispatch(model, plan.summary.device_map or {})
        if not inputs.values_from_model:
            # This comes after the changes, since attaching an adapter reads its file.
            with mixed_on_failure(self._is_in_place(plan.jobs)):
                unchecked = check_read(inputs.checkpoints, group=group)
            defer_checks(inputs.model, unchecked, self._mappings)

        notes = (*plan.summary.notes, *inputs.notes)
        report = self._context.clock.report(dataclasses.replace(plan.summary, notes=notes))
        attach_report(inputs.model, report)
        self._record_for_save(plan)
        give_methods(inputs.model)
        if not inputs.prebuilt:
            self._model.eval()
            if inputs.request.weights:
                load_extras(inputs.model, inputs.checkpoint, inputs.request)
        return Result(self._model, inputs.model, report)

    def _is_in_place(self, jobs: Sequence[Job]) -> bool:
        """`distribute` writes only the values that the model has already."""
        return not self._inputs.values_from_model and any(job.target is not None for job in jobs)

    def _record_for_save(self, plan: BoundPlan) -> None:
        inputs = self._inputs
        if inputs.loaded_base is not None:
            remember_base(inputs.model, inputs.loaded_base, inputs.slots)
        if self._source_record is not None:
            remember_source(inputs, self._source_record)
        if inputs.request.strategies:
            record_ranks(inputs.model, self._context.group.ranks)
        if any(job.spec.shards for job in plan.jobs):
            bridge.mark_sharded(self._model)
        accept_saved_tensors(self._model)

    def _apply(self, changes: Iterable[Claim[ModelChange]]) -> None:
        for claim in changes:
            with blame_plugin(claim.plugin, f"the change {claim.answer.name!r}"):
                wrapper = claim.answer.apply(self._model)
            if wrapper is not None:
                self._model = wrapper


def _prepare_slot(job: Job, freeze: Sequence[str]) -> None:
    """Give a slot, still on the meta device, its final kind, shape, dtype and trainability."""
    param, slots, spec = job.param, job.match.slots, job.spec
    if spec.split is not None:
        for slot in slots:
            record_shard(slot.module, slot.attribute, param.shape, spec.split)
    if job.held is not None:
        for slot in {slot.key: slot for slot in slots}.values():
            make_low_bit(slot.module, slot.attribute, job.held)
        for first, *others in _slots(job):
            for slot in others:
                slot.set(first.get())
        return
    if spec.shards or (slots[0].get().is_meta and slots[0].get().dtype != param.dtype):
        assign(slots, torch.empty(spec.shape, dtype=param.dtype, device="meta"))
    is_frozen = job.is_offloaded or any(matches_glob(slot.name, freeze) for slot in slots)
    if is_frozen and not param.is_buffer:
        slots[0].get().requires_grad_(False)


def _slots(job: Job) -> list[tuple[Slot, ...]]:
    """The tied slots of each tensor that a job makes."""
    if job.packing is None:
        return [job.match.slots]
    slots = job.match.slots
    return [
        tuple(Slot(f"{each.name}_{key}", each.module, f"{each.attribute}_{key}") for each in slots)
        for key in job.packing.specs()
    ]


def _bind(job: Job, tensors: Sequence[torch.Tensor]) -> None:
    for slots, tensor in zip(_slots(job), tensors, strict=True):
        for shard in job.spec.shards:
            if shard.place is not None:
                tensor = shard.place(tensor, slots[0].get())
        assign(slots, tensor)


@contextmanager
def mixed_on_failure(is_in_place: bool = True) -> Iterator[None]:
    """Say in any error that the caller's own tensors have been written to."""
    try:
        yield
    except BaseException as error:
        if is_in_place and isinstance(error, LoadstoneError):
            error.args = (f"{error} {_MIXED}",)
        elif is_in_place:
            error.add_note(_MIXED)
        raise
