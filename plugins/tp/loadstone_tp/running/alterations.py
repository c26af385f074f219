"""What was done to a model after it was split, and would make it compute wrongly."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache

from loadstone import LoadstoneError

_ADVICE = (
    "Change the model before it is split: for an adapter pass lora= to load, and for anything else "
    "call loadstone.distribute on the finished model."
)


class Alterations:
    """`layers` have weights of which the ranks share the work, and `blocks` lie around them.

    With `swaps`, another strategy exchanges parameters while it computes, so new ones tell nothing.
    """

    def __init__(
        self,
        root: nn.Module,
        layers: Collection[nn.Module],
        blocks: Collection[nn.Module],
        swaps: bool,
    ):
        self._root, self._blocks = root, [*layers, *blocks]
        self._places = [
            (parent, name, child)
            for parent in root.modules()
            for name, child in parent.named_children()
            if child in layers
        ]
        self._swaps = swaps
        self._known: Any = WeakIdKeyDictionary()
        self.accept(list(root.parameters()))

    def accept(self, parameters: Collection[nn.Parameter]) -> None:
        if not self._swaps:  # A weak reference would keep `to` from swapping a DTensor.
            self._known.update((each, True) for each in parameters)

    def check(self) -> list[nn.Parameter]:
        """Returns the new whole parameters, such as a head's, which all ranks must have alike."""
        for parent, name, child in self._places:
            now = parent._modules.get(name)
            # A wrapper with no weights of its own, as for checkpointing, changes no result.
            if now is not child and (
                now is None or set(now.parameters()) != set(child.parameters())
            ):
                raise LoadstoneError(
                    f"{type(parent).__name__}.{name} was replaced after tensor parallel had split "
                    f"it, and the new layer knows nothing of the other ranks. {_ADVICE}"
                )
        parameters = () if self._swaps else self._root.named_parameters()
        new = {each: name for name, each in parameters if each not in self._known}
        inside = {each for block in self._blocks for each in block.parameters()} if new else set()
        for parameter, name in new.items():
            if parameter in inside and parameter.requires_grad and torch.is_grad_enabled():
                raise LoadstoneError(
                    f"{name} was added or replaced after tensor parallel had split its block, so "
                    f"its gradient would miss the other ranks' parts. {_ADVICE} To load values, "
                    "leave out assign=True."
                )
        return [each for each in new if each not in inside and not hasattr(each, "to_local")]


class OwnCaches:
    """A cache that trains, as in prefix tuning, gets only one rank's part of its gradient."""

    def __init__(self) -> None:
        self._filled: Any = WeakIdKeyDictionary()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def note(self, output: Any) -> None:
        values = output.values() if isinstance(output, Mapping) else output
        for each in values if isinstance(output, Mapping | tuple) else ():
            if isinstance(each, Cache):
                self._filled[each] = True

    def check(self, cache: Any) -> None:
        if not isinstance(cache, Cache) or cache in self._filled:
            return
        layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
        states = (each for layer in layers for each in vars(layer).values())
        if any(torch.is_tensor(each) and each.requires_grad for each in states):
            raise LoadstoneError(
                "This cache takes a gradient, and the split model did not make it, so each rank "
                f"would compute only a part of that gradient. {_ADVICE}"
            )


def refuse_resizing(model: Any, tokens: int) -> None:
    """Scripts often resize to the size that the model has, which stays harmless."""

    @functools.wraps(model.resize_token_embeddings)
    def resize(new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> Any:
        multiple = (args[0] if args else kwargs.get("pad_to_multiple_of")) or 1
        if -(-(new_num_tokens or tokens) // multiple) * multiple != tokens:
            raise LoadstoneError(
                f"The {tokens} embeddings of a tensor-parallel model cannot be resized. Resize "
                "the whole model, and then call loadstone.distribute on it."
            )
        return model.get_input_embeddings()

    vars(model)["resize_token_embeddings"] = resize
