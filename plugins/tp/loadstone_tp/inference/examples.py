"""The calls that a model is traced with. Together they take the branches that real use takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from loadstone import OptionError
from loadstone_tp.inference.twin import noise

#: What releases of transformers call a model's cache.
CACHES = ("cache", "past_key_values", "cache_params")

_TOKENS = 3


@dataclass(frozen=True)
class Example:
    """`call` gets the model, and the output of the example before it."""

    name: str
    call: Callable[[nn.Module, Any], Any]
    training: bool = False
    continues: bool = False


def outermost(model: nn.Module) -> Any:
    """The transformers model within any wrappers, or else the model itself."""
    return next((m for m in model.modules() if isinstance(m, PreTrainedModel)), model)


def examples_for(model: nn.Module, given: Any) -> list[Example]:
    if given is not None:
        return _given(given)
    inner = outermost(model)
    if not isinstance(inner, PreTrainedModel) or _main_input(inner, 1) is None:
        raise OptionError(
            f"To split {type(inner).__name__}, tensor parallel must run it once. Pass "
            "strategy=loadstone_tp.TensorParallel(example_inputs=...)."
        )
    takes = inspect.signature(inner.forward).parameters
    config, main = inner.config, inner.main_input_name
    decoder = "decoder_input_ids" if "decoder_input_ids" in takes else None
    caches = not takes.keys().isdisjoint(["use_cache", *CACHES])

    def inputs(batch: int, cache: bool) -> dict[str, Any]:
        result = {main: _main_input(inner, batch)} | ({"use_cache": cache} if caches else {})
        return result | ({decoder: _ids(batch, _TOKENS)} if decoder else {})

    def step(twin: nn.Module, before: Any) -> Any:
        state = {name: value for name, value in before.items() if name in CACHES}
        if not state:
            raise LookupError("it returns no cache")
        if decoder:
            state["encoder_outputs"] = (before["encoder_last_hidden_state"],)
        return twin(**{decoder or main: _ids(1, 1)}, **state, use_cache=True)

    def padded(twin: nn.Module, _: Any) -> Any:
        if main != "input_ids":
            return twin(**inputs(1, cache=False))
        mask = torch.ones(2, _TOKENS, dtype=torch.int64)
        mask[0, -1] = 0
        return twin(**inputs(2, cache=False), attention_mask=mask)

    def crossed(twin: nn.Module, _: Any) -> Any:
        states = _floats(1, 2, config.get_text_config().hidden_size)
        return twin(**inputs(1, cache=False), encoder_hidden_states=states)

    examples = [Example("a prompt", lambda twin, _: twin(**inputs(1, cache=True)))]
    examples += [Example("a step with the cache", step, continues=True)] * caches
    examples += [Example("a padded batch in training", padded, training=True)]
    return examples + [Example("an encoder's states", crossed)] * ("encoder_hidden_states" in takes)


def _ids(batch: int, count: int) -> torch.Tensor:
    return torch.arange(batch * count).view(batch, count) + 4


def _floats(*shape: int) -> torch.Tensor:
    return noise("input", torch.Size(shape).numel()).view(shape)


def _main_input(model: PreTrainedModel, batch: int) -> torch.Tensor | None:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        return _ids(batch, _TOKENS)
    if name == "input_values":
        return _floats(batch, 4000)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        return _floats(batch, config.num_mel_bins, 2 * getattr(config, "max_source_positions", 32))
    images = getattr(config, "encoder", None) or getattr(config, "vision_config", config)
    if name == "pixel_values" and (size := getattr(images, "image_size", None)):
        sides = (size, size) if isinstance(size, int) else size
        return _floats(batch, getattr(images, "num_channels", 3), *sides)
    return None


def _given(given: Any) -> list[Example]:
    def on_cpu(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            return _floats(*tensor.shape) - 1
        return tensor.to("cpu", copy=True)

    def call(twin: nn.Module, _: Any) -> Any:
        inputs = tree_map_only(
            torch.Tensor, on_cpu, dict(given) if isinstance(given, Mapping) else given
        )
        if isinstance(inputs, dict):
            return twin(**inputs)
        return twin(*inputs) if isinstance(inputs, tuple | list) else twin(inputs)

    return [Example("example_inputs", call), Example("example_inputs in training", call, True)]
