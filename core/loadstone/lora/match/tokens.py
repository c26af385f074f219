"""peft's trainable tokens: rows of an embedding or a head that an adapter replaces."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import CheckpointError
from loadstone.lora.adapter import Adapter


def find_trainable_rows(adapter: Adapter, model: nn.Module) -> dict[str, list[int]]:
    """The rows that an adapter's ``trainable_token_indices`` names, by module."""
    indices: Any = getattr(adapter.config, "trainable_token_indices", None)
    if not indices:
        return {}
    if not isinstance(indices, Mapping):
        indices = {_find_input_embedding(model): indices}
    names = [name for name, _ in model.named_modules()]
    return {name: rows for key, rows in indices.items() for name in names if name.endswith(key)}


def find_read_embeddings(adapter: Adapter, model: nn.Module) -> set[str]:
    """The weights that peft copies rows of, or finds by their shape, so that they must be dense."""
    modules = set(find_trainable_rows(adapter, model))
    if adapter.config.is_prompt_learning:
        modules.add(_find_input_embedding(model))
    return {f"{name}.weight" for name in modules}


def find_tied_followers(adapter: Adapter, model: nn.Module) -> set[str]:
    """The modules tied to the input embedding, to which peft passes on its trained rows."""
    rows, source = find_trainable_rows(adapter, model), _find_input_embedding(model)
    if source not in rows:
        return set()
    return {
        n for n in _find_tied_modules(source, model) if rows.get(n, rows[source]) == rows[source]
    }


def splits_a_tie(adapter: Adapter, model: nn.Module, saved: Collection[str]) -> bool:
    """Whether a tied module other than the input embedding is among those with `saved` rows."""
    own = set(find_trainable_rows(adapter, model)).intersection(saved) - {
        _find_input_embedding(model)
    }
    return any(_find_tied_modules(name, model) for name in own)


def replace_rows(
    table: torch.Tensor, rows: torch.Tensor, tokens: Sequence[int], where: str
) -> torch.Tensor:
    """An embedding in which these tokens have their trained rows."""
    if rows.shape != (len(tokens), table.shape[1]) or not all(0 <= t < len(table) for t in tokens):
        raise CheckpointError(f"{where} does not fit its trainable_token_indices and the model.")
    order = torch.arange(len(table), device="cpu")
    order[list(tokens)] = torch.arange(len(table), len(table) + len(tokens), device="cpu")
    return torch.cat([table, rows])[order]


def _find_input_embedding(model: nn.Module) -> str:
    layer = None
    with suppress(NotImplementedError):  # A model of sound or images has none.
        layer = model.get_input_embeddings() if isinstance(model, PreTrainedModel) else None
    return next((name for name, each in model.named_modules() if each is layer), "embed_tokens")


def _find_tied_modules(module: str, model: nn.Module) -> set[str]:
    weights = {name: each._parameters.get("weight") for name, each in model.named_modules()}
    own = weights.pop(module, None)
    return {name for name, weight in weights.items() if own is not None and weight is own}
