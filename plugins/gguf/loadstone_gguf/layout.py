"""llama.cpp's names and row order, turned into those of transformers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from loadstone import CheckpointError, Layout, Step, StepContext
from loadstone_gguf.names import FAMILIES, translate

if TYPE_CHECKING:
    import torch

    Tensors = Mapping[str, torch.Tensor]

# These tensors go into the config's rope_parameters instead.
_ROPE = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d{1,6})\.weight")
_FUSED = re.compile(r"blk\.\d+\.attn_qkv\.(weight|bias)")
QUERY_OR_KEY = re.compile(r"blk\.\d+\.attn_([qk])\.(weight|bias)")


def _drop_input_scales(tensors: Tensors, context: StepContext) -> Tensors:
    """A file that was converted from NVFP4 has the scales of its activations too."""
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(".input_scale")}
    if len(kept) < len(tensors):
        context.notes.append(
            "The checkpoint has scales for quantized activations, which are not used: activations "
            "stay in floating point."
        )
    return kept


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


def _split_qkv(tensors: Tensors, context: StepContext) -> Tensors:
    """A fused tensor has all the rows of q, then those of k, then those of v."""
    config, result, where = context.config, dict(tensors), context.checkpoint.name
    assert config is not None
    heads = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
    for name in filter(_FUSED.fullmatch, tensors):
        size, rest = divmod(len(tensors[name]), sum(heads))
        if rest:
            raise CheckpointError(
                f"{where}: {name} has {len(tensors[name]):,} rows, which do not fit {heads[0]} "
                f"heads with {heads[1]} for keys and as many for values."
            )
        parts = result.pop(name).split([count * size for count in heads])
        for letter, part in zip("qkv", parts, strict=True):
            if (own := name.replace("qkv", letter)) in tensors:
                raise CheckpointError(f"{where} is damaged: it has both {name} and {own}.")
            result[own] = part
    return result


def _join_qkv(tensors: Tensors, context: StepContext) -> Tensors:
    """Phi-3 has one layer for all three. The core reports the tensors that this leaves apart."""
    import torch

    result = dict(tensors)
    for name in [name for name in tensors if name.endswith(".attn_q.weight")]:
        *names, fused = (name.replace("_q.", f"_{part}.") for part in ("q", "k", "v", "qkv"))
        if fused in tensors:
            raise CheckpointError(
                f"{context.checkpoint.name} is damaged: it has both {fused} and {name}."
            )
        if all(n in tensors and tensors[n].shape[1:] == tensors[name].shape[1:] for n in names):
            result[fused] = torch.cat([result.pop(each) for each in names])
    return result


def _shift_norms(tensors: Tensors, context: StepContext) -> Tensors:
    """Gemma's norms multiply by ``1 + weight``, and llama.cpp stores that sum."""
    return {
        name: tensor.float() - 1 if name.endswith("norm.weight") else tensor
        for name, tensor in tensors.items()
    }


def _split_rotary_pairs(tensors: Tensors, context: StepContext) -> Tensors:
    """Within a head, llama.cpp rotates neighbouring rows, and transformers the two halves."""
    import torch

    config, result = context.config, dict(tensors)
    assert config is not None
    heads = {"q": config.num_attention_heads, "k": config.num_key_value_heads}
    for name, tensor in tensors.items():
        match = QUERY_OR_KEY.fullmatch(name)
        # The core reports a shape that does not fit.
        if match and not len(tensor) % (2 * heads[match[1]]):
            rows = torch.arange(len(tensor), device="cpu").view(heads[match[1]], -1, 2)
            result[name] = tensor.index_select(0, rows.mT.flatten())
    return result


def _rename(tensors: Tensors, context: StepContext) -> Tensors:
    assert context.config is not None
    names, result = FAMILIES[context.config.model_type].names, {}
    for name, tensor in tensors.items():
        if name.endswith(".scale"):
            raise CheckpointError(
                f"{context.checkpoint.name} scales whole tensors by others, such as {name}, which "
                "is supported only for NVFP4. Use a file of another quantization."
            )
        if name.endswith(".ffn_gate_inp_shexp.weight") and tensor.ndim == 1:
            tensor = tensor[None]
        if name not in _ROPE:
            result[translate(name, names)] = tensor
    return result


_ALL = tuple(FAMILIES)
_JOINED = [kind for kind, family in FAMILIES.items() if "blk.{}.attn_qkv" in family.names]
_INTERLEAVED = [kind for kind, family in FAMILIES.items() if family.interleaved]
_SHIFTED = [kind for kind, family in FAMILIES.items() if family.norms_plus_one]

DROP_INPUT_SCALES = Step("gguf-drop-input-scales", _drop_input_scales, stage="decode")
LAYOUT = Layout(
    "gguf",
    detect=lambda tensors: "token_embd.weight" in tensors or "blk.0.attn_q.weight" in tensors,
    steps=[
        Step("gguf-join-experts", _join_experts, architectures=_ALL),
        Step("gguf-split-qkv", _split_qkv, architectures=[k for k in _ALL if k not in _JOINED]),
        Step("gguf-join-qkv", _join_qkv, architectures=_JOINED),
        Step("gguf-split-rotary-pairs", _split_rotary_pairs, architectures=_INTERLEAVED),
        Step("gguf-shift-norms", _shift_norms, architectures=_SHIFTED),
        Step("gguf-rename", _rename, architectures=_ALL),
    ],
)
