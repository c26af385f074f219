"""What llama.cpp fixes for an architecture, whatever a file says."""

from __future__ import annotations

import re
import reprlib
import warnings
from collections.abc import Collection
from typing import Any

from transformers import PreTrainedConfig

from loadstone import LoadstoneWarning, OptionError
from loadstone_gguf.families import (
    IGNORED_WINDOWS,
    NORMALIZES_EXPERTS,
    WINDOW_PERIODS,
    query_scalar,
)

# These fields matter only in training, or only through the fields that are derived from them.
_INERT = re.compile(
    r"_.*|.*(_dropout|_pdrop|_token_id)|.*router_.*|initializer_range|use_cache|pretraining_tp"
    r"|use_sliding_window|max_window_layers|no_rope_layer_interval"
)
#: Other names for one activation function.
_SYNONYMS = {"swish": "silu"} | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"), "gelu_pytorch_tanh"
)
_SQUARE_ATTENTION = ("qwen2", "qwen2_moe", "phi", "phi3")


def refusal(config: Any, field: str, value: object, reason: str) -> OptionError:
    return OptionError(
        f"A {config.model_type} model with {field}={reprlib.repr(value)} cannot be written as "
        f"GGUF: llama.cpp {reason}. Write a folder instead, or change the model with config=."
    )


def warn_of_difference(message: str) -> None:
    """Published models have these settings, so a refusal would leave them without a file."""
    warnings.warn(message, LoadstoneWarning, stacklevel=2)


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def sliding_layers(config: Any) -> list[bool]:
    """For each layer, whether its attention has a window."""
    kind, layers = type(config), config.num_hidden_layers
    if hasattr(kind, "layer_types"):
        return [each == "sliding_attention" for each in config.layer_types[:layers]]
    return [hasattr(kind, "sliding_window") and config.sliding_window is not None] * layers


def check_config(config: Any, written: Collection[str]) -> None:
    """Refuse a model that llama.cpp would run as another. `written` fields go into the file."""
    for field, fixed in _fixed_fields(config, written).items():
        value = getattr(config, field, fixed)
        if _meaning(value, config) != _meaning(fixed, config):
            raise refusal(config, field, value, f"always computes with {reprlib.repr(fixed)}")
    for field in _needed_fields(config.model_type):
        if not (value := getattr(config, field)):
            raise refusal(config, field, value, "needs a number above zero")
    keeps_window = config.model_type in (*WINDOW_PERIODS, *IGNORED_WINDOWS)
    has_window = any(sliding_layers(config)) and not keeps_window
    if has_window and (config.sliding_window or 0) < config.max_position_embeddings:
        raise refusal(config, "sliding_window", config.sliding_window, "gives no layer a window")


def _fixed_fields(config: Any, written: Collection[str]) -> dict[str, Any]:
    """A field that no key holds must have its default, which the reader gives it too."""
    kind, layers = config.model_type, config.num_hidden_layers
    general = PreTrainedConfig().to_dict()
    fixed = {
        field: value
        for field, value in type(config)(num_hidden_layers=layers).to_dict().items()
        if field not in general and field not in written and not _INERT.fullmatch(field)
    }
    fixed["is_causal"] = True
    if kind == "llama":
        del fixed["attention_bias"], fixed["mlp_bias"]
    if kind in NORMALIZES_EXPERTS:
        fixed["norm_topk_prob"] = NORMALIZES_EXPERTS[kind]
    if kind in WINDOW_PERIODS:
        fixed["query_pre_attn_scalar"] = query_scalar(config.to_dict())
    if kind == "gemma3_text":
        fixed["attn_logit_softcapping"] = None
    if kind in _SQUARE_ATTENTION and hasattr(config, "head_dim"):
        fixed["head_dim"] = config.hidden_size // config.num_attention_heads
    return fixed


def _needed_fields(model_type: str) -> tuple[str, ...]:
    if model_type == "gemma2":
        return "attn_logit_softcapping", "final_logit_softcapping"
    return ("num_experts",) if model_type in NORMALIZES_EXPERTS else ()


def _meaning(value: Any, config: Any) -> Any:
    """Values that mean the same become equal, such as None, False and an empty list."""
    if isinstance(value, list | tuple):
        value = list(value[: config.num_hidden_layers])
    return _SYNONYMS.get(value, value) if isinstance(value, str) else value or None
