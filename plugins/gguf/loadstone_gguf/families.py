"""The fields of a config that only some families of models have."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gguf import Keys

from loadstone_gguf.header import Header
from loadstone_gguf.metadata import Metadata

Fields = Mapping[str, Any]
#: From the header and the fields so far to further fields.
ReadFields = Callable[[Header, Fields], Fields]

Attention = Keys.Attention

# llama.cpp fixes or assumes these for each ``model_type``.
NORMALIZES_EXPERTS = {"qwen2_moe": False, "qwen3_moe": True}
WINDOW_PERIODS = {"gemma2": 2, "gemma3_text": 6}
_LAYERS_OF_27B = {"gemma2": 46, "gemma3_text": 62}


def _rms_norm(header: Header, config: Fields) -> Fields:
    return {"rms_norm_eps": header.metadata.positive(Attention.LAYERNORM_RMS_EPS, float)}


def _layer_norm(header: Header, config: Fields) -> Fields:
    return {"layer_norm_eps": header.metadata.positive(Attention.LAYERNORM_EPS, float)}


def _mlp(header: Header, config: Fields) -> Fields:
    return {"intermediate_size": header.matrix_shape("blk.0.ffn_down.weight")[1]}


def _bias(field: str, *modules: str) -> ReadFields:
    return lambda header, _: {field: any(f"blk.0.{m}.bias" in header.tensors for m in modules)}


def _window(header: Header, config: Fields) -> Fields:
    if not header.metadata.get(Attention.SLIDING_WINDOW, int):
        return {"sliding_window": None}
    return {"sliding_window": header.metadata.positive(Attention.SLIDING_WINDOW, int)}


def _experts(header: Header, count_field: str, width_field: str) -> dict[str, Any]:
    metadata = header.metadata
    count = header.matrix_shape("blk.0.ffn_gate_inp.weight")[0]
    metadata.expect(Keys.LLM.EXPERT_COUNT, count)
    used = metadata.positive(Keys.LLM.EXPERT_USED_COUNT, int)
    if used > count:
        raise metadata.invalid_error(Keys.LLM.EXPERT_USED_COUNT)
    width = header.matrix_shape("blk.0.ffn_down_exps.weight", "blk.0.ffn_down.0.weight")[1]
    return {count_field: count, "num_experts_per_tok": used, width_field: width}


def _mixtral_experts(header: Header, config: Fields) -> Fields:
    header.metadata.expect(Keys.LLM.EXPERT_WEIGHTS_NORM, True)
    return _experts(header, "num_local_experts", "intermediate_size")


def _qwen_experts(header: Header, config: Fields) -> Fields:
    metadata, kind = header.metadata, config["model_type"]
    fields = _experts(header, "num_experts", "moe_intermediate_size")
    # The converter leaves this key out, since llama.cpp fixes it for each architecture.
    fields["norm_topk_prob"] = metadata.get(
        Keys.LLM.EXPERT_WEIGHTS_NORM, bool, NORMALIZES_EXPERTS[kind]
    )
    if unused := metadata.get(Keys.LLM.FEED_FORWARD_LENGTH, int):
        fields["intermediate_size"] = unused
    if kind == "qwen2_moe":
        shared = header.matrix_shape("blk.0.ffn_down_shexp.weight")[1]
        fields["shared_expert_intermediate_size"] = shared
    return fields


def periodic_windows(layers: int, period: int) -> list[bool]:
    """The last layer of each period has no window."""
    return [layer % period < period - 1 for layer in range(layers)]


def _layer_types(metadata: Metadata, config: Fields) -> list[str]:
    """The pattern is a flag for each layer, or a period."""
    key, layers = Attention.SLIDING_WINDOW_PATTERN, config["num_hidden_layers"]
    if isinstance(metadata.raw(key), list):
        slides = metadata.array(key, bool, layers) or []
    else:
        period = metadata.positive(key, int, WINDOW_PERIODS[config["model_type"]])
        slides = periodic_windows(layers, period)
    return ["sliding_attention" if each else "full_attention" for each in slides]


def query_scalar(config: Fields) -> int:
    """No key holds it. llama.cpp, too, knows the one model that differs by its depth."""
    if config["num_hidden_layers"] == _LAYERS_OF_27B[config["model_type"]]:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])


def _gemma2(header: Header, config: Fields) -> Fields:
    metadata = header.metadata
    metadata.expect(Keys.Rope.FREQ_BASE_SWA, config["rope_parameters"]["rope_theta"])
    return {
        "query_pre_attn_scalar": query_scalar(config),
        "sliding_window": metadata.positive(Attention.SLIDING_WINDOW, int, 4096),
        "layer_types": _layer_types(metadata, config),
        "attn_logit_softcapping": metadata.positive(Keys.LLM.ATTN_LOGIT_SOFTCAPPING, float, 50.0),
        "final_logit_softcapping": metadata.positive(Keys.LLM.FINAL_LOGIT_SOFTCAPPING, float, 30.0),
    }


def _gemma3(header: Header, config: Fields) -> Fields:
    """Layers with a window have a RoPE base of their own, and no RoPE scaling."""
    metadata, layers = header.metadata, config["num_hidden_layers"]
    window, types = _window(header, config)["sliding_window"], _layer_types(metadata, config)
    theta = metadata.positive(Keys.Rope.FREQ_BASE_SWA, float, 10_000.0)
    cap = Keys.LLM.FINAL_LOGIT_SOFTCAPPING
    return {
        "query_pre_attn_scalar": query_scalar(config),
        # The class builds a mask for the window even if no layer has one.
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": types if window else ["full_attention"] * layers,
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": theta},
        },
        "final_logit_softcapping": metadata.positive(cap, float) if metadata.raw(cap) else None,
    }


def _phi3(header: Header, config: Fields) -> Fields:
    """This field takes precedence over that of the same name in ``rope_parameters``."""
    trained = header.metadata.get(Keys.Rope.SCALING_ORIG_CTX_LEN, int)
    return {"original_max_position_embeddings": trained or config["max_position_embeddings"]}


_ATTENTION_BIAS = _bias("attention_bias", "attn_q", "attn_qkv")
_LLAMA = (_rms_norm, _mlp, _ATTENTION_BIAS, _bias("mlp_bias", "ffn_up"))

#: By ``model_type``.
FIELDS: Mapping[str, Sequence[ReadFields]] = {
    "llama": _LLAMA,
    "mistral": (_rms_norm, _mlp, _window),
    "mixtral": (_rms_norm, _mixtral_experts, _window),
    "qwen2": (_rms_norm, _mlp),
    "qwen2_moe": (_rms_norm, _qwen_experts, _bias("qkv_bias", "attn_q", "attn_qkv")),
    "qwen3": (_rms_norm, _mlp, _ATTENTION_BIAS),
    "qwen3_moe": (_rms_norm, _qwen_experts, _ATTENTION_BIAS),
    "smollm3": _LLAMA,
    "gemma": (_rms_norm, _mlp, _ATTENTION_BIAS),
    "gemma2": (_rms_norm, _mlp, _ATTENTION_BIAS, _gemma2),
    "gemma3_text": (_rms_norm, _mlp, _ATTENTION_BIAS, _gemma3),
    "phi": (_layer_norm, _mlp),
    "phi3": (_rms_norm, _mlp, _window, _phi3),
}
#: A file holds one window for all their layers, which llama.cpp ignores.
IGNORED_WINDOWS = tuple(kind for kind, readers in FIELDS.items() if _window in readers)
