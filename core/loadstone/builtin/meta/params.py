"""A transformers config from ``params.json`` and the shapes of the tensors."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from loadstone import CheckpointError, LoadstoneWarning, StepContext

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]

_CLASSES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
}
_COUNTS = (
    *("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "sliding_window"),
    *("max_seq_len", "max_position_embeddings"),
)
_NUMBERS = ("norm_eps", "rope_theta", "rope_scale_factor", "rope_scaling_factor")
_FLAGS = ("use_scaled_rope", "tied_embeddings")
_EXPERTS = ("num_experts", "num_experts_per_tok")
# The tensors' shapes give the first four. The rest do not change what a loaded model computes.
_IGNORED = (
    *("vocab_size", "hidden_dim", "multiple_of", "ffn_dim_multiplier"),
    *("max_batch_size", "model_parallel_size", "dropout"),
)

_LLAMA_3_VOCABULARY = 128256
_MISTRAL_3_VOCABULARY = 32768
# Llama 1 and 2 and Mistral, Code Llama, Mistral 0.3, and Mistral's Tekken.
_VOCABULARIES_WITH_EOS_2 = (32000, 32016, 32768, 131072)
# By width and depth: Llama 3.2 1B and 3B, which also tie their heads, then 3.1 and 3.3.
_LLAMA_3_2 = ((2048, 16), (3072, 28))
_LLAMA_3_1 = ((4096, 32), (8192, 80), (16384, 126))
_ROPE_FACTORS = dict.fromkeys(_LLAMA_3_2, 32.0) | dict.fromkeys(_LLAMA_3_1, 8.0)


def derive_config(tensors: Tensors, context: StepContext) -> dict[str, Any] | None:
    params = context.checkpoint.json("params.json")
    if params is None:
        return None
    where = f"params.json of {context.checkpoint.name}"
    params = {key: value for key, value in params.items() if value is not None}
    if params.get("model_type") == "transformer":  # Mistral writes this for all but Mamba.
        del params["model_type"]
    _check_params(params, where)
    family = _infer_model_type(params, context, where)
    sizes = _infer_sizes(params, tensors, context, where)
    vocabulary = sizes["vocab_size"]
    size = (params["dim"], params["n_layers"]) if vocabulary == _LLAMA_3_VOCABULARY else None
    is_3_2 = size in _LLAMA_3_2 and params.get("use_scaled_rope", False)
    config: dict[str, Any] = {
        "model_type": family,
        "architectures": [_CLASSES[family]],
        "hidden_act": "silu",
        **sizes,
        "rms_norm_eps": float(params["norm_eps"]),
        "tie_word_embeddings": params.get("tied_embeddings", is_3_2),
        "max_position_embeddings": _infer_max_length(params, family, vocabulary),
    }
    if family == "llama":
        config["attention_bias"] = "layers.0.attention.wq.bias" in tensors
        config["mlp_bias"] = "layers.0.feed_forward.w1.bias" in tensors
    else:
        config["sliding_window"] = params.get("sliding_window")
    if "moe" in params:
        config["num_local_experts"] = params["moe"]["num_experts"]
        config["num_experts_per_tok"] = params["moe"]["num_experts_per_tok"]
    rope = _infer_rope(params, vocabulary, size, context.overrides, where)
    return config | rope | _infer_special_tokens(params, vocabulary, context)


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value < 1 << 31


def _check_params(params: Mapping[str, Any], where: str) -> None:
    known = {*_COUNTS, *_NUMBERS, *_FLAGS, *_IGNORED, "moe"}
    if unknown := [key for key in params if key not in known]:
        raise CheckpointError(
            f"{where} has {', '.join(unknown[:8])}, which the layout 'meta' does not know and "
            "which may change what the model computes. Pass config= with a whole config, its id "
            "or a path."
        )
    if absent := [key for key in ("dim", "n_layers", "n_heads", "norm_eps") if key not in params]:
        raise CheckpointError(
            f"{where} lacks {', '.join(absent)}. Add it, or pass a whole config=."
        )
    for key, value in params.items():
        if key in _COUNTS and not _is_count(value):
            expected = "a whole number above zero"
        elif key in _NUMBERS and not (type(value) in (int, float) and 0 < value < 1e30):
            expected = "a number above zero"
        elif key in _FLAGS and not isinstance(value, bool):
            expected = "true or false"
        elif key == "moe" and not (
            isinstance(value, dict)
            and sorted(value) == sorted(_EXPERTS)
            and all(map(_is_count, value.values()))
        ):
            expected = f"just {' and '.join(_EXPERTS)}"
        else:
            continue
        raise CheckpointError(
            f"{where} gives {key} as {value!r}, and the layout 'meta' reads {expected}. "
            "Correct it, or pass a whole config=."
        )


def _is_mistral(params: Mapping[str, Any]) -> bool:
    """Mistral states the MLP's width, and Meta the rule that it follows."""
    return "sliding_window" in params or ("hidden_dim" in params and "multiple_of" not in params)


def _infer_model_type(params: Mapping[str, Any], context: StepContext, where: str) -> str:
    """Without a window or experts, Llama and Mistral compute the same."""
    if "moe" in params:
        possible = ["mixtral"]
    elif "sliding_window" in params:
        possible = ["mistral"]
    else:
        possible = ["mistral", "llama"] if _is_mistral(params) else ["llama", "mistral"]
    family: str = context.overrides.get("model_type", possible[0])
    if family not in possible:
        raise CheckpointError(f"{where} describes a {possible[0]!r} model, not a {family!r} one.")
    return family


def _infer_sizes(
    params: Mapping[str, Any], tensors: Tensors, context: StepContext, where: str
) -> dict[str, int]:
    def shape(name: str) -> tuple[int, ...]:
        if name not in tensors or tensors[name].ndim != 2:
            raise CheckpointError(f"{context.checkpoint.name} lacks the matrix {name}.")
        return tuple(tensors[name].shape)

    def total_rows(name: str) -> int:
        files = context.checkpoint.ranks if is_sharded else ()
        shards = [t for file in files for key, t in file.items() if f".{key}".endswith(f".{name}")]
        return sum(map(len, shards)) or shape(name)[0]

    dim, heads = params["dim"], params["n_heads"]
    head_dim = params.get("head_dim", dim // heads)
    query = "layers.0.attention.wq.weight"
    is_sharded = context.ranks > 1 and shape(query)[0] != heads * head_dim
    if (found := (total_rows(query), shape(query)[1])) != (heads * head_dim, dim):
        cause = "A rank's file is missing, or it" if found[0] < heads * head_dim else "It"
        raise CheckpointError(
            f"{where} calls for a {query} of shape {[heads * head_dim, dim]}, and the weights make "
            f"{list(found)}. {cause} is another model's params.json."
        )
    layers = {name.split(".")[1] for name in tensors if name.startswith("layers.")}
    if params["n_layers"] != len(layers) and "num_hidden_layers" not in context.overrides:
        raise CheckpointError(
            f"{where} gives {params['n_layers']} layers, and the weights have {len(layers)}."
        )
    experts = "layers.0.feed_forward.experts."
    if "moe" in params:
        shape(f"{experts}{params['moe']['num_experts'] - 1}.w1.weight")
    gate = f"{experts}0.w1.weight" if "moe" in params else "layers.0.feed_forward.w1.weight"
    # Llama 1 and 2 shard the embedding's columns, and Llama 3 its rows.
    vocabulary, width = shape("tok_embeddings.weight")
    if width == dim and vocabulary != params.get("vocab_size"):
        vocabulary = total_rows("tok_embeddings.weight")
    return {
        "vocab_size": vocabulary,
        "hidden_size": dim,
        "intermediate_size": total_rows(gate),
        "num_hidden_layers": params["n_layers"],
        "num_attention_heads": heads,
        "num_key_value_heads": params.get("n_kv_heads", heads),
        "head_dim": head_dim,
    }


def _is_early_release(params: Mapping[str, Any], vocabulary: int) -> bool:
    """Llama 1 and 2 and Mistral 0.1 leave out a theta of 10,000. Later code has other defaults."""
    if "use_scaled_rope" in params or "moe" in params:
        return False
    if _is_mistral(params):
        return "sliding_window" in params and vocabulary < _MISTRAL_3_VOCABULARY
    return vocabulary < _LLAMA_3_VOCABULARY


def _infer_rope(
    params: Mapping[str, Any],
    vocabulary: int,
    llama_3_size: tuple[int, int] | None,
    overrides: Mapping[str, Any],
    where: str,
) -> dict[str, Any]:
    theta = overrides.get("rope_theta", params.get("rope_theta"))
    if theta is None and _is_early_release(params, vocabulary):
        theta = 10000.0
    rope = {"rope_type": "default", "rope_theta": theta}
    if params.get("use_scaled_rope"):
        known = _ROPE_FACTORS.get(llama_3_size) if llama_3_size else None
        rope |= {
            "rope_type": "llama3",
            "factor": params.get("rope_scale_factor", params.get("rope_scaling_factor", known)),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }
    given = overrides.get("rope_parameters") or overrides.get("rope_scaling")
    # An override replaces the whole dict, so one that gives a part would lose the rest.
    if isinstance(given, Mapping) and {"rope_type", "rope_theta"} <= given.keys():
        return {}
    if theta is None and not given:
        raise CheckpointError(
            f"{where} does not give rope_theta, and models like this one differ in it. "
            "Pass config={'rope_theta': ...}."
        )
    if given or None in rope.values():
        complete = repr(rope | (dict(given) if isinstance(given, Mapping) else {}))
        cause = (
            "config= gives only a part of the RoPE parameters."
            if given
            else f"{where} asks for scaled RoPE but not by what factor: it is 8 for Llama 3.1 and "
            "32 for Llama 3.2 1B and 3B, and this size is none of them."
        )
        raise CheckpointError(
            f"{cause} Pass config={{'rope_parameters': {complete.replace('None', '...')}}}."
        )
    # The core accepts an old spelling as an override only if the config uses it too.
    return {"rope_parameters": rope} | ({"rope_theta": theta} if "rope_theta" in overrides else {})


def _infer_max_length(params: Mapping[str, Any], family: str, vocabulary: int) -> int:
    """The length only advises `generate` and trainers, so a wrong guess changes no output."""
    if stated := params.get("max_position_embeddings", params.get("max_seq_len")):
        return int(stated)
    if params.get("use_scaled_rope"):
        return 131072
    if family != "llama":
        return 32768
    if vocabulary == _LLAMA_3_VOCABULARY:
        return 8192
    if params.get("rope_theta") == 1e6:
        return 16384  # Code Llama
    return 2048 if math.isclose(params["norm_eps"], 1e-6) else 4096


def _infer_special_tokens(
    params: Mapping[str, Any], vocabulary: int, context: StepContext
) -> dict[str, Any]:
    if vocabulary in _VOCABULARIES_WITH_EOS_2:
        return {"bos_token_id": 1, "eos_token_id": 2}
    if vocabulary == _LLAMA_3_VOCABULARY:
        # The ends of a text, of a tool call (since 3.1) and of a turn.
        ends = [128001, 128008, 128009] if params.get("use_scaled_rope") else [128001, 128009]
        return {"bos_token_id": 128000, "eos_token_id": ends}
    saved = context.checkpoint.json("generation_config.json") or {}
    if "eos_token_id" not in {*context.overrides, *saved}:
        warnings.warn(
            f"{context.checkpoint.name} has a vocabulary of {vocabulary:,} tokens, which is no "
            "known release's, so generate will not know where a text ends. "
            "Pass config={'bos_token_id': ..., 'eos_token_id': ...}.",
            LoadstoneWarning,
            stacklevel=2,
        )
    return {key: saved.get(key) for key in ("bos_token_id", "eos_token_id")}
