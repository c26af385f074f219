"""The tables in which a model class lists tensors by name. Most are read as tests of a name."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from torch import nn
from transformers import PreTrainedModel

# Older checkpoints saved these buffers, which models now compute.
_LEGACY_BUFFERS = (
    r"rotary_emb\.inv_freq$",
    r"(^|\.)position_ids$",
    r"\.(attn|attention|crossattention)\.(masked_bias|causal_mask)$",
)


def _matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    compiled = [re.compile(pattern) for pattern in patterns]
    return lambda name: any(pattern.search(name) for pattern in compiled)


def _table(model: nn.Module, name: str) -> Collection[str]:
    return getattr(model, name, None) or ()


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> Callable[[str], bool]:
    if isinstance(model, PreTrainedModel):
        return _matcher(glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype))
    # diffusers has such a table too, whose entries match whole parts of a name.
    parts = _table(model, "_keep_in_fp32_modules") if dtype.itemsize < 4 else ()
    return _matcher(rf"(^|\.){re.escape(part)}(\.|$)" for part in parts)


def harmless_if_unused(model: nn.Module) -> Callable[[str], bool]:
    return _matcher([*_table(model, "_keys_to_ignore_on_load_unexpected"), *_LEGACY_BUFFERS])


def optional_in_checkpoints(model: nn.Module) -> Callable[[str], bool]:
    """Whether the class declares that checkpoints may lack a tensor."""
    unsaved = (f"^{re.escape(name)}$" for name in _table(model, "_keys_to_ignore_on_save"))
    return _matcher([*_table(model, "_keys_to_ignore_on_load_missing"), *unsaved])


def unread_in_inference(model: nn.Module) -> Callable[[str], bool]:
    """Stock checkpoints lack these: SpecAugment's mask, and a pooler that no decoder looks at."""
    if not isinstance(model, PreTrainedModel):
        return _matcher([])
    pooler = [r"^encoder\.pooler\."] if getattr(model.config, "is_encoder_decoder", False) else []
    masks = [] if "PreTraining" in type(model).__name__ else [r"(^|\.)masked_spec_embed$"]
    return _matcher([*pooler, *masks])


def is_never_saved(model: nn.Module, name: str) -> bool:
    """Whether the class computes a tensor, such as a table of positions, and leaves it out."""
    return name in _table(model, "_keys_to_ignore_on_save")


def rewritten_in_forward(model: nn.Module) -> Callable[[str], bool]:
    """RWKV rescales some of its weights in place whenever it switches to or from training."""
    rescales = any(hasattr(module, "_rescale_layers") for module in model.modules())
    return _matcher([r"\.(attention\.output|feed_forward\.value)\.weight$"] if rescales else [])


def tie_targets(model: nn.Module) -> Mapping[str, str]:
    """The names that the class itself ties, each with the name that it is tied to."""
    return getattr(model, "all_tied_weights_keys", None) or {}
