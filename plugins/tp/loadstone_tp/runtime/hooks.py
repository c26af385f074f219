"""The hooks that communicate at the boundaries of modules."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from loadstone_tp.arguments import argument_names, map_arguments
from loadstone_tp.plan import split_evenly
from loadstone_tp.runtime.collectives import (
    TPGroup,
    copy_to_tp,
    gather_from_tp,
    reduce_from_tp,
    scatter_to_tp,
)
from loadstone_tp.runtime.sync import realign_rng


def reduce_input_grads(module: nn.Module, arguments: Collection[str], tp: TPGroup) -> None:
    map_arguments(module, dict.fromkeys(arguments, lambda full: copy_to_tp(full, tp)))


def reduce_output_grad(module: nn.Module, tp: TPGroup) -> None:
    module.register_forward_hook(lambda _, __, full: copy_to_tp(full, tp))


def reduce_outputs(
    module: nn.Module,
    positions: Collection[int | None],
    tp: TPGroup,
    random: bool = False,
    uneven: bool = False,
) -> None:
    def hook(module: nn.Module, _: Any, output: Any) -> Any:
        # Dropout may be turned on after the trace, but that chance is not worth a graph break.
        if module.training and (random or (uneven and not torch.compiler.is_compiling())):
            realign_rng(tp.device)
        if isinstance(output, torch.Tensor):
            return reduce_from_tp(output, tp)
        reduced = [reduce_from_tp(t, tp) if i in positions else t for i, t in enumerate(output)]
        return type(output)(reduced)

    # This hook runs first, so that others, such as those that record hidden states, see the sum.
    module.register_forward_hook(hook, prepend=True)


def make_column_parallel(module: nn.Module, sizes: Sequence[int], tp: TPGroup) -> None:
    reduce_input_grads(module, argument_names(module)[:1], tp)
    module.register_forward_hook(lambda _, __, t: gather_from_tp(t, tp, sizes), prepend=True)


def make_row_parallel(module: nn.Module, sizes: Sequence[int], tp: TPGroup) -> None:
    map_arguments(module, {argument_names(module)[0]: lambda t: scatter_to_tp(t, tp, sizes)})
    reduce_outputs(module, [None], tp)


def make_vocab_parallel(module: nn.Embedding, sizes: Sequence[int], tp: TPGroup) -> None:
    """Each rank looks up the tokens that it holds, and has zeros for the others."""
    start, count, total = sum(sizes[: tp.rank]), sizes[tp.rank], sum(sizes)
    name, forward = argument_names(module)[0], module.forward

    def look_up(*args: Any, **kwargs: Any) -> torch.Tensor:
        ids = args[0] if args else kwargs.pop(name)
        # An id outside the vocabulary stays outside the table, and fails as in one process.
        remote = ((ids < start) | (ids >= start + count)) & (ids >= 0) & (ids < total)
        # The padding index is local only during this call, since an adapter reads the global one.
        padding = module.padding_idx
        local_padding = -1 if padding is None else padding - start
        module.padding_idx = local_padding if 0 <= local_padding < count else None
        try:
            rows = forward((ids - start).masked_fill(remote, 0), *args[1:], **kwargs)
        finally:
            module.padding_idx = padding
        return reduce_from_tp(rows.masked_fill(remote.unsqueeze(-1), 0), tp)

    vars(module)["forward"] = look_up


def divide_head_compute(head: nn.Linear, tp: TPGroup) -> None:
    """Without gradients, each rank computes only its shard of a replicated LM head's logits."""

    def forward(input: torch.Tensor) -> torch.Tensor:
        weight, bias = head._parameters.get("weight"), head.bias
        if weight is None or torch.is_grad_enabled():  # A low-bit layer has no such parameter.
            return type(head).forward(head, input)
        bounds = split_evenly(len(weight), tp.size)
        local = slice(*bounds[tp.rank])
        logits = F.linear(input, weight[local], None if bias is None else bias[local])
        return tp.all_gather(logits, [stop - start for start, stop in bounds])

    vars(head)["forward"] = forward
