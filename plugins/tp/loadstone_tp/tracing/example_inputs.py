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
from loadstone_tp.hf_model import CACHE_NAMES, unwrap
from loadstone_tp.tracing.fake_model import noise

_SEQUENCE_LENGTH = 3


@dataclass(frozen=True)
class Example:
    """`call` gets the fake model and the output of the previous example."""

    name: str
    call: Callable[[nn.Module, Any], Any]
    training: bool = False
    is_decode_step: bool = False


def make_examples(model: nn.Module, user_inputs: Any) -> list[Example]:
    if user_inputs is not None:
        return _user_examples(user_inputs)
    inner = unwrap(model)
    if not isinstance(inner, PreTrainedModel) or _main_input(inner, 1) is None:
        raise OptionError(
            f"To split {type(inner).__name__}, tensor parallel must run it once. Pass "
            "strategy=loadstone_tp.TensorParallel(example_inputs=...)."
        )
    accepted = inspect.signature(inner.forward).parameters
    main = inner.main_input_name
    decoder = "decoder_input_ids" if "decoder_input_ids" in accepted else None
    has_cache = not accepted.keys().isdisjoint(["use_cache", *CACHE_NAMES])

    def inputs(batch: int, use_cache: bool) -> dict[str, Any]:
        result = {main: _main_input(inner, batch)} | ({"use_cache": use_cache} if has_cache else {})
        return result | ({decoder: _token_ids(batch)} if decoder else {})

    def decode_step(fake_model: nn.Module, previous: Any) -> Any:
        state = {name: value for name, value in previous.items() if name in CACHE_NAMES}
        if not state:
            raise LookupError("it returns no cache")
        if decoder:
            state["encoder_outputs"] = (previous["encoder_last_hidden_state"],)
        return fake_model(**{decoder or main: _token_ids(1, 1)}, **state, use_cache=True)

    def padded_batch(fake_model: nn.Module, _: Any) -> Any:
        if main != "input_ids":
            return fake_model(**inputs(1, use_cache=False))
        mask = torch.ones(2, _SEQUENCE_LENGTH, dtype=torch.int64)
        mask[0, -1] = 0
        return fake_model(**inputs(2, use_cache=False), attention_mask=mask)

    def cross_attention(fake_model: nn.Module, _: Any) -> Any:
        states = noise("input", 1, 2, inner.config.get_text_config().hidden_size)
        return fake_model(**inputs(1, use_cache=False), encoder_hidden_states=states)

    examples = [Example("a prompt", lambda fake_model, _: fake_model(**inputs(1, use_cache=True)))]
    if has_cache:
        examples.append(Example("a step with the cache", decode_step, is_decode_step=True))
    examples.append(Example("a padded batch in training", padded_batch, training=True))
    if "encoder_hidden_states" in accepted:
        examples.append(Example("an encoder's states", cross_attention))
    return examples


def _token_ids(batch: int, length: int = _SEQUENCE_LENGTH) -> torch.Tensor:
    return torch.arange(batch * length).view(batch, length) + 4


def _main_input(model: PreTrainedModel, batch: int) -> torch.Tensor | None:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        return _token_ids(batch)
    if name == "input_values":
        return noise("input", batch, 4000)
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * getattr(config, "max_source_positions", 32)
        return noise("input", batch, config.num_mel_bins, frames)
    vision = getattr(config, "encoder", None) or getattr(config, "vision_config", config)
    if name == "pixel_values" and (size := getattr(vision, "image_size", None)):
        sides = (size, size) if isinstance(size, int) else size
        return noise("input", batch, getattr(vision, "num_channels", 3), *sides)
    return None


def _user_examples(user_inputs: Any) -> list[Example]:
    def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_floating_point():
            return noise("input", *tensor.shape) - 1
        return tensor.to("cpu", copy=True)

    def call(fake_model: nn.Module, _: Any) -> Any:
        if isinstance(user_inputs, Mapping):
            return fake_model(**tree_map_only(torch.Tensor, to_cpu, dict(user_inputs)))
        inputs = tree_map_only(torch.Tensor, to_cpu, user_inputs)
        return fake_model(*inputs) if isinstance(inputs, tuple | list) else fake_model(inputs)

    return [Example("example_inputs", call), Example("example_inputs in training", call, True)]
