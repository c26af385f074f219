"""llama.cpp's mixtures of block types: which type ``llama-quantize`` gives each tensor."""

from __future__ import annotations

import re
from typing import Any

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

from loadstone import Dense, Encoding, OptionError, Param, Quantization
from loadstone_gguf.blocks import BLOCK_TYPES

_USUAL = {"q8_0": Type.Q8_0, "q4_k_m": Type.Q4_K, "q5_k_m": Type.Q5_K, "q6_k": Type.Q6_K}
# For rows that are not made of whole blocks of 256.
_FALLBACKS = {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}
# What transformers' classes call each projection. One that is fused with the values counts as them.
_ROLES = {
    "value": r"v_proj|qkv_proj|kv_b_proj|query_key_value|c_attn|Wqkv|W_pack|wqkv|qkv|value|v",
    "key": r"k_proj",
    "output": r"o_proj",
    "down": r"down_proj|fc2|fc_out|dense_4h_to_h|mlp\.c_proj|w2|DenseReluDense\.wo",
}
_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def choose_encoding(scheme: str, param: Param, options: Quantization) -> Encoding | Dense:
    if options.group_size is not None:
        raise OptionError(f"{scheme} has llama.cpp's own groups. Leave group_size out.")
    kind, columns = _mixed_type(_USUAL[scheme], param), param.shape[param.column_dim]
    if columns % GGML_QUANT_SIZES[kind][0]:
        kind = _FALLBACKS.get(kind, kind)
    if columns % (size := GGML_QUANT_SIZES[kind][0]):
        return Dense(f"row is no multiple of {size}")
    return BLOCK_TYPES[kind].encoding


def _mixed_type(usual: Type, param: Param) -> Type:
    config = param.config
    is_falcon = getattr(config, "model_type", None) == "falcon"
    if param.is_head:
        return Type.Q8_0 if usual == Type.Q8_0 or is_falcon else Type.Q6_K
    role, (layer, layers) = _role(param.name), param.layer or (0, 0)
    # With eight experts, attention is a small part of the model.
    if any(getattr(config, key, None) == 8 for key in _EXPERT_COUNTS):
        if role in ("value", "key"):
            return Type.Q8_0
        if role == "output" and usual == Type.Q4_K:
            return Type.Q5_K
    if usual not in (Type.Q4_K, Type.Q5_K) or role not in ("value", "down") or not layers:
        return usual
    if role == "down" and is_falcon and usual == Type.Q4_K and layer >= layers // 16:
        return Type.Q5_K if _gets_more_bits(layer, layers) else usual
    if _gets_more_bits(layer, layers):
        return Type.Q6_K
    return Type.Q5_K if role == "value" and _is_70b(config, layers) else usual


def _role(name: str) -> str | None:
    found = (role for role, ends in _ROLES.items() if re.search(rf"\.({ends})(\.weight)?$", name))
    return next(found, None)


def _gets_more_bits(layer: int, layers: int) -> bool:
    """The first and the last eighth of the layers do, and every third one between them."""
    first, last = layers // 8, 7 * layers // 8
    return layer not in range(first, last) or layer in range(first + 2, last, 3)


def _is_70b(config: Any, layers: int) -> bool:
    """llama.cpp knows a model of this size by its family and its depth."""
    family = getattr(config, "model_type", None)
    if family in ("llama", "mistral"):
        return layers == 80 and config.num_key_value_heads != config.num_attention_heads
    return layers == 80 and family in ("qwen2", "olmo")
