"""Refusals of the changes and calls with which a sharded model would be silently wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache, GenerationConfig, MaxTimeCriteria

from loadstone import LoadstoneError, OptionError

_ADVICE = (
    "Change the model before it is split: for an adapter pass lora= to load, and for anything else "
    "call loadstone.distribute on the finished model."
)


class ModificationGuard:
    """Refuses new `layers`, which own sharded weights, and new parameters in them or in `blocks`.

    Another strategy may swap parameters while it computes, so beside one only layers are checked.
    """

    def __init__(
        self,
        root: nn.Module,
        layers: Collection[nn.Module],
        blocks: Collection[nn.Module],
        other_strategy: bool,
    ):
        self._root, self._blocks, self._other_strategy = root, [*layers, *blocks], other_strategy
        self._children = [
            (parent, name, child)
            for parent in root.modules()
            for name, child in parent.named_children()
            if child in layers
        ]
        self._modules = set(root.modules())
        self._slots = {(module, name) for module in self._modules for name in module._parameters}
        #: Splits the adapters among any new modules.
        self.adopt: Callable[[], None] = lambda: None
        self._known: Any = WeakIdKeyDictionary()
        if not other_strategy:  # A weak reference would keep `to` from swapping a DTensor.
            self.accept(list(root.parameters()))

    def accept(self, parameters: Collection[nn.Parameter]) -> None:
        self._known.update((each, True) for each in parameters)

    def accept_adapter(self, layer: Any, matrices: Collection[nn.Module]) -> None:
        """A LoRA `layer` may now stand in its base layer's place."""
        base = layer.get_base_layer()
        for index, (parent, name, child) in enumerate(self._children):
            if child is base and parent._modules.get(name) is layer:
                self._children[index] = parent, name, cast(nn.Module, layer)
        self._modules.update(layer.modules())
        self._slots.update((matrix, name) for matrix in matrices for name in matrix._parameters)
        if not self._other_strategy:
            self.accept([each for matrix in matrices for each in matrix.parameters()])

    def check_layers(self) -> None:
        for parent, name, child in self._children:
            if (now := parent._modules.get(name)) is child:
                continue
            # A wrapper with no weights of its own, as for checkpointing, changes no result.
            if now is None or set(now.parameters()) != set(child.parameters()):
                raise LoadstoneError(
                    f"{type(parent).__name__}.{name} was replaced after tensor parallel had split "
                    f"it, and the new layer knows nothing of the other ranks. {_ADVICE}"
                )

    def check_slots(self) -> None:
        """Keep a data-parallel strategy from adopting what would get a partial gradient."""
        for module in {each for block in self._blocks for each in block.modules()}:
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad and (module, name) not in self._slots:
                    raise LoadstoneError(
                        f"{type(module).__name__}.{name} was added after tensor parallel had split "
                        f"its block, so its gradient would miss the other ranks' parts. {_ADVICE}"
                    )

    def check(self) -> list[nn.Parameter]:
        """Return the new replicated parameters, such as a task head's, for the ranks to compare."""
        if not self._modules.issuperset(modules := list(self._root.modules())):
            self.adopt()
            self._modules.update(modules)
        self.check_layers()
        if self._other_strategy:
            return []
        parameters = self._root.named_parameters()
        new = {each: name for name, each in parameters if each not in self._known}
        inside = {each for block in self._blocks for each in block.parameters()} if new else set()
        for parameter, name in new.items():
            if parameter in inside and parameter.requires_grad and torch.is_grad_enabled():
                raise LoadstoneError(
                    f"{name} was added or replaced after tensor parallel had split its block, so "
                    f"its gradient would miss the other ranks' parts. {_ADVICE} To load values, "
                    "leave out assign=True."
                )
        return [each for each in new if each not in inside and not isinstance(each, DTensor)]


class CacheGuard:
    """Refuses a trainable cache, as in prefix tuning, whose gradient nothing would all-reduce."""

    def __init__(self) -> None:
        self._made_by_model: Any = WeakIdKeyDictionary()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def accept(self, output: Any) -> None:
        if isinstance(output, Mapping | tuple):
            values = output.values() if isinstance(output, Mapping) else output
            self._made_by_model.update((each, True) for each in values if isinstance(each, Cache))

    def check(self, cache: Any) -> None:
        if not isinstance(cache, Cache) or cache in self._made_by_model:
            return
        layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", ())
        states = (each for layer in layers for each in vars(layer).values())
        if any(torch.is_tensor(each) and each.requires_grad for each in states):
            raise LoadstoneError(
                "This cache takes a gradient, and the split model did not make it, so each rank "
                f"would compute only a part of that gradient. {_ADVICE}"
            )


def refuse_resizing(model: Any, vocab_size: int) -> None:
    """Scripts often resize the embeddings to the size that they have, which stays allowed."""

    @functools.wraps(model.resize_token_embeddings)
    def resize(new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> Any:
        multiple = (args[0] if args else kwargs.get("pad_to_multiple_of")) or 1
        if -(-(new_num_tokens or vocab_size) // multiple) * multiple != vocab_size:
            raise LoadstoneError(
                f"The {vocab_size} embeddings of a tensor-parallel model cannot be resized. Resize "
                "the whole model, and then call loadstone.distribute on it."
            )
        return model.get_input_embeddings()

    vars(model)["resize_token_embeddings"] = resize


def check_generate_options(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Refuse the options of `generate` with which the ranks would get different results."""
    given = [*args, *kwargs.values()]
    configs: list[Any] = [each for each in given if isinstance(each, GenerationConfig)]
    configs.append(getattr(model, "generation_config", None))

    def option(name: str) -> Any:
        values = (getattr(config, name, None) for config in configs)
        return kwargs.get(name, next((value for value in values if value is not None), None))

    criteria = (each for value in given if isinstance(value, list) for each in value)
    if option("max_time") is not None or any(isinstance(c, MaxTimeCriteria) for c in criteria):
        raise OptionError(
            "With max_time, ranks would stop at different tokens. Use max_new_tokens."
        )
    if option("return_token_timestamps"):
        raise OptionError(
            "return_token_timestamps needs the attention of all heads, and each rank has only its "
            "own. Use return_timestamps, or load the model without tensor parallel."
        )
