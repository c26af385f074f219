"""Growing a model's vocabulary while it loads."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import nn
from transformers import PreTrainedConfig

from loadstone.base.errors import OptionError
from loadstone.lazy.computed import Mean
from loadstone.lazy.node import Node
from loadstone.lazy.tensor import lazy, node_of
from loadstone.model.slots import Slot, slots_of

Shapes = Mapping[str, tuple[int, ...]]

_TEXT_CONFIGS = ("text_config", "encoder", "decoder")


def count_tokens(config: PreTrainedConfig | None) -> int | None:
    text = None if config is None else config.get_text_config(decoder=True)
    count: int | None = getattr(text, "vocab_size", None)
    return count


def grown_config(config: PreTrainedConfig | None, tokens: int) -> PreTrainedConfig | None:
    """None if the model has room already, as many have for more tokens than their tokenizer."""
    before = count_tokens(config)
    if config is None or before is None:
        raise OptionError("vocab_size= needs a transformers model whose config has a vocab_size.")
    if tokens <= before:
        return None
    grown = copy.deepcopy(config)
    # Some configs repeat the size, for a decoder or for embeddings within the layers.
    for part in (grown, *(getattr(grown, key, None) for key in _TEXT_CONFIGS)):
        for key, value in dict(vars(part)).items() if isinstance(part, PreTrainedConfig) else ():
            if "vocab_size" in key and value == before:
                setattr(part, key, tokens)
    grown.get_text_config(decoder=True).vocab_size = tokens
    return grown


def shapes_of(model: nn.Module) -> Shapes:
    return {slot.name: tuple(slot.get().shape) for slot in slots_of(model)}


def grow_tensors(
    tensors: Mapping[str, torch.Tensor], before: Shapes, slots: Sequence[Slot]
) -> dict[str, torch.Tensor]:
    """The tensors that fitted the shapes `before`, and have now been extended to fit `slots`.

    A new token gets the mean of the old ones, as in transformers, so that it starts with a logit
    that is no higher than theirs. A buffer, such as BART's bias, gets zeros.
    """
    grown: dict[str, torch.Tensor] = {}
    shared: dict[Node, torch.Tensor] = {}
    for slot in slots:
        tensor, shape = tensors.get(slot.name), slot.get().shape
        if tensor is None or tensor.shape != before.get(slot.name) or tensor.shape == shape:
            continue
        dim, *others = (dim for dim, size in enumerate(shape) if size != tensor.shape[dim])
        if others:
            raise OptionError(f"vocab_size= cannot extend {slot.name} to {list(shape)}.")
        added = (*shape[:dim], shape[dim] - tensor.shape[dim], *shape[dim + 1 :])
        node, zero = node_of(tensor), torch.zeros((), dtype=tensor.dtype, device="cpu")
        fill = zero if slot.is_buffer else lazy(Mean(node, dim))
        grown[slot.name] = shared.setdefault(node, torch.cat([tensor, fill.expand(added)], dim))
    return grown
