"""The layout of Meta's Llama releases, which Mistral's consolidated files share."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from loadstone import CheckpointError, Layout, Step, StepContext, hookimpl
from loadstone.builtin.meta.params import derive_config

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]

_ARCHITECTURES = ("llama", "mistral", "ministral", "mixtral")

_OUTSIDE_LAYERS = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
}
_IN_LAYERS = {
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
    "feed_forward.gate": "block_sparse_moe.gate",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_LAYER = re.compile(r"(layers\.\d+)\.(.+)")
_QUERY = re.compile(r"layers\.\d+\.attention\.wq\.weight")
_ROTATED = re.compile(r"model\.layers\.\d+\.self_attn\.[qk]_proj\.(weight|bias)")


@hookimpl
def adapt_state_dict() -> Layout:
    steps = [
        Step("meta-names", _rename, stage="rank", architectures=_ARCHITECTURES),
        Step("meta-rope", _reorder_rotary_rows, architectures=_ARCHITECTURES),
    ]
    return Layout("meta", detect=_detect, steps=steps, derive_config=derive_config)


def _detect(tensors: Tensors) -> bool:
    return any(_QUERY.fullmatch(name) for name in tensors)


def _convert_name(name: str) -> str:
    module, _, leaf = name.rpartition(".")
    if module in _OUTSIDE_LAYERS:
        return f"{_OUTSIDE_LAYERS[module]}.{leaf}"
    if match := _LAYER.fullmatch(module):
        layer, part = match.groups()
        if part in _IN_LAYERS:
            return f"model.{layer}.{_IN_LAYERS[part]}.{leaf}"
        if part.startswith("feed_forward.experts."):
            return f"model.{layer}.block_sparse_moe{part.removeprefix('feed_forward')}.{leaf}"
    return name


def _rename(tensors: Tensors, context: StepContext) -> Tensors:
    where = context.checkpoint.name
    if not _detect(tensors):
        raise CheckpointError(
            f"{where} is not in the layout 'meta': it has no layers.0.attention.wq.weight. "
            "Leave layout= out to have it detected."
        )
    _refuse_fp8(tensors, where)
    old_names: dict[str, str] = {}
    for name in tensors:
        if old_names.setdefault(new := _convert_name(name), name) != name:
            raise CheckpointError(f"{where} has both {old_names[new]} and {name}. Keep only one.")
    return {new: tensors[old] for new, old in old_names.items() if not old.endswith("rope.freqs")}


def _refuse_fp8(tensors: Tensors, where: str) -> None:
    """Meta keeps the scales in other files, so nothing among the tensors shows them missing."""
    for name, tensor in tensors.items():
        if name.endswith("weight") and str(tensor.dtype).startswith("torch.float8"):
            raise CheckpointError(
                f"{name} of {where} is FP8, and the layout 'meta' does not read its scales, such "
                "as those in fp8_scales_N.pt. Load the BF16 release, with quantize= if need be."
            )


def _reorder_rotary_rows(tensors: Tensors, context: StepContext) -> Tensors:
    """Meta rotates neighbouring rows of a head together, and transformers its two halves."""
    config = context.config
    assert config is not None
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    result = dict(tensors)
    for name, tensor in tensors.items():
        if _ROTATED.fullmatch(name):
            if size % 2 or not tensor.ndim or len(tensor) % size:
                raise CheckpointError(
                    f"{name} of {context.checkpoint.name} has shape {list(tensor.shape)}, which is "
                    f"not whole heads of {size} rows. Check the config."
                )
            pairs = tensor.reshape(len(tensor) // size, size // 2, 2, *tensor.shape[1:])
            result[name] = pairs.transpose(1, 2).reshape(tensor.shape)
    return result
