"""The first half of the pipeline: a device, a checkpoint, an empty model, and its tensors."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.backend import Backend
from loadstone.checkpoint import Checkpoint
from loadstone.errors import CheckpointError, OptionError
from loadstone.files.file import File
from loadstone.files.opening import locate, open_located, weight_files
from loadstone.files.readahead import ReadAhead, head_start
from loadstone.lazy.node import Node
from loadstone.lora.adapter import Adapter, task_class
from loadstone.lora.bases import as_trained, checked_against, request_for_base
from loadstone.lora.opening import is_adapter, open_adapters
from loadstone.lora.origins import lacking, origin_of, with_samples
from loadstone.lora.planning import LoraPlan, plan_adapters, resized_config
from loadstone.lora.recording import remember
from loadstone.model import bridge, classes
from loadstone.model.config import choose_dtype
from loadstone.model.fresh import fresh_values, own_values
from loadstone.model.slots import Slot, slot_groups, slots_of
from loadstone.planning import configuring
from loadstone.planning.fitting import fit_model
from loadstone.planning.reading import Adapted, Reading
from loadstone.plugins.claims import Claim, blaming
from loadstone.plugins.manager import PluginManager, manager_for
from loadstone.quantizer import Quantizer
from loadstone.ranks.holding import is_distributed
from loadstone.request import LoadRequest, Lora
from loadstone.units import dtype_name


@dataclass(frozen=True)
class Draft:
    """A model to fill, and the checkpoint's tensors under that model's names.

    Attributes:
        slots: the model's, under the names that they had before any adapter was attached.
        initial_values: the values for slots that the checkpoint does not fill.
        given: whether the caller built the model, so that its real tensors are filled in place.
        record_base: to call once the model is filled, so that an adapter can say what it is on.
        built_config: what the class's constructor made of `config`.
        own_values: whether the checkpoint is that very model's tensors.
        notes: sentences for the report on how this rank got at the values.
    """

    request: LoadRequest
    plugins: PluginManager
    backend: Backend
    quantizer: Claim[Quantizer] | None
    reading: Reading
    config: PreTrainedConfig | None
    dtype: torch.dtype
    model: nn.Module
    slots: Sequence[Slot]
    adapted: Adapted
    initial_values: Callable[[Sequence[Slot]], Mapping[str, Node]]
    given: bool
    lora: LoraPlan
    record_base: Callable[[], None] | None = None
    built_config: PreTrainedConfig | None = None
    own_values: bool = False
    notes: tuple[str, ...] = ()

    @property
    def checkpoint(self) -> Checkpoint:
        return self.reading.checkpoint


def draft(
    request: LoadRequest,
    module: nn.Module | None = None,
    checkpoint: Checkpoint | None = None,
    plugins: PluginManager | None = None,
) -> Draft:
    """Draft a load, into `module` and from `checkpoint` if those are at hand already."""
    if module is not None:
        request = _for_module(request, module)
    plugins = plugins or manager_for(request.plugins)
    backend = plugins.select_device(request)
    quantizer, scheme = plugins.quantize(request), request.quantize
    classes.named_class(request.model_class)  # A wrong name is refused before anything is opened.
    files: Iterable[File] = ()
    if checkpoint is not None:
        adapters = open_adapters(request, plugins)
    else:
        with plugins._explaining():
            request, checkpoint, adapters = _open(request, plugins, builds=module is None)
        # One of several ranks may need only a part, and a plan needs nothing.
        if request.world_size == 1 and not request.headers_only:
            files = weight_files(checkpoint).values()
    if request.quantize != scheme:
        quantizer = plugins.quantize(request)
    with ReadAhead(head_start(files)):
        return _draft(request, module, checkpoint, plugins, backend, quantizer, adapters)


def _draft(
    request: LoadRequest,
    module: nn.Module | None,
    checkpoint: Checkpoint,
    plugins: PluginManager,
    backend: Backend,
    quantizer: Claim[Quantizer] | None,
    adapters: Sequence[Adapter],
) -> Draft:
    asked = classes.named_class(request.model_class) if module is None else type(module)
    if asked is None and (task := task_class(adapters)):
        request, asked = dataclasses.replace(request, model_class=task), classes.named_class(task)
    with plugins._explaining():
        given_config = configuring.given_config(request, plugins)
        reading = Reading(checkpoint, request, plugins, given_config)
    remote = configuring.remote_code(request, reading, plugins)

    config = built_config = None
    if isinstance(module, PreTrainedModel):
        config = module.config
    elif asked is None or issubclass(asked, PreTrainedModel) or bridge.is_auto_class(asked):
        config = configuring.make_config(request, reading, remote, asked)
    elif reading.layout.answer.then and configuring.has_config(request, reading):
        config = configuring.make_config(request, reading, remote)  # Only the steps need it.

    if module is None:
        dtype = choose_dtype(request.dtype, config, checkpoint)
    else:
        dtype = choose_dtype(request.dtype, None, dict(module.named_parameters()))
    if backend.dtypes is not None and dtype not in backend.dtypes:
        offered = ", ".join(map(dtype_name, backend.dtypes))
        raise OptionError(f"{backend.name} has no {dtype_name(dtype)}. Pass dtype= as {offered}.")

    if module is None:
        fitted = fit_model(request, reading, remote, config, asked, dtype)
        if adapters and (
            resized := resized_config(adapters, fitted.built.model, fitted.blueprint.config)
        ):
            fitted = fit_model(request, reading, remote, resized, fitted.blueprint.kind, dtype)
        model, config, adapted = fitted.built.model, fitted.blueprint.config, fitted.adapted
        initial = functools.partial(fresh_values, fitted.built, fitted.blueprint, request.seed)
        if isinstance(model, PreTrainedModel):
            built_config = copy.deepcopy(model.config)
            saved = [each.checkpoint for each in adapters if each.checkpoint is not None]
            configuring.set_up_generation(model, reading, request, saved)
    else:
        model, adapted = module, reading.adapt(config, module)
        initial = functools.partial(own_values, request.seed)
    lora, source = LoraPlan(), adapted.tensors
    if adapters:
        adapters = adapters if request.headers_only else checked_against(adapters, source)
        tensors, lora = plan_adapters(adapters, model, adapted.tensors, request)
        adapted = dataclasses.replace(adapted, tensors=tensors)
    given = module is not None
    slots = slots_of(model)
    record_base: Callable[[], None] | None = None
    if not hasattr(model, "peft_config"):
        carried = [*lacking(model, adapted.tensors), *lora.carried]
        origin = origin_of(request, checkpoint, given_config, model, given, lora.merged, carried)

        def record_base() -> None:
            remember(model, with_samples(origin, model, slots, source, adapted.tensors))

    return Draft(
        request,
        plugins,
        backend,
        quantizer,
        reading,
        config,
        dtype,
        model,
        slots,
        adapted,
        initial,
        given,
        lora,
        record_base,
        built_config,
    )


def _open(
    request: LoadRequest, plugins: PluginManager, builds: bool
) -> tuple[LoadRequest, Checkpoint, list[Adapter]]:
    """The checkpoint at the source, or its base if the source is an adapter, and the adapters."""
    place, formats = locate(request, plugins)
    with blaming(place.plugin, f"reading {place.answer.name}"):
        from_adapter = is_adapter(request, place.answer)
    own = None
    if from_adapter:
        own = Lora(request.source, revision=request.revision, subfolder=request.subfolder)
    adapters = open_adapters(request, plugins, own)
    on_base = request if own is None else request_for_base(request, own, adapters[0], builds)
    on_base, adapters = as_trained(on_base, adapters, plugins, from_adapter, builds)
    if not from_adapter and on_base.revision == request.revision:
        return on_base, open_located(place, formats, on_base), adapters
    try:
        return on_base, open_located(*locate(on_base, plugins), on_base), adapters
    except CheckpointError as error:
        raise CheckpointError(
            f"Cannot open the base of {adapters[-1].label}: {error} If the base is elsewhere, give "
            "it as the source, with any revision=, and the adapter as lora=."
        ) from error


def _for_module(request: LoadRequest, module: nn.Module) -> LoadRequest:
    if not isinstance(module, nn.Module):
        raise OptionError(f"load_into needs a torch.nn.Module, not {type(module).__name__}.")
    building = ["model_class", "model_kwargs", "attn_implementation"]
    for option in building + ["config"] * isinstance(module, PreTrainedModel):
        if getattr(request, option) is not None:
            raise OptionError(f"{option}= is for building a model, and this one is built already.")
    if not request.weights:
        raise OptionError("With weights=False, load_into would have nothing to load.")
    check_can_be_filled(module, request, "load_into")
    devices = {str(p.device) for p in module.parameters() if not p.is_meta}
    if request.device != "auto" or not devices:
        return request
    if len(devices) > 1:
        raise OptionError(f"The module is on {' and '.join(sorted(devices))}. Pass device=.")
    return dataclasses.replace(request, device=devices.pop())


def check_can_be_filled(module: nn.Module, request: LoadRequest, function: str) -> None:
    wrappers = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule")
    is_wrapped = is_distributed(module) or any(
        kind.__name__ in wrappers for each in module.modules() for kind in type(each).__mro__
    )
    if request.strategies and is_wrapped:
        raise OptionError(
            f"This {type(module).__name__} is distributed already, and {function} would wrap it a "
            "second time. Give the plain model all its strategies at once, as a list."
        )
    for slot, *_ in slot_groups(module):
        tensor = slot.get()
        if nn.parameter.is_lazy(tensor) or type(tensor.data) is not torch.Tensor:
            raise OptionError(
                f"{slot.name} is a {type(tensor).__name__}, and {function} fills only ordinary "
                "tensors. Load before wrapping the module, and after lazy layers have shapes."
            )
