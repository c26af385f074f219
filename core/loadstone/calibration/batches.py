"""Calibration data, in whatever form it was given, as batches that a model takes."""

from __future__ import annotations

import inspect
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedModel

from loadstone.base.errors import LoadstoneError, OptionError
from loadstone.calibration.items import read_items
from loadstone.planning.calibration import BATCH_TOKENS, window_length

# Windows are drawn from this many times the tokens that are needed, so that they vary.
_SURPLUS = 8
_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True)
class Batch:
    """The arguments of one forward pass."""

    keywords: Mapping[str, Any] = field(default_factory=dict)
    positional: tuple[Any, ...] = ()

    @classmethod
    def of_ids(cls, ids: torch.Tensor) -> Batch:
        return cls({"input_ids": ids})

    @property
    def ids(self) -> torch.Tensor | None:
        ids: torch.Tensor | None = self.keywords.get("input_ids")
        return ids

    @property
    def _first(self) -> torch.Tensor:
        given = (self.ids, *self.positional, *self.keywords.values())
        return next(each for each in given if isinstance(each, torch.Tensor))

    def tokens(self, window: int) -> int:
        """A vector of features counts as one token, and an image or a sound as one window."""
        first = self._first
        if not first.is_floating_point():
            return first.numel()
        return len(first) * (1 if self.positional and first.ndim == 2 else window)

    def split(self, window: int, limit: int) -> Iterator[Batch]:
        """Parts of about `limit` tokens, if every tensor has one entry for each row."""
        rows, arguments = len(self._first), (self.keywords, self.positional)
        if not rows or any(getattr(t, "shape", ())[:1] != (rows,) for t in tree_leaves(arguments)):
            yield self
            return
        step = max(1, limit * rows // max(1, self.tokens(window)))
        for start in range(0, rows, step):
            cut = operator.itemgetter(slice(start, start + step))
            yield Batch(*tree_map_only(torch.Tensor, cut, arguments))


def run_batch(model: nn.Module, batch: Batch) -> Any:
    device = next(model.parameters()).device

    def place(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, _float_dtype(model) if tensor.is_floating_point() else None)

    positional, keywords = tree_map_only(
        torch.Tensor, place, (batch.positional, {**batch.keywords})
    )
    accepted = inspect.signature(model.forward).parameters
    if "use_cache" in accepted:
        keywords["use_cache"] = False
    if list(keywords) == ["input_ids"] and not {"input_ids", "kwargs"} & accepted.keys():
        positional, keywords = (keywords["input_ids"],), {}
    try:
        return model(*positional, **keywords)
    except LoadstoneError:
        raise
    except Exception as error:
        raise OptionError(
            f"{type(model).__name__} does not run on the data, whose batches have "
            f"{', '.join(batch.keywords) or 'no keywords'}: {type(error).__name__}: {error}"
        ) from error


def _float_dtype(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


def make_batches(
    data: object, model: nn.Module, tokenizer: Callable[[], Any], tokens: int, seed: int | None
) -> list[Batch]:
    """About `tokens` tokens of the data. Text is joined, and cut into windows of equal length.

    With a `seed` the windows are drawn at random, and with None they are the first ones.
    """
    length, wanted = window_length(model), tokens * (1 if seed is None else _SURPLUS)
    batches: list[Batch] = []
    stream: list[int] = []
    count = 0
    for item in read_items(data, tokenizer, wanted * _CHARACTERS_PER_TOKEN):
        if isinstance(item, list):
            stream += item
        else:
            whole = Batch(item) if isinstance(item, dict) else Batch(positional=(item,))
            for batch in whole.split(length, min(tokens, BATCH_TOKENS)):
                if count < tokens:
                    batches.append(batch)
                    count += batch.tokens(length)
        if count >= tokens or len(stream) >= wanted:
            break
    batches = _merge_small(batches, length)
    length = min(length, tokens)
    windows = [stream[at : at + length] for at in range(0, len(stream), length)]
    if len(windows) * length > tokens + length and len(windows[-1]) < length:
        windows.pop()
    if seed is not None:
        random.Random(seed).shuffle(windows)
    batches += batch_windows(windows[: -(-max(0, tokens - count) // length)])
    if not batches:
        raise OptionError("The data is empty. An iterator gives its items only once.")
    for batch in batches:
        _check_ids(batch, model)
    return batches


def _merge_small(batches: list[Batch], window: int) -> list[Batch]:
    """Each batch takes a thread, and a DataLoader may give thousands of a few vectors each."""
    merged: list[Batch] = []
    for batch in batches:
        pair = [each.positional[0] for each in (*merged[-1:], batch) if each.positional]
        fits = len(pair) == 2 and merged[-1].tokens(window) + batch.tokens(window) <= BATCH_TOKENS
        if fits and pair[0].shape[1:] == pair[1].shape[1:]:
            merged[-1] = Batch(positional=(torch.cat(pair),))
        else:
            merged.append(batch)
    return merged


def batch_windows(windows: Iterable[list[int]]) -> list[Batch]:
    """Windows of one length go together, so that no padding counts as data."""
    by_length: dict[int, list[list[int]]] = {}
    for window in windows:
        by_length.setdefault(len(window), []).append(window)
    return [
        Batch.of_ids(ids)
        for length, equal in by_length.items()
        for ids in torch.tensor(equal, device="cpu").split(max(1, BATCH_TOKENS // length))
    ]


def _check_ids(batch: Batch, model: nn.Module) -> None:
    if batch.ids is None or not isinstance(model, PreTrainedModel):
        return
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    if model.main_input_name != "input_ids" and len(batch.keywords) == 1:
        raise OptionError(
            f"{type(model).__name__} takes {model.main_input_name}, not text. Give batches that "
            "its processor made."
        )
    is_text_only = len(batch.keywords) == 1
    if size and is_text_only and not 0 <= int(batch.ids.min()) <= int(batch.ids.max()) < size:
        raise OptionError(f"The data has token ids outside the model's vocabulary of {size:,}.")
