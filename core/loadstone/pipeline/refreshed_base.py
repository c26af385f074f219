"""What a model records of its source once a refresh has changed its base.

An adapter's record says how `load` rebuilds the base. If no load would give the new weights, the
record names no base at all.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from loadstone.base.errors import OptionError, warn
from loadstone.base.quantization import Quantization
from loadstone.base.units import dtype_name
from loadstone.lazy.encoded import holds_encoded
from loadstone.lora.record import BaseRecord
from loadstone.lora.save.hooks import (
    carry_with_adapters,
    hook_configs,
    loaded_base_of,
    remember_base,
)
from loadstone.lora.save.loaded_base import LoadedBase
from loadstone.lora.tensor_samples import has_changed
from loadstone.lowbit.encoding import Encoding
from loadstone.model.holding import ranks_of
from loadstone.model.slots import slots_of
from loadstone.pipeline.live_model import LiveModel
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.planner import BoundPlan
from loadstone.planning.precision import choose_encodings
from loadstone.saving.source_record import get_source_record, record_source, remember_source


class RefreshedBase:
    """Make it before the weights are read, so that reading them notices a changed source."""

    def __init__(
        self, inputs: LoadInputs, plan: BoundPlan, target: LiveModel, source: LiveModel | None
    ):
        self._inputs, self._target = inputs, target
        self._jobs = [job for job in plan.jobs if job.match.slots[0].key in target.residents]
        self._earlier = loaded_base_of(target.base)
        ranks = ranks_of(target.base)
        self._saves = len(ranks) == 1 or ranks[0] == inputs.request.rank
        self._files = record_source(inputs) if self._saves and source is None else None

        self._options = self._earlier.record.quantize
        if self._options is not None and self._options.calibration is not None:
            self._options = _uncalibrated(self._options)
            if any(job.is_pending for job in self._jobs):
                warn(
                    "This model was calibrated, and load_into rounds to nearest. To calibrate the "
                    "new weights, convert them with the same quantize=, and give that folder."
                )
        self._new = self._from_files() if source is None else self._from_model(source)

    def forget_earlier(self) -> None:
        """From the first write on, the earlier source is no longer the base."""
        model, old = self._target.base, self._earlier.record
        if self._saves and (files := get_source_record(model)).ignored is None:
            # Unless a record is kept, the tokenizer is found by the name that is about to change.
            remember_source(replace(self._inputs, model=model, prebuilt=False), files)
        unnamed = BaseRecord(dtype=old.dtype, quantize=self._options, carried=old.carried)
        self._record(replace(self._earlier, record=unnamed, source_samples=None))

    def remember(self) -> None:
        model = self._target.base
        if self._files is not None:
            remember_source(replace(self._inputs, model=model), self._files)
        self._record(self._new or loaded_base_of(model))
        carry_with_adapters(model, self._inputs.lora.carried)

    def _record(self, loaded: LoadedBase) -> None:
        """peft takes the base's name from the model, and keeps it in each adapter's config."""
        model, record = self._target.base, loaded.record
        remember_base(model, loaded, self._target.base_slots())
        if "name_or_path" in vars(model):
            vars(model)["name_or_path"] = record.source or ""
        for config in self._target.adapters.values():
            config.base_model_name_or_path, config.revision = record.source, None
        hook_configs(model, self._target.adapters)

    def _from_files(self) -> LoadedBase | None:
        loaded, old = self._inputs.loaded_base, self._earlier.record
        if loaded is None:
            return None
        record = replace(
            loaded.record,
            dtype=dtype_name(self._inputs.dtype),
            model_kwargs=old.model_kwargs,
            custom_kwargs=old.custom_kwargs,
        )
        encodings = [job.param.encoding for job in self._jobs if job.param.encoding]
        dense = [j.param.name for j in self._jobs if not j.held and holds_encoded(j.match.source)]
        if dense and record.dequantize is not True:
            named = (*(record.dequantize or ()), *dense)
            record = replace(record, dequantize=named if encodings else True)
        if not encodings:
            return replace(loaded, record=record)
        if not any(job.is_pending for job in self._jobs):
            return replace(loaded, record=replace(record, quantize=self._verified(self._options)))
        by_name = Quantization(encodings[0].name.partition("/")[0])
        options = self._verified(self._options) or self._verified(by_name)
        return replace(loaded, record=replace(record, quantize=options)) if options else None

    def _verified(self, options: Quantization | None) -> Quantization | None:
        """Options like these with which a load gives the model's encodings, if there are any."""
        if options is None:
            return None
        inputs, jobs = self._inputs, self._jobs
        request = replace(inputs.request, quantize=options)
        with suppress(OptionError):
            fresh = replace(
                inputs, request=request, quantizer=inputs.plugins.quantize(request), resident={}
            )
            choices, _ = choose_encodings(fresh, [j.param for j in jobs], [j.match for j in jobs])
            pairs = [(job.param, choice) for job, choice in zip(jobs, choices, strict=True)]
            if all(param.encoding in (None, choice) for param, choice in pairs):
                dense = [p.name for p, c in pairs if isinstance(c, Encoding) and not p.encoding]
                return replace(options, skip=(*options.skip, *dense))
        return None

    def _from_model(self, source: LiveModel) -> LoadedBase | None:
        """An exact copy of a base that is frozen and unchanged has that one's record."""
        loaded, slots = loaded_base_of(source.base), source.base_slots()
        held = {slot.name: source.residents[slot.key] for slot in slots_of(source.empty)}
        copied = {slot.name: job.param for job in self._jobs for slot in job.match.slots}
        is_copy = copied.keys() == held.keys() and all(
            (held[name].encoding, held[name].dtype) == (param.encoding, param.dtype)
            for name, param in copied.items()
        )
        if not is_copy or self._inputs.lora.merged or any(job.is_pending for job in self._jobs):
            return None
        for slot in slots:
            parameter = slot.module._parameters.get(slot.attribute)
            trains = parameter is not None and parameter.requires_grad
            if trains or has_changed(slot, loaded.model_samples.get(slot.name)):
                return None
        return loaded


def _uncalibrated(options: Quantization) -> Quantization:
    return replace(
        options,
        embeddings=options.quantizes_embeddings or options.embeddings,
        calibration=None,
        effort="full",
        calibration_tokens=None,
        max_bytes=None,
    )
