"""A config's ``rope_parameters``, as GGUF's keys and its tensors of frequency factors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from gguf import GGUFWriter, RopeScalingType
from transformers import ROPE_INIT_FUNCTIONS

from loadstone_gguf.rope import yarn_attention_factor
from loadstone_gguf.writing.limits import head_size, refusal, sliding_layers, warn_of_difference

_TRAINED = "original_max_position_embeddings"
_EVERYWHERE = ("default", "linear", "yarn")
#: Only these architectures load tensors of frequency factors.
_SCALINGS = {"llama": (*_EVERYWHERE, "llama3", "longrope"), "phi3": ("default", "longrope")}
_FIXED_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def add_rope(writer: GGUFWriter, config: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors of frequency factors."""
    layer_type = "full_attention" if config.model_type == "gemma3_text" else None
    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, known = rope["rope_type"], _SCALINGS.get(writer.arch, _EVERYWHERE)
    if kind not in known:
        raise refusal(config, "rope_type", kind, f"has only {', '.join(known)} for it")
    writer.add_rope_dimension_count(rotated := _count_rotated(config, rope))
    writer.add_rope_freq_base(rope["rope_theta"])
    if has_local_rope := bool(layer_type and any(sliding_layers(config))):
        _add_local_base(writer, config)
    if kind == "default":
        return {}

    cpu = torch.device("cpu")
    with cpu:
        frequencies, attention = ROPE_INIT_FUNCTIONS[kind](config, cpu, layer_type=layer_type)
    if kind == "llama3":
        plain = 1 / rope["rope_theta"] ** (torch.arange(0, rotated, 2, device=cpu) / rotated)
        return {"rope_freqs.weight": (plain / frequencies).float()}
    writer.add_rope_scaling_type(RopeScalingType(kind))
    if kind == "longrope":
        return _add_longrope(writer, rope, attention)
    if kind == "yarn":
        _add_yarn(writer, config, rope, attention, has_local_rope)
    else:
        writer.add_rope_scaling_factor(rope["factor"])
    return {}


def _count_rotated(config: Any, rope: Mapping[str, Any]) -> int:
    share = rope.get("partial_rotary_factor", 1)
    if share != 1 and config.model_type not in ("phi", "phi3"):
        raise refusal(config, "partial_rotary_factor", share, "rotates the whole of each head")
    if (rotated := int(head_size(config) * share)) % 2:
        raise refusal(config, "partial_rotary_factor", share, "rotates an even number of dims")
    return rotated


def _add_local_base(writer: GGUFWriter, config: Any) -> None:
    """Gemma 3's layers with a window have a RoPE base of their own."""
    rope = config.rope_parameters["sliding_attention"]
    if rope["rope_type"] != "default":
        raise refusal(config, "rope_type", rope["rope_type"], "scales no layer that has a window")
    writer.add_rope_freq_base_swa(rope["rope_theta"])


def _add_yarn(
    writer: GGUFWriter, config: Any, rope: Mapping[str, Any], attention: float, has_local_rope: bool
) -> None:
    for field, fixed in _FIXED_YARN.items():
        if (value := rope.get(field, fixed)) != fixed and (value or field == "truncate"):
            raise refusal(config, field, value, f"always computes YaRN with {fixed}")
    factor = rope["factor"] or config.max_position_embeddings / rope[_TRAINED]
    writer.add_rope_scaling_factor(factor)
    writer.add_rope_scaling_orig_ctx_len(rope[_TRAINED])
    # llama.cpp multiplies YaRN's usual attention factor by this key, in every layer.
    if not math.isclose(further := attention / yarn_attention_factor(factor), 1):
        if has_local_rope:
            reason = "would apply it to the layers that have a window too"
            raise refusal(config, "attention_factor", attention, reason)
        writer.add_rope_scaling_attn_factors(further)


def _add_longrope(
    writer: GGUFWriter, rope: Mapping[str, Any], attention: float
) -> dict[str, torch.Tensor]:
    writer.add_rope_scaling_orig_ctx_len(trained := rope[_TRAINED])
    writer.add_rope_scaling_attn_factors(attention)
    if list(rope["short_factor"]) != list(rope["long_factor"]):
        warn_of_difference(
            "llama.cpp chooses LongRoPE's factors by the size of its context, not by the length of "
            f"the sequence. With a context of more than {trained:,} tokens, its results differ "
            f"from the model's in sequences of up to {trained:,}."
        )
    return {
        f"rope_factors_{length}.weight": torch.tensor(
            rope[f"{length}_factor"], dtype=torch.float32, device="cpu"
        )
        for length in ("long", "short")
    }
