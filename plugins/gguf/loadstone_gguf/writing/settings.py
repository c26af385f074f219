"""A model's config and generation config, as the keys of a GGUF header."""

from __future__ import annotations

from typing import Any

import torch
from gguf import GGUFWriter

from loadstone_gguf.config import SAMPLING
from loadstone_gguf.families import IGNORED_WINDOWS, WINDOW_PERIODS, periodic_windows
from loadstone_gguf.writing.limits import head_size, sliding_layers, warn_of_difference
from loadstone_gguf.writing.rope import add_rope

#: By field of a config, the method that writes it for each class that declares the field.
_DIRECT = {
    "max_position_embeddings": GGUFWriter.add_context_length,
    "hidden_size": GGUFWriter.add_embedding_length,
    "num_hidden_layers": GGUFWriter.add_block_count,
    "intermediate_size": GGUFWriter.add_feed_forward_length,
    "num_attention_heads": GGUFWriter.add_head_count,
    "num_key_value_heads": GGUFWriter.add_head_count_kv,
    "rms_norm_eps": GGUFWriter.add_layer_norm_rms_eps,
    "layer_norm_eps": GGUFWriter.add_layer_norm_eps,
    "num_experts": GGUFWriter.add_expert_count,
    "num_local_experts": GGUFWriter.add_expert_count,
    "num_experts_per_tok": GGUFWriter.add_expert_used_count,
    "moe_intermediate_size": GGUFWriter.add_expert_feed_forward_length,
    "shared_expert_intermediate_size": GGUFWriter.add_expert_shared_feed_forward_length,
    "attn_logit_softcapping": GGUFWriter.add_attn_logit_softcapping,
    "final_logit_softcapping": GGUFWriter.add_final_logit_softcapping,
}
#: The fields that the keys and the tensors of a file can hold.
WRITTEN_FIELDS = frozenset(
    {
        *_DIRECT,
        *("vocab_size", "tie_word_embeddings", "head_dim", "qkv_bias"),
        *("sliding_window", "layer_types"),
        *("rope_parameters", "partial_rotary_factor", "original_max_position_embeddings"),
    }
)


def add_settings(writer: GGUFWriter, model: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors that hold further settings."""
    config = model.config
    # A config.json may have further fields, which the class does not read.
    declared = type(config)().to_dict()
    for field, add in _DIRECT.items():
        if field in declared and (value := getattr(config, field)) is not None:
            add(writer, value)
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    tensors = add_rope(writer, config)
    _add_window(writer, config)
    _add_sampling(writer, model.generation_config)
    return tensors


def _add_window(writer: GGUFWriter, config: Any) -> None:
    slides, context = sliding_layers(config), config.max_position_embeddings
    period = WINDOW_PERIODS.get(config.model_type)
    if not any(slides):
        if config.model_type == "gemma2":
            # llama.cpp always gives Gemma 2 a window, and one of this length hides nothing.
            writer.add_sliding_window(context)
    elif period:
        writer.add_sliding_window(config.sliding_window)
        if slides != periodic_windows(len(slides), period):
            writer.add_sliding_window_pattern(slides)
    elif config.model_type in IGNORED_WINDOWS:
        writer.add_sliding_window(window := config.sliding_window)
        if window < context:
            warn_of_difference(
                "llama.cpp ignores this model's sliding_window, so its results differ from the "
                f"model's in sequences of more than {window:,} tokens."
            )


def _add_sampling(writer: GGUFWriter, generation: Any) -> None:
    """Without sampling settings, llama.cpp's programs sample with their own defaults."""
    if generation.do_sample:
        for field, key in SAMPLING.items():
            value = getattr(generation, field)
            if value is not None or field == "temperature":
                writer.add_float32(key, 1.0 if value is None else value)
        if generation.top_k is not None:
            writer.add_sampling_top_k(generation.top_k)
    if generation.repetition_penalty is not None:
        writer.add_sampling_penalty_repeat(generation.repetition_penalty)
