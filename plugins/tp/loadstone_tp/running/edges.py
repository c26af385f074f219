"""The hooks at the edges of modules."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from loadstone_tp.arguments import argument_names, map_arguments
from loadstone_tp.running.collectives import Ranks, enter, gather, leave, scatter
from loadstone_tp.running.stepping import realign_randomness
from loadstone_tp.split import even_edges


def sum_gradients_of(module: nn.Module, arguments: Collection[str], ranks: Ranks) -> None:
    map_arguments(module, dict.fromkeys(arguments, lambda whole: enter(whole, ranks)))


def sum_gradient_of_output(module: nn.Module, ranks: Ranks) -> None:
    module.register_forward_hook(lambda _, __, whole: enter(whole, ranks))


def sum_outputs(
    module: nn.Module,
    places: Collection[int | None],
    ranks: Ranks,
    random: bool = False,
    uneven: bool = False,
) -> None:
    def hook(module: nn.Module, _: Any, output: Any) -> Any:
        # Dropout may be turned on after the trace. That chance is not worth a break in a graph.
        if module.training and (random or (uneven and not torch.compiler.is_compiling())):
            realign_randomness(ranks.device)
        if isinstance(output, torch.Tensor):
            return leave(output, ranks)
        summed = [leave(each, ranks) if at in places else each for at, each in enumerate(output)]
        return type(output)(summed)

    # First, so that a hook of the user's, or one that records hidden states, sees the sum.
    module.register_forward_hook(hook, prepend=True)


def gather_outputs(module: nn.Module, sizes: Sequence[int], ranks: Ranks) -> None:
    sum_gradients_of(module, [_first_argument(module)], ranks)
    module.register_forward_hook(lambda _, __, part: gather(part, ranks, sizes), prepend=True)


def share_columns(module: nn.Linear, ranks: Ranks) -> None:
    """A whole layer's outputs are computed in parts, unless its weight may get a gradient."""

    def forward(input: torch.Tensor) -> torch.Tensor:
        weight, bias = module._parameters.get("weight"), module.bias
        if weight is None or torch.is_grad_enabled():  # A low-bit layer has no such parameter.
            return type(module).forward(module, input)
        edges = even_edges(len(weight), ranks.size)
        own = slice(edges[ranks.rank], edges[ranks.rank + 1])
        part = F.linear(input, weight[own], None if bias is None else bias[own])
        return ranks.joined(part, [stop - start for start, stop in itertools.pairwise(edges)])

    vars(module)["forward"] = forward


def scatter_inputs(module: nn.Module, sizes: Sequence[int], ranks: Ranks) -> None:
    map_arguments(module, {_first_argument(module): lambda whole: scatter(whole, ranks, sizes)})
    sum_outputs(module, [None], ranks)


def _first_argument(module: nn.Module) -> str:
    return argument_names(module)[0]


def look_up_own_tokens(module: nn.Embedding, sizes: Sequence[int], ranks: Ranks) -> None:
    """Each rank looks up the tokens that it holds, and has zeros for the others."""
    start, count, total = sum(sizes[: ranks.rank]), sizes[ranks.rank], sum(sizes)
    name, forward = _first_argument(module), module.forward

    def look_up(*args: Any, **kwargs: Any) -> torch.Tensor:
        ids = args[0] if args else kwargs.pop(name)
        # An id outside the vocabulary stays outside the table, and fails as in one process.
        foreign = ((ids < start) | (ids >= start + count)) & (ids >= 0) & (ids < total)
        # Only for this call: an adapter reads the padding token from here, for its whole table.
        padding = module.padding_idx
        place = -1 if padding is None else padding - start
        module.padding_idx = place if 0 <= place < count else None
        try:
            rows = forward((ids - start).masked_fill(foreign, 0), *args[1:], **kwargs)
        finally:
            module.padding_idx = padding
        return leave(rows.masked_fill(foreign.unsqueeze(-1), 0), ranks)

    vars(module)["forward"] = look_up
