"""The layout of IBM's Foundation Model Stack. It is Meta's under other names, and chains to it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from loadstone import CheckpointError, Layout, Step, StepContext, hookimpl

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]

# Before version 1.3 there was no `base_model`, and the embedding and the head were `shared`.
_OUTSIDE_LAYERS = {
    "embedding": "tok_embeddings",
    "shared.emb": "tok_embeddings",
    "dec_norm": "norm",
    "head": "output",
    "shared.head": "output",
}
_IN_LAYERS = {
    "attn.query": "attention.wq",
    "attn.key": "attention.wk",
    "attn.value": "attention.wv",
    "attn.dense": "attention.wo",
    "ff_sub_layer.wg": "feed_forward.w1",
    "ff_sub_layer.w1": "feed_forward.w3",
    "ff_sub_layer.w2": "feed_forward.w2",
    "ln": "attention_norm",
    "ff_ln": "ffn_norm",
}
_LAYER = re.compile(r"(layers\.\d+)\.(.+)")
_MLP_OUTPUT = re.compile(r"(base_model\.)?layers\.\d+\.ff_sub_layer\.w2\.weight")


@hookimpl
def adapt_state_dict() -> Layout:
    steps = [
        # Each rank fused its own rows, so they are split before the shards are merged.
        Step("fms-unfuse", _unfuse, stage="rank", architectures="llama"),
        Step("fms-names", _rename, stage="rank", architectures="llama"),
    ]
    return Layout("fms", detect=_detect, steps=steps, then="meta")


def _detect(tensors: Tensors) -> bool:
    return any(_MLP_OUTPUT.fullmatch(name) for name in tensors)


def _unfuse(tensors: Tensors, context: StepContext) -> Tensors:
    where = context.checkpoint.name
    if not _detect(tensors):
        raise CheckpointError(
            f"{where} is not in the layout 'fms': it has no layers.0.ff_sub_layer.w2.weight. "
            "Leave layout= out to have it detected."
        )
    if context.ranks > 1:
        _check_tensor_parallel(tensors, context)
    result = dict(tensors)
    for name, tensor in tensors.items():
        rows = len(tensor) if tensor.ndim else 0
        if ".qkv_fused." in name:
            fused, sizes = "qkv_fused", _find_qkv_sizes(name, rows, context)
        elif ".wg1_fused." in name:
            fused, sizes = "wg1_fused", {"wg": rows // 2, "w1": rows - rows // 2}
        else:
            continue
        del result[name]
        for part, piece in zip(sizes, tensor.split(list(sizes.values())), strict=True):
            if (new := name.replace(fused, part)) in tensors:
                raise CheckpointError(f"{where} has both {name} and {new}. Keep only one.")
            result[new] = piece
    return result


def _check_tensor_parallel(tensors: Tensors, context: StepContext) -> None:
    """Unfusing an FSDP shard would give the right shapes, but the wrong rows."""
    assert context.config is not None
    for name, tensor in tensors.items():
        if _MLP_OUTPUT.fullmatch(name) and tensor.shape[:1] != (context.config.hidden_size,):
            raise CheckpointError(
                f"{name} has shape {list(tensor.shape)} in a file of {context.checkpoint.name}, "
                f"and tensor parallelism would leave it {context.config.hidden_size} rows. "
                "Check the config, or pass checkpoint_sharding='fsdp'."
            )


def _find_qkv_sizes(name: str, rows: int, context: StepContext) -> dict[str, int]:
    config = context.config
    assert config is not None
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = config.head_dim
    for ranks in (1, context.ranks):
        query, key = heads // ranks * head_dim, max(kv_heads // ranks, 1) * head_dim
        if rows == query + 2 * key and heads % ranks == 0:
            return {"query": query, "key": key, "value": key}
    raise CheckpointError(
        f"{name} of {context.checkpoint.name} has {rows} rows, which does not fit {heads} heads "
        f"and {kv_heads} KV heads of size {head_dim} in {context.ranks} file(s). "
        "Check the config, and that no rank's file is missing."
    )


def _convert_name(name: str) -> str:
    module, _, leaf = name.removeprefix("base_model.").rpartition(".")
    if module in _OUTSIDE_LAYERS:
        return f"{_OUTSIDE_LAYERS[module]}.{leaf}"
    # Before version 0.0.6 there was no `in_proj`.
    match = _LAYER.fullmatch(module.replace(".in_proj.", "."))
    if match and match[2] in _IN_LAYERS:
        return f"{match[1]}.{_IN_LAYERS[match[2]]}.{leaf}"
    return name


def _rename(tensors: Tensors, context: StepContext) -> Tensors:
    old_names: dict[str, str] = {}
    for name in tensors:
        if old_names.setdefault(new := _convert_name(name), name) != name:
            raise CheckpointError(
                f"{context.checkpoint.name} has both {old_names[new]} and {name}. Keep only one."
            )
    return {new: tensors[old] for new, old in old_names.items()}
