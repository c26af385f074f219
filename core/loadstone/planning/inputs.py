"""What a plan is made from: a backend, a model on the meta device, and its tensors' sources."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.base.errors import OptionError
from loadstone.base.quantization import Quantization
from loadstone.base.request import LoadRequest, matches_glob
from loadstone.base.units import dtype_name
from loadstone.checkpoint import Checkpoint
from loadstone.devices.backend import Backend
from loadstone.layouts.converter import ConvertedTensors, LayoutConverter
from loadstone.layouts.steps import StepHistory
from loadstone.lazy.encoded import Dequantized, holds_encoded
from loadstone.lazy.node import Node
from loadstone.lazy.tensor import lazy, node_of
from loadstone.lora.adapter import Adapter, Tensors, task_class
from loadstone.lora.open.base_model import check_base
from loadstone.lora.plan import LoraPlan, plan_adapters, resized_config
from loadstone.lora.save.loaded_base import LoadedBase, describe_base
from loadstone.model import bridge, classes
from loadstone.model.config import choose_dtype
from loadstone.model.initial_values import initial_values, prebuilt_values
from loadstone.model.slots import Slot, group_tied, slots_of
from loadstone.planning.config import (
    given_config,
    has_config,
    make_config,
    remote_code,
    set_up_generation,
    with_constructor_keywords,
)
from loadstone.planning.model_class import fit_model
from loadstone.planning.resident import Resident
from loadstone.planning.vocabulary import (
    Shapes,
    count_tokens,
    grow_tensors,
    grown_config,
    shapes_of,
)
from loadstone.plugins.claims import Claim
from loadstone.plugins.manager import PluginManager
from loadstone.plugins.quantizer import Quantizer


@dataclass(frozen=True, kw_only=True)
class LoadInputs:
    """A model to fill, and the checkpoint's tensors under that model's names.

    Attributes:
        slots: the model's, under the names that they had before any adapter was attached.
        adapted: the checkpoint's tensors after the layout's steps and any merge of adapters.
        initial_values: gives the values for slots that the checkpoint does not fill.
        prebuilt: whether the caller built the model, so that its real tensors are filled in place.
        values_from_model: whether the checkpoint is that very model's tensors.
        loaded_base: what an adapter that is saved later will record of this model.
        built_config: what the class's constructor made of `config`.
        grown_from: the size of the checkpoint's vocabulary, if ``vocab_size=`` has added to it.
        notes: sentences for the report on how this rank got the values.
        resident: in a refresh, `model` stands in for a live one. This has the live tensor of each
            slot by its key, which settles the encoding, the shards and the device.
        resident_quantization: in a refresh, the ``quantize=`` that the live model was loaded with.
    """

    request: LoadRequest
    plugins: PluginManager
    backend: Backend
    quantizer: Claim[Quantizer] | None = None
    converter: LayoutConverter
    config: PreTrainedConfig | None
    dtype: torch.dtype
    model: nn.Module
    slots: Sequence[Slot]
    adapted: ConvertedTensors
    initial_values: Callable[[Sequence[Slot]], Mapping[str, Node]]
    lora: LoraPlan = field(default_factory=LoraPlan)
    prebuilt: bool
    values_from_model: bool = False
    loaded_base: LoadedBase | None = None
    built_config: PreTrainedConfig | None = None
    grown_from: int | None = None
    notes: tuple[str, ...] = ()
    resident: Mapping[tuple[int, str], Resident] = field(default_factory=dict)
    resident_quantization: Quantization | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        return self.converter.checkpoint

    @property
    def adapter_checkpoints(self) -> list[Checkpoint]:
        return _checkpoints_of(self.lora.adapters)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        return [self.checkpoint, *self.adapter_checkpoints]


#: Gives the tensors as an adapter saw them in training. It makes a plan, which needs these inputs.
RoundBase = Callable[[LoadInputs, Tensors, Adapter, frozenset[str]], Tensors]


def _checkpoints_of(adapters: Sequence[Adapter]) -> list[Checkpoint]:
    return [each.checkpoint for each in adapters if each.checkpoint is not None]


def build_inputs(
    request: LoadRequest,
    plugins: PluginManager,
    backend: Backend,
    quantizer: Claim[Quantizer] | None,
    checkpoint: Checkpoint,
    adapters: Sequence[Adapter],
    prebuilt: nn.Module | None,
    round_base: RoundBase,
) -> LoadInputs:
    """Settle the config, build the model unless it is `prebuilt`, and apply layout and adapters."""
    if prebuilt is None and request.model_class is None and (task := task_class(adapters)):
        request = dataclasses.replace(request, model_class=task)
    asked = classes.resolve_class(request.model_class) if prebuilt is None else type(prebuilt)
    with plugins._explaining():
        whole_config = given_config(request, plugins)
        converter = LayoutConverter(checkpoint, request, plugins, whole_config)

    remote = remote_code(request, converter, plugins)
    config = built_config = grown_from = None
    shapes: Shapes = {}
    if isinstance(prebuilt, PreTrainedModel):
        config = prebuilt.config
    elif asked is None or issubclass(asked, PreTrainedModel) or bridge.is_auto_class(asked):
        request = with_constructor_keywords(request, converter, remote, asked)
        config = make_config(request, converter, remote, asked)
    elif converter.layout.answer.then and has_config(request, converter):
        config = make_config(request, converter, remote)  # Only the layout's steps need it.

    if prebuilt is None:
        dtype = _supported(choose_dtype(request.dtype, config, checkpoint), backend)
        fitted = fit_model(request, converter, remote, config, asked, dtype)
        config, tokens = fitted.spec.config, request.vocab_size
        if tokens is not None and (grown := grown_config(config, tokens)):
            grown_from, shapes = count_tokens(config), shapes_of(fitted.built.model)
            fitted = fit_model(request, converter, remote, grown, fitted.spec.model_class, dtype)
        if adapters and (
            resized := resized_config(adapters, fitted.built.model, fitted.spec.config)
        ):
            if tokens is not None and (own := count_tokens(resized) or 0) < tokens:
                raise OptionError(
                    f"The adapter has its own embedding, of {own:,} tokens, so vocab_size= cannot "
                    "add more. Merge it with `loadstone convert`, and grow the merged model."
                )
            fitted = fit_model(request, converter, remote, resized, fitted.spec.model_class, dtype)
        model, config, adapted = fitted.built.model, fitted.spec.config, fitted.adapted
        initial = functools.partial(initial_values, fitted.built, fitted.spec, request.seed)
        if isinstance(model, PreTrainedModel):
            built_config = copy.deepcopy(model.config)
            set_up_generation(model, converter, request, _checkpoints_of(adapters))
    else:
        parameters = dict(prebuilt.named_parameters())
        dtype = _supported(choose_dtype(request.dtype, None, parameters), backend)
        model, adapted = prebuilt, converter.convert(config, prebuilt)
        initial = functools.partial(prebuilt_values, request.seed)

    inputs = LoadInputs(
        request=request,
        plugins=plugins,
        backend=backend,
        quantizer=quantizer,
        converter=converter,
        config=config,
        dtype=dtype,
        model=model,
        slots=slots_of(model),
        adapted=adapted,
        initial_values=initial,
        prebuilt=prebuilt is not None,
        built_config=built_config,
        grown_from=grown_from,
    )
    return _with_adapters(inputs, adapters, whole_config, shapes, round_base)


def unconverted_inputs(
    request: LoadRequest,
    plugins: PluginManager,
    backend: Backend,
    checkpoint: Checkpoint,
    adapters: Sequence[Adapter],
    model: nn.Module,
) -> LoadInputs:
    """For tensors that have a built model's own names already, so that no layout's steps run."""
    without_steps = dataclasses.replace(request, weights=False)
    inputs = LoadInputs(
        request=request,
        plugins=plugins,
        backend=backend,
        converter=LayoutConverter(checkpoint, without_steps, plugins),
        config=model.config if isinstance(model, PreTrainedModel) else None,
        dtype=choose_dtype("auto", None, dict(model.named_parameters())),
        model=model,
        slots=slots_of(model),
        adapted=ConvertedTensors(dict(checkpoint), StepHistory()),
        initial_values=lambda slots: {},
        prebuilt=True,
    )
    tensors, lora = _dequantized(inputs), inputs.lora
    if adapters:
        tensors, lora = plan_adapters(adapters, model, tensors, request)
    adapted = dataclasses.replace(inputs.adapted, tensors=tensors)
    return dataclasses.replace(inputs, adapted=adapted, lora=lora)


def _supported(dtype: torch.dtype, backend: Backend) -> torch.dtype:
    if backend.dtypes is not None and dtype not in backend.dtypes:
        offered = ", ".join(map(dtype_name, backend.dtypes))
        raise OptionError(f"{backend.name} has no {dtype_name(dtype)}. Pass dtype= as {offered}.")
    return dtype


def _dequantized(inputs: LoadInputs) -> Mapping[str, torch.Tensor]:
    """The checkpoint's tensors, of which those that ``dequantize=`` names count as dense."""
    tensors, asked = inputs.adapted.tensors, inputs.request.dequantize
    if not asked:
        return tensors
    dense: set[str] = set(tensors) if asked is True else set()
    for pattern in () if asked is True else asked:
        tied = ([slot.name for slot in slots] for slots in group_tied(inputs.slots))
        found = [names for names in tied if any(matches_glob(n, [pattern]) for n in names)]
        if not found:
            raise OptionError(f"dequantize has {pattern!r}, which matches no module.")
        dense.update(*found)
    nodes = {name: node_of(tensors[name]) for name in dense & tensors.keys()}
    return {**tensors, **{n: lazy(Dequantized(t)) for n, t in nodes.items() if holds_encoded(t)}}


def _with_adapters(
    inputs: LoadInputs,
    adapters: Sequence[Adapter],
    whole_config: Mapping[str, Any] | None,
    shapes_before_growing: Shapes,
    round_base: RoundBase,
) -> LoadInputs:
    """Plan to merge or attach the adapters, and to record the base for any that is saved later."""
    request, model, base = inputs.request, inputs.model, _dequantized(inputs)
    grown = grow_tensors(base, shapes_before_growing, inputs.slots)
    tensors: Tensors = {**base, **grown}
    lora = inputs.lora
    if adapters:
        adapters = adapters if request.headers_only else check_base(adapters, base)
        rounded = functools.partial(round_base, inputs)
        tensors, lora = plan_adapters(adapters, model, tensors, request, rounded)
    adapted = dataclasses.replace(inputs.adapted, tensors=tensors)
    inputs = dataclasses.replace(inputs, adapted=adapted, lora=lora)
    if hasattr(model, "peft_config"):
        return inputs
    loaded_base = describe_base(
        request,
        inputs.checkpoint,
        whole_config,
        model,
        inputs.prebuilt,
        lora.merged,
        (*lora.carried, *grown),
        base,
        tensors,
    )
    return dataclasses.replace(inputs, loaded_base=loaded_base)
