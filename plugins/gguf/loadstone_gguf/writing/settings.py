"""A model's config as the keys of its architecture."""

from __future__ import annotations

from typing import Any

import torch
from gguf import GGUFWriter

from loadstone import OptionError


def add_settings(writer: GGUFWriter, model: Any) -> dict[str, torch.Tensor]:
    """Returns the tensors that hold further settings."""
    config = model.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default":
        raise OptionError("Only Llama without RoPE scaling is written as GGUF.")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    return {}
