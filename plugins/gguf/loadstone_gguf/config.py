"""A transformers config and generation config, from a GGUF header.

Sizes come from tensors where they can: older files leave some keys out, or give the wrong one.
"""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from gguf import ExpertGatingFuncType, GGMLQuantizationType, Keys

from loadstone import CheckpointError
from loadstone_gguf.families import FIELDS
from loadstone_gguf.header import Header
from loadstone_gguf.metadata import Metadata
from loadstone_gguf.names import FAMILIES
from loadstone_gguf.rope import OLD_FACTOR, YARN_KEYS, rope_parameters
from loadstone_gguf.tokenizer import special_ids, stop_ids

_DTYPES = {GGMLQuantizationType.F32: "float32", GGMLQuantizationType.F16: "float16"}
_ADAPTER_HINT = " For lora=, use the peft adapter that it was made from."
SAMPLING = {
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
}
# These keys repeat what tensors or other keys say, or do not change what the model computes.
_INFORMATIVE = (
    Keys.LLM.VOCAB_SIZE,
    Keys.LLM.FEED_FORWARD_LENGTH,
    Keys.LLM.EXPERT_FEED_FORWARD_LENGTH,
    Keys.LLM.EXPERT_SHARED_FEED_FORWARD_LENGTH,
    Keys.LLM.TENSOR_DATA_LAYOUT,
    Keys.LLM.POOLING_TYPE,
    Keys.Attention.LAYERNORM_EPS,
    Keys.Attention.LAYERNORM_RMS_EPS,
    Keys.Rope.SCALING_FINETUNED,
    OLD_FACTOR,
    *YARN_KEYS,
)
# With these values, a setting that a class lacks is turned off.
_NEUTRAL = {
    Keys.LLM.EXPERT_COUNT: (0,),
    Keys.LLM.EXPERT_USED_COUNT: (0,),
    Keys.LLM.EXPERT_GROUP_COUNT: (0, 1),
    Keys.LLM.EXPERT_GROUP_USED_COUNT: (0, 1),
    Keys.LLM.EXPERT_WEIGHTS_SCALE: (0, 1),
    Keys.LLM.EXPERT_GATING_FUNC: (ExpertGatingFuncType.SOFTMAX,),
    Keys.LLM.NEXTN_PREDICT_LAYERS: (0,),
    Keys.LLM.ATTN_LOGIT_SOFTCAPPING: (0,),
    Keys.LLM.FINAL_LOGIT_SOFTCAPPING: (0,),
    Keys.Attention.CAUSAL: (True,),
    Keys.Attention.SLIDING_WINDOW: (0,),
    Keys.Attention.MAX_ALIBI_BIAS: (0,),
    Keys.Attention.CLAMP_KQV: (0,),
}


def model_config(header: Header) -> dict[str, Any]:
    metadata = header.metadata
    model_type = _choose_model_type(metadata)
    vocabulary, width = header.matrix_shape("token_embd.weight")
    metadata.expect(Keys.LLM.EMBEDDING_LENGTH, width)
    config = {
        "model_type": model_type,
        "architectures": [FAMILIES[model_type].model_class],
        "dtype": _choose_dtype(header, model_type),
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": _count_layers(header),
        "max_position_embeddings": metadata.positive(Keys.LLM.CONTEXT_LENGTH, int),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        **_attention_fields(header, width, model_type),
        **_token_id_fields(metadata, vocabulary),
    }
    for read_fields in FIELDS[model_type]:
        config |= read_fields(header, config)
    _refuse_other_settings(metadata)
    return config


def _refuse_other_settings(metadata: Metadata) -> None:
    """A key of the architecture that no field was made from would be lost without a word."""
    prefix = metadata.expand_key("{arch}.")
    known = metadata.asked | set(map(metadata.expand_key, _INFORMATIVE))
    for key, value in metadata.values.items():
        is_unread = key.startswith(prefix) and key not in known
        if is_unread and value not in _NEUTRAL.get("{arch}." + key.removeprefix(prefix), ()):
            raise metadata.invalid_error(key)


def _choose_model_type(metadata: Metadata) -> str:
    kind = metadata.get(Keys.General.TYPE, str) or "model"
    if kind != "model":
        hint = _ADAPTER_HINT if kind == "adapter" else ""
        raise CheckpointError(f"{metadata.where} is a GGUF {kind!r:.80} file, not a model.{hint}")
    architecture = metadata.get(Keys.General.ARCHITECTURE, str)
    types = [name for name, family in FAMILIES.items() if family.architecture == architecture]
    if not types:
        known = dict.fromkeys(family.architecture for family in FAMILIES.values())
        raise CheckpointError(
            f"{metadata.where} has the architecture {architecture!r:.80}, and only these are read "
            f"from GGUF: {', '.join(known)}. Load the original model instead."
        )
    if architecture != "llama":
        return types[0]
    # llama.cpp calls Mistral and Mixtral "llama". Without a window, Mistral computes as Llama does.
    if metadata.get(Keys.LLM.EXPERT_COUNT, int):
        return "mixtral"
    return "mistral" if metadata.get(Keys.Attention.SLIDING_WINDOW, int) else "llama"


def _choose_dtype(header: Header, model_type: str) -> str:
    """Quantized files get bfloat16, which the int4 kernels take, and which cannot overflow."""
    values: Counter[GGMLQuantizationType] = Counter()
    for info in header.tensors.values():
        values[info.kind] += math.prod(info.shape)
    dtype = _DTYPES.get(values.most_common(1)[0][0], "bfloat16")
    # Gemma 3's activations pass the range of float16. llama.cpp keeps them in float32.
    return "bfloat16" if (model_type, dtype) == ("gemma3_text", "float16") else dtype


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


def _attention_fields(header: Header, width: int, model_type: str) -> dict[str, Any]:
    metadata = header.metadata
    heads = metadata.positive(Keys.Attention.HEAD_COUNT, int)
    size = metadata.positive(Keys.Attention.KEY_LENGTH, int, width // heads or 1)
    kv_heads = metadata.positive(Keys.Attention.HEAD_COUNT_KV, int, heads)
    name, stored_heads = "blk.0.attn_q.weight", heads
    if "blk.0.attn_qkv.weight" in header.tensors:
        name, stored_heads = "blk.0.attn_qkv.weight", heads + 2 * kv_heads
    rows = header.matrix_shape(name)[0]
    if stored_heads * size != rows or heads % kv_heads or size % 2:
        raise CheckpointError(
            f"{metadata.where} is damaged: {heads:,} heads of size {size:,}, with {kv_heads:,} for "
            f"keys, do not fit the {rows:,} rows of {name}."
        )
    # These classes have one size for keys and values, and only Phi rotates less than all of it.
    metadata.expect(Keys.Attention.VALUE_LENGTH, size)
    rotated = metadata.positive(Keys.Rope.DIMENSION_COUNT, int, size)
    is_phi = model_type in ("phi", "phi3")
    if rotated % 2 or rotated > size or (rotated < size and not is_phi):
        raise metadata.invalid_error(Keys.Rope.DIMENSION_COUNT)
    rope = rope_parameters(header, rotated, only_longrope=model_type == "phi3")
    if is_phi:
        # transformers rounds the product down, so the quotient must not fall short.
        share = rotated / size
        rope["partial_rotary_factor"] = (
            math.nextafter(share, 1) if share * size < rotated else share
        )
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": size,
        "rope_parameters": rope,
    }


def _token_id_fields(metadata: Metadata, vocabulary: int | None = None) -> dict[str, Any]:
    ids = special_ids(metadata, vocabulary)
    return {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}


def generation_config(metadata: Metadata) -> dict[str, Any]:
    fields = _token_id_fields(metadata) | {"eos_token_id": stop_ids(metadata) or None}
    sampling = {field: metadata.get(key, float) for field, key in SAMPLING.items()}
    sampling["top_k"] = metadata.get(Keys.General.SAMPLING_TOP_K, int)
    # To llama.cpp, zero or less turns a setting off, and as the temperature, all sampling.
    chosen = {field: value for field, value in sampling.items() if value and value > 0}
    if chosen and (sampling["temperature"] is None or "temperature" in chosen):
        fields |= {"do_sample": True, **chosen}
    if (penalty := metadata.get(Keys.General.SAMPLING_PENALTY_REPEAT, float) or 0) > 0:
        fields["repetition_penalty"] = penalty
    return {field: value for field, value in fields.items() if value is not None}
