"""`load_into` for a live model, which keeps its memory, encodings, shards and adapters."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import OptionError
from loadstone.base.request import LOAD_OPTIONS, SOURCE_OPTIONS, LoadRequest, Lora
from loadstone.checkpoint import Checkpoint
from loadstone.execution.readahead import ReadAhead, head_start
from loadstone.lora.adapter import Adapter
from loadstone.lora.initialisers import rewrites_base
from loadstone.lora.save.hooks import loaded_base_of
from loadstone.model.holding import ranks_of
from loadstone.model.slots import slots_of
from loadstone.pipeline import live_adapters
from loadstone.pipeline.context import LoadContext
from loadstone.pipeline.from_checkpoint import from_files, open_with_adapters
from loadstone.pipeline.live_model import LiveModel, has_adapters, is_low_bit_or_sharded
from loadstone.pipeline.live_source import read_live_model
from loadstone.pipeline.run import run
from loadstone.pipeline.to_live_model import ToLiveModel
from loadstone.planning.inputs import LoadInputs, build_inputs, unconverted_inputs
from loadstone.planning.rounded_base import round_base
from loadstone.plugins.manager import PluginManager
from loadstone.saving.plain_model import unwrap_model
from loadstone.sources.resolve import weight_files

# The other options of `load` describe the model, which a refresh keeps as it is.
_OPTIONS = (
    *("source", "device", "dequantize", "merge_lora", "allow_missing", "seed"),
    *("staging_bytes", "check_memory", "progress", "plugins"),
)
_FILE_OPTIONS = (*SOURCE_OPTIONS, "lora", "layout", "config", "mmap", "trust_remote_code")


def _given_beyond(request: LoadRequest, allowed: Sequence[str]) -> list[str]:
    default = LoadRequest(request.source)
    others = (name for name in LOAD_OPTIONS if name not in allowed)
    return [name for name in others if getattr(request, name) != getattr(default, name)]


def is_live(model: nn.Module, request: LoadRequest) -> bool:
    """Whether files refresh a model. A dense one with adapters may still be cast or sharded."""
    if is_low_bit_or_sharded(model):
        return True
    is_real = not any(parameter.is_meta for parameter in model.parameters())
    changes = _given_beyond(request, (*_OPTIONS, *_FILE_OPTIONS))
    return is_real and not changes and has_adapters(unwrap_model(model))


def refresh(model: nn.Module, request: LoadRequest, source: nn.Module | None) -> None:
    """Fill `model` from the files of the request, or from a live `source`."""
    allowed = _OPTIONS if source is not None else (*_OPTIONS, *_FILE_OPTIONS)
    if given := _given_beyond(request, allowed):
        if given[0] in _FILE_OPTIONS:
            raise OptionError(f"{given[0]}= is for files, and the source is a live model.")
        raise OptionError(
            f"{given[0]}= does not apply: load_into keeps this model's precision, shards and "
            "structure, and changes only its values. Leave it out, or load the model again."
        )
    target = LiveModel.of(model)
    live_adapters.refuse_merged(target, "model")
    _check_options(target, request)
    ranks = ranks_of(model)
    if source is None:
        open_inputs = partial(from_files, find=partial(_file_inputs, target))
        origin = None
    else:
        origin = LiveModel.of(source)
        live_adapters.refuse_merged(origin, "source")
        _check_independent(target, origin)
        ranks = _joint_ranks(ranks, ranks_of(source))
        open_inputs = partial(_from_live_model, target=target, source=origin)
    destination = partial(ToLiveModel, target=target, source=origin)
    run(request, open_inputs, destination, ranks=ranks if len(ranks) > 1 else None)


def _check_options(target: LiveModel, request: LoadRequest) -> None:
    if request.config is not None and isinstance(target.empty, PreTrainedModel):
        raise OptionError("config= is for building a model, and this one is built already.")
    is_new = any(not isinstance(each, Lora) or each.trainable for each in request.loras)
    if is_new or (request.merge_lora is False and not target.adapters):
        raise OptionError(
            "load_into cannot attach an adapter to this model, or change which ones train. Load "
            "the model again with lora=."
        )


def _check_independent(target: LiveModel, source: LiveModel) -> None:
    def memory(live: LiveModel) -> dict[tuple[object, int], str]:
        return {
            (tensor.device, tensor.untyped_storage().data_ptr()): resident.slot.name
            for resident in live.residents.values()
            for tensor in resident.tensors
            if tensor.numel()
        }

    read = memory(source)
    if shared := [name for place, name in memory(target).items() if place in read]:
        raise OptionError(
            f"The model and the source share the memory of {shared[0]}, so filling one would "
            "change the other. Give each its own weights."
        )


def _joint_ranks(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    fewer, more = sorted((first, second), key=len)
    if not set(fewer) <= set(more):
        raise OptionError(
            f"The model is on ranks {list(first)} and the source on {list(second)}, and neither "
            "group contains the other. Save the source, and give its folder."
        )
    return more


def _divide(
    adapters: Sequence[Adapter], target: LiveModel, request: LoadRequest
) -> tuple[list[Adapter], list[Adapter]]:
    """The adapters to merge into the base, and those to copy into the target's own."""
    merges = request.merge_lora or not target.adapters
    merged = [each for each in adapters if merges or each.merge_round is not None]
    return merged, [each for each in adapters if not merges and each.merge_round is None]


def _check_base_can_change(target: LiveModel, with_it: Sequence[Adapter] = ()) -> None:
    """`with_it` are the adapters that come from the same live model as the base."""
    for name, config in target.adapters.items():
        if rewrites_base(config) and not with_it:
            raise OptionError(
                f"The initialiser {config.init_lora_weights!r} of the adapter {name!r} took a part "
                "out of the base, which new weights would add a second time. Load the model again."
            )


def _for_target(inputs: LoadInputs, target: LiveModel) -> LoadInputs:
    options = loaded_base_of(target.base).record.quantize
    return dataclasses.replace(inputs, resident=target.residents, resident_quantization=options)


def _file_inputs(target: LiveModel, request: LoadRequest, plugins: PluginManager) -> LoadInputs:
    backend, keeps_base = plugins.select_device(request), bool(target.adapters)
    with plugins._explaining():
        request, checkpoint, adapters = open_with_adapters(
            request, plugins, builds=False, adapters_only=keeps_base and not request.merge_lora
        )
    merged, copied = _divide(adapters, target, request)
    request = dataclasses.replace(request, merge_lora=True)
    if checkpoint is None:
        own = adapters[0].checkpoint
        assert own is not None
        nothing = Checkpoint({}, name=own.name, format=own.format)
        inputs = unconverted_inputs(request, plugins, backend, nothing, [], target.empty)
        inputs = dataclasses.replace(inputs, slots=[])
    else:
        # A state dict of the whole PeftModel has peft's names, and the adapters among them.
        has_peft_names = keeps_base and any(".base_layer." in name for name in checkpoint)
        if has_peft_names:
            target = LiveModel.of(target.view, keep_adapters=True)
        else:
            _check_base_can_change(target)
        files = weight_files(checkpoint).values() if request.world_size == 1 else ()
        with ReadAhead(head_start(files)):
            inputs = build_inputs(
                request, plugins, backend, None, checkpoint, merged, target.empty, round_base
            )
        if has_peft_names:
            inputs = dataclasses.replace(inputs, loaded_base=None)
    inputs = _for_target(inputs, target)
    return live_adapters.with_copied_adapters(inputs, copied, target)


@contextmanager
def _from_live_model(
    context: LoadContext, target: LiveModel, source: LiveModel
) -> Iterator[LoadInputs]:
    request, plugins = context.request, context.plugins
    backend = plugins.select_device(request)
    backend.synchronize()  # Other threads read the source, on streams of their own.
    with read_live_model(source, context.group) as tensors:
        live = source.residents
        base = {slot.name: tensors[live[slot.key].slot.name] for slot in slots_of(source.empty)}
        adapters = live_adapters.adapters_of(source, tensors, target)
        merged, copied = _divide(adapters, target, request)
        _check_base_can_change(target, copied)
        # A dense model takes the values that a low-bit base stands for, with the delta added.
        is_dense = not any(resident.held for resident in target.residents.values())
        request = dataclasses.replace(
            request, merge_lora=True, dequantize=request.dequantize or is_dense
        )
        checkpoint = Checkpoint(base, name=str(request.source))
        merged = [live_adapters.on_live_base(each) for each in merged]
        inputs = unconverted_inputs(request, plugins, backend, checkpoint, merged, target.empty)
        inputs = _for_target(inputs, target)
        yield live_adapters.with_copied_adapters(inputs, copied, target)
