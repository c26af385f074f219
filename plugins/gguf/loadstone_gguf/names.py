"""The families of models, and what llama.cpp and transformers call their tensors.

Within a family no two names have the same translation, so the table can be read both ways.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk.{}.attn_norm": "model.layers.{}.input_layernorm",
    "blk.{}.attn_q": "model.layers.{}.self_attn.q_proj",
    "blk.{}.attn_k": "model.layers.{}.self_attn.k_proj",
    "blk.{}.attn_v": "model.layers.{}.self_attn.v_proj",
    "blk.{}.attn_output": "model.layers.{}.self_attn.o_proj",
    "blk.{}.attn_q_norm": "model.layers.{}.self_attn.q_norm",
    "blk.{}.attn_k_norm": "model.layers.{}.self_attn.k_norm",
    "blk.{}.ffn_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_gate": "model.layers.{}.mlp.gate_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.up_proj",
    "blk.{}.ffn_down": "model.layers.{}.mlp.down_proj",
}
_EXPERTS = _LLAMA | {
    "blk.{}.ffn_gate_inp": "model.layers.{}.mlp.gate",
    "blk.{}.ffn_gate_up_exps.weight": "model.layers.{}.mlp.experts.gate_up_proj",
    "blk.{}.ffn_down_exps.weight": "model.layers.{}.mlp.experts.down_proj",
    "blk.{}.ffn_gate_inp_shexp": "model.layers.{}.mlp.shared_expert_gate",
    "blk.{}.ffn_gate_shexp": "model.layers.{}.mlp.shared_expert.gate_proj",
    "blk.{}.ffn_up_shexp": "model.layers.{}.mlp.shared_expert.up_proj",
    "blk.{}.ffn_down_shexp": "model.layers.{}.mlp.shared_expert.down_proj",
}
_GEMMA2 = _LLAMA | {
    "blk.{}.post_attention_norm": "model.layers.{}.post_attention_layernorm",
    "blk.{}.ffn_norm": "model.layers.{}.pre_feedforward_layernorm",
    "blk.{}.post_ffw_norm": "model.layers.{}.post_feedforward_layernorm",
}
_PHI2 = _LLAMA | {
    "output_norm": "model.final_layernorm",
    "blk.{}.attn_output": "model.layers.{}.self_attn.dense",
    "blk.{}.ffn_up": "model.layers.{}.mlp.fc1",
    "blk.{}.ffn_down": "model.layers.{}.mlp.fc2",
}
_PHI3 = _LLAMA | {
    "blk.{}.attn_qkv": "model.layers.{}.self_attn.qkv_proj",
    "blk.{}.ffn_up": "model.layers.{}.mlp.gate_up_proj",
}


@dataclass(frozen=True)
class Family:
    """A model class of transformers, as llama.cpp stores it.

    Attributes:
        architecture: its ``general.architecture``.
        names: from llama.cpp's name to that of transformers, with ``{}`` for the layer. A name is
            a module's, which ``.weight`` or ``.bias`` follows, or a whole tensor's.
        interleaved: whether the two halves of each head's q and k rows alternate in the file.
        norms_plus_one: whether the file has ``1 + weight`` for each norm.
    """

    architecture: str
    model_class: str
    names: Mapping[str, str] = field(repr=False)
    interleaved: bool = False
    norms_plus_one: bool = False


#: By ``model_type``. Of several with one architecture, the metadata decides.
FAMILIES = {
    "llama": Family("llama", "LlamaForCausalLM", _LLAMA, interleaved=True),
    "mistral": Family("llama", "MistralForCausalLM", _LLAMA, interleaved=True),
    "mixtral": Family("llama", "MixtralForCausalLM", _EXPERTS, interleaved=True),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM", _LLAMA),
    "qwen2_moe": Family("qwen2moe", "Qwen2MoeForCausalLM", _EXPERTS),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM", _LLAMA),
    "qwen3_moe": Family("qwen3moe", "Qwen3MoeForCausalLM", _EXPERTS),
    "smollm3": Family("smollm3", "SmolLM3ForCausalLM", _LLAMA, interleaved=True),
    "gemma": Family("gemma", "GemmaForCausalLM", _LLAMA, norms_plus_one=True),
    "gemma2": Family("gemma2", "Gemma2ForCausalLM", _GEMMA2, norms_plus_one=True),
    "gemma3_text": Family("gemma3", "Gemma3ForCausalLM", _GEMMA2, norms_plus_one=True),
    "phi": Family("phi2", "PhiForCausalLM", _PHI2),
    "phi3": Family("phi3", "Phi3ForCausalLM", _PHI3),
}


def translate(name: str, names: Mapping[str, str]) -> str:
    """A tensor's name by a family's table, or by its inverse. An unknown name is kept."""
    parts = name.split(".")
    layers = [part for part in parts if part.isdecimal()]
    pattern = ".".join("{}" if part.isdecimal() else part for part in parts)
    module, _, attribute = pattern.rpartition(".")
    if pattern in names and pattern.count("{}") == len(layers):
        return names[pattern].format(*layers)
    if module in names and pattern.count("{}") == len(layers) and attribute != "{}":
        return f"{names[module].format(*layers)}.{attribute}"
    return name
