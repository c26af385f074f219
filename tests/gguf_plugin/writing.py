"""GGUF files written by the gguf library, the way llama.cpp's converter arranges them."""

import json

import gguf
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from tests.models import randomised

SIZES = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4}
#: For each family of transformers, its architecture in llama.cpp and its own settings.
FAMILIES = {
    "Llama": ("llama", {}),
    "Mistral": ("llama", {"sliding_window": 4}),
    "Mixtral": ("llama", {"num_local_experts": 4}),
    "SmolLM3": ("smollm3", {"num_hidden_layers": 4}),
    "Qwen2": ("qwen2", {}),
    "Qwen3": ("qwen3", {"head_dim": 128}),
    "Qwen2Moe": ("qwen2moe", {**_EXPERTS, "shared_expert_intermediate_size": 64}),
    "Qwen3Moe": ("qwen3moe", {**_EXPERTS, "head_dim": 32, "norm_topk_prob": True}),
    "Gemma": ("gemma", {"head_dim": 32}),
    "Gemma2": ("gemma2", _GEMMA),
    "Gemma3": ("gemma3", {**_GEMMA, "num_hidden_layers": 6}),
    "Phi": ("phi2", {}),
    "Phi3": ("phi3", {"sliding_window": 4}),
}


def original(family="Llama", **overrides):
    kind = getattr(transformers, f"{family}ForCausalLM")
    torch.manual_seed(0)
    model = randomised(kind(kind.config_class(**{**SIZES, **FAMILIES[family][1], **overrides})))
    for name, parameter in model.named_parameters():
        if family.startswith("Gemma") and name.endswith("norm.weight"):
            # The file has 1 + weight, from which only such weights come back exactly.
            parameter.data = parameter.data + 1 - 1
    return model


def _architecture(model):
    return FAMILIES[type(model).__name__.removesuffix("ForCausalLM")][0]


def tensors_of(model):
    config, architecture = model.config, _architecture(model)
    known = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    tensors = {}
    for name, tensor in model.named_parameters():
        tensor, layer = tensor.detach().float(), ".".join(name.split(".")[2:3])
        if architecture in ("llama", "smollm3") and ("q_proj" in name or "k_proj" in name):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            halves = tensor.reshape(heads, 2, -1, *tensor.shape[1:])
            tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), tensor.chunk(2, 1), strict=True):
                tensors[f"blk.{layer}.ffn_{part}_exps.weight"] = half
        elif name.endswith("experts.down_proj"):
            tensors[f"blk.{layer}.ffn_down_exps.weight"] = tensor
        elif name.endswith("shared_expert_gate.weight"):
            tensors[f"blk.{layer}.ffn_gate_inp_shexp.weight"] = tensor[0]
        else:
            tensors[names.get_name(name, (".weight", ".bias"))] = tensor
    return {name: tensor.contiguous().numpy() for name, tensor in tensors.items()}


def _keys_of(config, architecture):
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    keys = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.layer_norm_epsilon": getattr(config, "layer_norm_eps", None),
        "attention.sliding_window": getattr(config, "sliding_window", None) or None,
        "rope.dimension_count": int(size * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
        "expert_count": getattr(config, "num_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
        "expert_shared_feed_forward_length": getattr(
            config, "shared_expert_intermediate_size", None
        ),
    }
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def vocabulary_of(tokenizer, pre, size=0):
    """The keys for a byte-level ``tokenizers`` tokenizer, padded to a model's `size`."""
    tokens = [tokenizer.id_to_token(at) for at in range(tokenizer.get_vocab_size())]
    kinds = [TokenType.NORMAL] * len(tokens) + [TokenType.UNUSED] * (size - len(tokens))
    tokens += [f"[PAD{at}]" for at in range(len(tokens), size)]
    for at, added in tokenizer.get_added_tokens_decoder().items():
        kinds[at] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": list(map(int, kinds)),
        "tokenizer.ggml.merges": [" ".join(merge) for merge in merges],
    }


def write(path, model, kind=Type.F32, keys=None, tensors=None, **options):
    """Matrices become `kind`. `keys` and `tensors` replace the model's, and None removes one.
    A tensor may be given as its bytes and their type."""
    architecture = _architecture(model)
    keys = {"general.name": "tiny", **_keys_of(model.config, architecture), **(keys or {})}
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture", architecture), **options)
    if alignment := keys.pop("general.alignment", None):
        writer.add_custom_alignment(alignment)
    for key, value in keys.items():
        if type(value) is int and value >= 0 and not key.endswith("top_k"):
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (tensors_of(model) | (tensors or {})).items():
        if isinstance(values, tuple):
            writer.add_tensor(name, values[0], raw_dtype=values[1])
        elif values is not None:
            own = kind if values.ndim > 1 and "gate_inp" not in name else Type.F32
            writer.add_tensor(name, gguf.quantize(values, own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def by_transformers(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype=torch.float32, **options
    )
