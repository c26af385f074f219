"""A transformers config and generation config, from a GGUF header."""

from __future__ import annotations

from collections import Counter
from math import prod
from typing import Any

from gguf import GGMLQuantizationType, Keys

from loadstone import CheckpointError
from loadstone_gguf.header import Header
from loadstone_gguf.metadata import Metadata
from loadstone_gguf.rope import rope_parameters
from loadstone_gguf.tokenizer import special_ids, stop_ids

_ARCHITECTURES = {
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen2moe": ("qwen2_moe", "Qwen2MoeForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "qwen3moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
    "smollm3": ("smollm3", "SmolLM3ForCausalLM"),
}
_DTYPES = {GGMLQuantizationType.F32: "float32", GGMLQuantizationType.F16: "float16"}
_ADAPTER_HINT = " For lora=, use the peft adapter that it was made from."
_SAMPLING = {
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
}


def model_config(header: Header) -> dict[str, Any]:
    metadata = header.metadata
    architecture = _read_architecture(metadata)
    model_type, model_class = _ARCHITECTURES[architecture]
    vocabulary, width = _find_shape(header, "token_embd.weight")
    config = {
        "model_type": model_type,
        "architectures": [model_class],
        "dtype": _choose_dtype(header),
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": _count_layers(header),
        "max_position_embeddings": metadata.positive(Keys.LLM.CONTEXT_LENGTH, int),
        "rms_norm_eps": metadata.positive(Keys.Attention.LAYERNORM_RMS_EPS, float),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **_attention_fields(header, width),
        **_token_id_fields(metadata, vocabulary),
    }
    if architecture in ("llama", "qwen3", "qwen3moe", "smollm3"):
        config["attention_bias"] = "blk.0.attn_q.bias" in header.tensors
    if architecture in ("llama", "smollm3"):
        config["mlp_bias"] = "blk.0.ffn_up.bias" in header.tensors
    if architecture == "qwen2moe":
        config["qkv_bias"] = "blk.0.attn_q.bias" in header.tensors
    if architecture.endswith("moe"):
        return config | _qwen_expert_fields(header, architecture)
    # llama.cpp calls Mistral and Mixtral "llama". Without a window, Mistral computes as Llama does.
    window = metadata.get(Keys.Attention.SLIDING_WINDOW, int) or None
    experts = metadata.get(Keys.LLM.EXPERT_COUNT, int)
    if architecture == "llama" and experts:
        config |= _expert_fields(header, "num_local_experts", "intermediate_size")
        return _as_family(config, "Mixtral", window)
    config["intermediate_size"] = _find_shape(header, "blk.0.ffn_down.weight")[1]
    return _as_family(config, "Mistral", window) if architecture == "llama" and window else config


def _read_architecture(metadata: Metadata) -> str:
    kind = metadata.get(Keys.General.TYPE, str) or "model"
    if kind != "model":
        hint = _ADAPTER_HINT if kind == "adapter" else ""
        raise CheckpointError(f"{metadata.where} is a GGUF {kind!r:.80} file, not a model.{hint}")
    architecture = metadata.get(Keys.General.ARCHITECTURE, str)
    if architecture not in _ARCHITECTURES:
        raise CheckpointError(
            f"{metadata.where} has the architecture {architecture!r:.80}, and only these are read "
            f"from GGUF: {', '.join(_ARCHITECTURES)}. Load the original model instead."
        )
    return architecture


def _as_family(config: dict[str, Any], family: str, window: int | None) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if not key.endswith("_bias")}
    names = {"model_type": family.lower(), "architectures": [f"{family}ForCausalLM"]}
    return kept | names | {"sliding_window": window}


def _find_shape(header: Header, *names: str) -> tuple[int, ...]:
    """The last two sizes of the first of these tensors that the file has.

    Sizes come from tensors where they can: older files leave some keys out, or give the wrong one.
    """
    for name in names:
        if name in header.tensors and len(shape := header.tensors[name].shape) >= 2:
            return shape[-2:]
    cause = "" if header.tensors else " It holds no tensors at all, only metadata."
    raise CheckpointError(f"{header.metadata.where} has no matrix {names[0]}.{cause}")


def _choose_dtype(header: Header) -> str:
    """Quantized files get bfloat16, which the int4 kernels take, and which cannot overflow."""
    values: Counter[GGMLQuantizationType] = Counter()
    for info in header.tensors.values():
        values[info.kind] += prod(info.shape)
    return _DTYPES.get(values.most_common(1)[0][0], "bfloat16")


def _count_layers(header: Header) -> int:
    """The count is checked here, because building an absurd number of layers would never end."""
    count = header.metadata.positive(Keys.LLM.BLOCK_COUNT, int)
    present = len({name.split(".")[1] for name in header.tensors if name.startswith("blk.")})
    if count != present:
        raise CheckpointError(
            f"{header.metadata.where} is damaged: it claims {count:,} layers, and has tensors for "
            f"{present}."
        )
    return count


def _attention_fields(header: Header, width: int) -> dict[str, Any]:
    metadata = header.metadata
    heads = metadata.positive(Keys.Attention.HEAD_COUNT, int)
    size = metadata.positive(Keys.Attention.KEY_LENGTH, int, width // heads or 1)
    rows = _find_shape(header, "blk.0.attn_q.weight")[0]
    kv_heads = metadata.positive(Keys.Attention.HEAD_COUNT_KV, int, heads)
    if heads * size != rows or heads % kv_heads or size % 2:
        raise CheckpointError(
            f"{metadata.where} is damaged: {heads:,} heads of size {size:,}, with {kv_heads:,} for "
            f"keys, do not fit the {rows:,} rows of blk.0.attn_q.weight."
        )
    # These classes have one size for keys and values, rotate all of it, and are causal.
    for key in (Keys.Attention.VALUE_LENGTH, Keys.Rope.DIMENSION_COUNT):
        if metadata.get(key, int) not in (None, size):
            raise metadata.invalid_error(key)
    if metadata.get(Keys.Attention.CAUSAL, bool) is False:
        raise metadata.invalid_error(Keys.Attention.CAUSAL)
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": size,
        "rope_parameters": rope_parameters(header, size),
    }


def _expert_fields(header: Header, count_field: str, width_field: str) -> dict[str, Any]:
    metadata = header.metadata
    count = _find_shape(header, "blk.0.ffn_gate_inp.weight")[0]
    used = metadata.positive(Keys.LLM.EXPERT_USED_COUNT, int)
    if used > count:
        raise metadata.invalid_error(Keys.LLM.EXPERT_USED_COUNT)
    width = _find_shape(header, "blk.0.ffn_down_exps.weight", "blk.0.ffn_down.0.weight")[1]
    return {count_field: count, "num_experts_per_tok": used, width_field: width}


def _qwen_expert_fields(header: Header, architecture: str) -> dict[str, Any]:
    fields = _expert_fields(header, "num_experts", "moe_intermediate_size")
    # No key holds this, since llama.cpp hard-codes it for each architecture.
    fields["norm_topk_prob"] = architecture == "qwen3moe"
    if unused := header.metadata.get(Keys.LLM.FEED_FORWARD_LENGTH, int):
        fields["intermediate_size"] = unused
    if architecture == "qwen2moe":
        shared = _find_shape(header, "blk.0.ffn_down_shexp.weight")[1]
        fields["shared_expert_intermediate_size"] = shared
    return fields


def _token_id_fields(metadata: Metadata, vocabulary: int | None = None) -> dict[str, Any]:
    ids = special_ids(metadata, vocabulary)
    return {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}


def generation_config(metadata: Metadata) -> dict[str, Any]:
    fields = _token_id_fields(metadata) | {"eos_token_id": stop_ids(metadata) or None}
    sampling = {field: metadata.get(key, float) for field, key in _SAMPLING.items()}
    sampling["top_k"] = metadata.get(Keys.General.SAMPLING_TOP_K, int)
    # To llama.cpp, zero or less turns a setting off, and as the temperature, all sampling.
    chosen = {field: value for field, value in sampling.items() if value and value > 0}
    if chosen and (sampling["temperature"] is None or "temperature" in chosen):
        fields |= {"do_sample": True, **chosen}
    if (penalty := metadata.get(Keys.General.SAMPLING_PENALTY_REPEAT, float) or 0) > 0:
        fields["repetition_penalty"] = penalty
    return {field: value for field, value in fields.items() if value is not None}
