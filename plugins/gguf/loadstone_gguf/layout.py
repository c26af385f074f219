"""llama.cpp's names and row order, turned into those of transformers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from loadstone import CheckpointError, Layout, Step, StepContext

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]

_INTERLEAVED = ("llama", "mistral", "mixtral", "smollm3")
_MODEL_TYPES = (*_INTERLEAVED, "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")

_GLOBAL = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_PER_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_STACKED = {
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
}
# These tensors go into the config's rope_parameters instead.
_ROPE = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d{1,6})\.weight")
_QUERY_OR_KEY = re.compile(r"blk\.\d+\.attn_([qk])\.(weight|bias)")


def _join_experts(tensors: Tensors, context: StepContext) -> Tensors:
    """Early Mixtral files have a tensor for each expert, and later ones a stack."""
    import torch

    result = dict(tensors)
    by_projection: dict[str, dict[int, torch.Tensor]] = defaultdict(dict)
    for name in tensors:
        if match := _ONE_EXPERT.fullmatch(name):
            by_projection[match[1]][int(match[2])] = result.pop(name)
    for stem, experts in by_projection.items():
        parts = [
            _check_expert(experts.get(n), experts.get(0), f"{stem}.{n}", context)
            for n in range(len(experts))
        ]
        result[f"{stem}_exps.weight"] = torch.stack(parts)
    for name in [name for name in result if name.endswith(".ffn_gate_exps.weight")]:
        gate, other = result.pop(name), name.replace("_gate_", "_up_")
        up = _check_expert(result.pop(other, None), gate, other.removesuffix(".weight"), context)
        result[name.replace("_gate_", "_gate_up_")] = torch.cat([gate, up], -2)
    return result


def _check_expert(
    tensor: torch.Tensor | None, first: torch.Tensor | None, stem: str, context: StepContext
) -> torch.Tensor:
    where = context.checkpoint.name
    if tensor is None or first is None:
        raise CheckpointError(f"{where} lacks {stem}.weight.")
    if tensor.shape != first.shape or tensor.ndim < 2:
        raise CheckpointError(
            f"{where}: {stem}.weight has shape {list(tensor.shape)}, which does not fit the other "
            f"experts' {list(first.shape)}."
        )
    return tensor


def _split_rotary_pairs(tensors: Tensors, context: StepContext) -> Tensors:
    """Within a head, llama.cpp rotates neighbouring rows, and transformers the two halves."""
    import torch

    config, result = context.config, dict(tensors)
    assert config is not None
    heads = {"q": config.num_attention_heads, "k": config.num_key_value_heads}
    for name, tensor in tensors.items():
        match = _QUERY_OR_KEY.fullmatch(name)
        # The core reports a shape that does not fit.
        if match and not len(tensor) % (2 * heads[match[1]]):
            rows = torch.arange(len(tensor), device="cpu").view(heads[match[1]], -1, 2)
            result[name] = tensor.index_select(0, rows.mT.flatten())
    return result


def _rename(tensors: Tensors, context: StepContext) -> Tensors:
    result = {}
    for name, tensor in tensors.items():
        if name.endswith(".scale"):
            raise CheckpointError(
                f"{context.checkpoint.name} scales whole tensors by others, such as {name}, which "
                "is not supported. Use a file of another quantization."
            )
        if name.endswith(".ffn_gate_inp_shexp.weight") and tensor.ndim == 1:
            tensor = tensor[None]
        if name not in _ROPE:
            result[_convert_name(name)] = tensor
    return result


def _convert_name(name: str) -> str:
    """An unknown name is kept, for the core to report."""
    layer = _LAYER.fullmatch(name)
    if layer and layer[2] in _STACKED:
        return f"model.layers.{layer[1]}.{_STACKED[layer[2]]}"
    module, _, attribute = (layer[2] if layer else name).rpartition(".")
    prefix, modules = (f"model.layers.{layer[1]}.", _PER_LAYER) if layer else ("", _GLOBAL)
    return f"{prefix}{modules[module]}.{attribute}" if module in modules else name


LAYOUT = Layout(
    "gguf",
    detect=lambda tensors: "token_embd.weight" in tensors or "blk.0.attn_q.weight" in tensors,
    steps=[
        Step("gguf-join-experts", _join_experts, architectures=_MODEL_TYPES),
        Step("gguf-split-rotary-pairs", _split_rotary_pairs, architectures=_INTERLEAVED),
        Step("gguf-rename", _rename, architectures=_MODEL_TYPES),
    ],
)
