"""The public functions. Each turns its options into a request, and most then call `run`."""

from __future__ import annotations

import dataclasses
import datetime
import math
import os
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import nn

from loadstone.base.errors import LoadstoneError, OptionError
from loadstone.base.quantization import is_data
from loadstone.base.request import (
    LOAD_OPTIONS,
    PLAN_OPTIONS,
    SOURCE_OPTIONS,
    UNPLACED_OPTIONS,
    LoadRequest,
    Lora,
    make_request,
    takes_options,
)
from loadstone.calibration.comparison import Comparison
from loadstone.checkpoint import Checkpoint
from loadstone.distributed.process_group import has_group, start_group, with_rank
from loadstone.execution.modes import weight_mode
from loadstone.layouts.converter import LayoutConverter
from loadstone.lazy.tensor import LazyTensor, materialize
from loadstone.model import bridge
from loadstone.pipeline.compare import compare_loads
from loadstone.pipeline.from_checkpoint import from_checkpoint, local_inputs
from loadstone.pipeline.from_model import from_model
from loadstone.pipeline.prebuilt import keep_device
from loadstone.pipeline.refresh import is_live, refresh
from loadstone.pipeline.report import find_report
from loadstone.pipeline.run import MakeDestination, run
from loadstone.pipeline.to_file import ToFile
from loadstone.pipeline.to_folder import ToFolder
from loadstone.pipeline.to_model import ToModel
from loadstone.planning.config import has_config
from loadstone.planning.plan import Plan, Report
from loadstone.plugins.manager import manager_for
from loadstone.saving.api import save
from loadstone.saving.output_file import choose_output
from loadstone.saving.writer import MAX_SHARD_BYTES, OutputFolder
from loadstone.sources.resolve import open_source
from loadstone.sources.weightset import NoWeightsError

M = TypeVar("M", bound=nn.Module)


@takes_options(LoadRequest, LOAD_OPTIONS)
def load(request: LoadRequest) -> Any:
    """Load a checkpoint, and return an ordinary ``torch.nn.Module`` in eval mode.

    Every check that headers and configs allow is made before a weight is downloaded or read.

    Args:
        source: a Hub id, a folder, a file, a glob or a URL.
        device: ``"auto"``, a name such as ``"cpu"``, or a ``torch.device``.
        device_map: spreads the model over devices, the CPU and the disk: ``"auto"``,
            ``"balanced"``, ``"balanced_low_0"``, ``"sequential"``, or a dict of modules' places.
        max_memory: the places that such a policy may use, each with its bytes or a size.
        offload_folder: where to keep the weights that go to the disk and had to be converted.
        dtype: ``"auto"`` for the checkpoint's, a ``torch.dtype``, or its name.
        quantize: a scheme such as ``"int4"``, ``"int8"`` or ``"nf4"``, or a `Quantization`.
        dequantize: True gives a quantized checkpoint as a dense model, instead of packed. Globs
            make only those modules dense. With a QLoRA adapter, True merges it into the rounded
            weights that it was trained on.
        round_activations: whether a low-bit layer may round its inputs to int8 for a quicker
            kernel, in eval mode with gradients off. By default it may if the dtype has 16 bits.
        strategy: how a plugin splits the model over ranks: a name, its options, or a list.
        lora: a peft adapter's id or path, a `Lora`, a peft config for a new adapter, or a list.
        merge_lora: None merges where nothing is lost; True merges or refuses; False attaches, and
            returns a ``PeftModel``.
        layout: the layout's name; detected when None.
        key_mapping: regular expressions for the checkpoint's names, each with its replacement.
        checkpoint_sharding: how several files share the tensors, if that is ambiguous: whole
            tensors (``"layer"``), or one file for each rank (``"tp"``, ``"fsdp"``).
        model_class: a model class, an Auto class, or the name of one; by default the config's.
        model_kwargs: further arguments for that class.
        config: a config, its id or path, or a dict of overrides.
        vocab_size: grow the vocabulary to at least this many tokens. New ones get the mean of the
            old ones' weights.
        attn_implementation: as in transformers.
        weights: False gives initial weights, and reads no weight file.
        seed: for every value that is freshly initialised; by default they follow torch's seed.
        allow_missing: globs of parameters that may be initialised if absent or of another shape.
        ignore_mismatched_sizes: whether any parameter may be initialised if it has another shape.
        freeze: globs of parameters that do not train.
        mmap: map unchanged tensors from their files: ``"auto"`` only where nothing rewrites them in
            place (the Hub cache, read-only mounts), True wherever possible, False never.
        staging_bytes: the memory that blocks in flight may take.
        check_memory: False loads a model that seems not to fit the memory, or its own files.
        progress: whether to show a bar; by default, if standard error is a terminal.
        plugins: objects to add to the installed plugins, or a `PluginManager` to replace them.
        revision, subfolder, cache_dir, token, local_files_only, force_download: as in
            ``huggingface_hub``.
        variant: reads such files as ``model.fp16.safetensors`` instead of ``model.safetensors``.
        use_safetensors: True reads only safetensors files, and False only others.
        trust_remote_code: whether Python files that come with the checkpoint may run.

    Raises:
        LoadstoneError: naming the file, tensor or option at fault.
    """
    request = with_rank(request)
    result = run(request, from_checkpoint, ToModel, honor_from_pretrained=request.weights)
    return result.model.eval()


@takes_options(LoadRequest, PLAN_OPTIONS)
def plan(request: LoadRequest) -> Plan:
    """What `load` would do with the same options, from headers alone.

    ``world_size=`` and ``rank=`` choose whose plan it is; no process group is needed.
    ``train=``, True or a `Training`, adds the memory of a training step, and ``memory=``, such as
    ``"80GiB"``, is what a rank has. With either, a source needs only its config.
    """
    request = dataclasses.replace(request, headers_only=True)
    try:
        return run(request, from_checkpoint, None).plan
    except NoWeightsError as error:
        if not request.train and request.memory is None:
            raise
        found = run(dataclasses.replace(request, weights=False), from_checkpoint, None).plan
        warning = f"This plan is from the config alone, and a load would fail: {error}"
    # Initial values are made whole, but the weights that they stand for would be streamed.
    entries = tuple(dataclasses.replace(entry, unsplit_bytes=0) for entry in found.entries)
    return dataclasses.replace(found, entries=entries, warnings=(*found.warnings, warning))


def convert(
    source: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    max_shard_bytes: int = MAX_SHARD_BYTES,
    **options: Any,
) -> Report:
    """Write what ``save(load(source, **options), folder)`` would, without holding the model.

    `folder` may also name a file, such as ``model.gguf``, if a plugin writes that kind. Unless
    ``dtype=`` is given, each tensor keeps the dtype that it is stored in.
    """
    request = make_request(
        source, known=UNPLACED_OPTIONS, options={"device": "cpu", "mmap": False, **options}
    )
    if request.merge_lora is False:
        raise OptionError("convert writes one merged model, so merge_lora cannot be False.")
    plugins = manager_for(request.plugins)
    request = dataclasses.replace(request, merge_lora=True, plugins=plugins)
    if request.strategies:
        raise OptionError("convert runs in one process: it takes no strategy=.")
    output = choose_output(folder, max_shard_bytes, plugins)
    destination: MakeDestination = (
        partial(ToFolder, output=output)
        if isinstance(output, OutputFolder)
        else partial(ToFile, output=output)
    )
    return cast(Report, run(request, from_checkpoint, destination).plan)


def compare(
    source: str | os.PathLike[str],
    other: str | os.PathLike[str] | None = None,
    *,
    text: object = "self",
    tokens: int = 2048,
    **options: Any,
) -> Comparison:
    """How far `other`, or `source` under ``quantize=``, is from `source`.

    `source` is computed in float32, a matrix at a time, and is never in memory whole. Its
    adapters are merged into its unrounded weights.

    Args:
        text: data in any form that `Quantization` calibrates on. By default `source` samples it.
        tokens: how many of the first tokens to compare.
        options: those of `load`. They describe `source`, but ``quantize=`` is for the second model.
            `other` also takes ``device``, ``dtype``, ``model_class``, and those that are the same
            for any source, such as ``token``.
    """
    request = make_request(source, known=UNPLACED_OPTIONS, options=options)
    if request.strategies or not request.weights:
        raise OptionError("compare runs in one process on the checkpoint's weights.")
    if not all(isinstance(each, Lora) for each in request.loras):
        raise OptionError("compare takes only saved adapters. A new one changes nothing yet.")
    if other is None and request.quantize is None:
        raise OptionError("compare needs a second model: give another source, or quantize=.")
    if type(tokens) is not int or tokens < 2:
        raise OptionError(f"tokens must be a whole number of at least 2, not {tokens!r}.")
    if not is_data(text):
        raise OptionError(f"text must be a path, texts, ids or batches, not {text!r}.")
    second = request
    if other is not None:
        own: dict[str, Any] = dict.fromkeys(("lora", "layout", "config", "variant", "key_mapping"))
        second = dataclasses.replace(request.for_source(other), **own)
    return compare_loads(dataclasses.replace(request, quantize=None), second, text, tokens)


def load_into(module: M, source: str | os.PathLike[str] | nn.Module, **options: Any) -> M:
    """Fill a module that is already built, on the meta device or not, with `load`'s options.

    Real parameters are filled in place, and with ``dtype="auto"`` each keeps its dtype. Those in
    ``allow_missing`` keep their values, and none becomes low-bit without ``quantize=``. Returns the
    module, or the wrapper that a plugin made.

    A model that is low-bit, is sharded or has adapters is refreshed: only its values change. The
    source may also be another live model, which is only read. Call it on every rank that holds a
    part of either.
    """
    live = source if isinstance(source, nn.Module) else None
    name = source if live is None else "the source model"
    request = make_request(name, known=UNPLACED_OPTIONS, options=options)
    if not isinstance(module, nn.Module):
        raise OptionError(f"load_into needs a torch.nn.Module, not {type(module).__name__}.")
    request = with_rank(keep_device(request, module, leaves=["meta"]))
    if live is not None or is_live(module, request):
        refresh(module, request, live)
        return module
    return cast(M, run(request, partial(from_checkpoint, prebuilt=module), ToModel).model)


def distribute(model: M, strategy: object, **options: Any) -> M:
    """Apply a strategy, as `load` takes it, to a model that is already built.

    Call it on every rank. The model is changed in place, and keeps its training mode and what is
    frozen. Its parameters are new objects, so make the optimizer afterwards. Where ranks differ,
    the first one's values count, and the others may have theirs on the meta device.

    It takes `load`'s ``device``, ``staging_bytes``, ``check_memory``, ``progress`` and ``plugins``.
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"distribute needs a torch.nn.Module, not {type(model).__name__}.")
    known = ("strategy", "device", "staging_bytes", "check_memory", "progress", "plugins")
    request = make_request("the model", known=known, options={"strategy": strategy, **options})
    if not request.strategies:
        raise OptionError("distribute needs a strategy, such as 'fsdp'.")
    request = with_rank(keep_device(request, model, leaves=["meta", "cpu"]))
    return cast(M, run(request, partial(from_model, model=model), ToModel).model)


def open_checkpoint(source: str | os.PathLike[str], **options: Any) -> Checkpoint:
    """A checkpoint's lazy tensors under the files' own names. Only headers are read.

    It takes those of `load`'s options that find a source.
    """
    request = make_request(source, known=SOURCE_OPTIONS, options=options)
    return open_source(request, manager_for(request.plugins))


def adapt(tensors: Mapping[str, torch.Tensor], **options: Any) -> dict[str, torch.Tensor]:
    """Run a layout's steps, giving the names and shapes that the model has.

    Lazy tensors stay lazy, and ordinary ones give ordinary ones. It takes `load`'s ``layout``,
    ``config``, ``model_class`` and ``plugins``. Steps that need a config do nothing, or refuse,
    if there is none.
    """
    known = (
        "layout",
        "key_mapping",
        "config",
        "model_class",
        "model_kwargs",
        "trust_remote_code",
        *SOURCE_OPTIONS,
    )
    request = make_request("the state dict", known=known, options=options)
    if isinstance(tensors, Checkpoint):
        checkpoint = tensors
    elif isinstance(tensors, Mapping) and all(map(torch.is_tensor, tensors.values())):
        checkpoint = Checkpoint(tensors, name="the state dict")
    else:
        raise OptionError("adapt needs a flat mapping from names to tensors.")
    with weight_mode():
        plugins = manager_for(request.plugins)
        converter = LayoutConverter(checkpoint, request, plugins)
        if request.model_class is not None or has_config(request, converter):
            adapted = local_inputs(request, plugins, checkpoint=checkpoint).adapted.tensors
        else:
            adapted = converter.convert(None, None).tensors
        if any(isinstance(tensor, LazyTensor) for tensor in tensors.values()):
            return dict(adapted)
        return {name: materialize(tensor) for name, tensor in adapted.items()}


def report(model: nn.Module) -> Report:
    """The plan that loaded `model`, with timings and the tensors that were left unused."""
    found = find_report(model) if isinstance(model, nn.Module) else None
    if found is None:
        raise LoadstoneError(f"This {type(model).__name__} was not loaded by Loadstone.")
    return found


def init_distributed(
    *,
    backend: str | None = None,
    timeout: float | datetime.timedelta | None = None,
    device: str | int | torch.device = "auto",
) -> None:
    """Start the default process group under torchrun, Slurm, Open MPI or Intel MPI.

    It does nothing if there is a group already, and with no launcher it makes one of a single rank.
    Under a launcher it exports torchrun's variables, so that accelerate sees the same ranks.
    `loadstone.load` calls it for a strategy, so call it yourself only to pass these options.

    Args:
        backend: as in ``torch.distributed``; by default the device's, with gloo for CPU tensors.
        timeout: in seconds, how long ranks wait for each other; by default PyTorch's.
        device: as in `loadstone.load`. It becomes the current device.
    """
    if isinstance(timeout, int | float) and 0 < timeout < math.inf:
        timeout = datetime.timedelta(seconds=timeout)
    if not isinstance(timeout, datetime.timedelta | None):
        raise OptionError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    if not has_group():
        request = with_rank(LoadRequest("a process group", device=device))
        start_group(manager_for(None).select_device(request), backend, timeout)


def mark_data_parallel(model: nn.Module) -> None:
    """Say that a loaded model averages its own gradients across ranks. For strategies.

    ``DistributedDataParallel`` then refuses it. transformers' ``Trainer`` neither moves nor wraps
    it, unless it is tensor parallel too: that ``Trainer`` would give each rank another batch.
    """
    # This is transformers' size. Trainer reads one file at a time, which must have whole stacks.
    bridge.mark_data_parallel(model, partial(save, max_shard_bytes=50 * 10**9, progress=False))
