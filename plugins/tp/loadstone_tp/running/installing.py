"""Making a model compute with its split."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

from loadstone import Param, holding
from loadstone_tp.inference.examples import outermost
from loadstone_tp.inference.vocabulary import vocabulary_of
from loadstone_tp.running import edges
from loadstone_tp.running.alterations import Alterations, OwnCaches, refuse_resizing
from loadstone_tp.running.collectives import Ranks
from loadstone_tp.running.gradients import Hook, Part, always, completing
from loadstone_tp.running.loss import causal_loss
from loadstone_tp.running.stepping import Stepper
from loadstone_tp.split import Held, Split, cut_tables, set_sizes

_HOOKED, _RANKS = "_tensor_parallel_hooked", "_tensor_parallel_ranks"


class Installer:
    """Made while the modules still have the names that the split knows them by."""

    def __init__(self, model: nn.Module, params: Mapping[str, Param], split: Split):
        self._split, self._params = split, params
        self._modules: dict[str, Any] = dict(model.named_modules())
        self._root = outermost(model)
        # The trace has seen the prefix of a PeftModel that had one, and has allowed for it.
        self._caches = None if hasattr(model, "prompt_encoder") else OwnCaches()
        self._layers = {params[name].module for name in (*split.held, *split.summed)}
        edged = *split.entries, *split.exits, *split.gathers, *split.scatters, *split.embeddings
        self._blocks = {self._modules[name] for name in edged}
        self._vocabularies = [
            (module, params[name].shape[0])
            for module in model.modules()
            for name in vocabulary_of(module, params)[:1]
            if split.whole_head or any(each in split.held for each in vocabulary_of(module, params))
        ]

    def _sizes(self, weight: str) -> list[int]:
        held = self._split.held[weight]
        return [held.size(rank) for rank in range(len(held.ranks))]

    def before_loading(self, ranks: Ranks) -> None:
        self._ranks, split, modules = ranks, self._split, self._modules
        for name, sizes in split.attributes.items():
            set_sizes(modules[name], sizes, ranks.rank)
        for name, tables in split.tables.items():
            cut_tables(modules[name], tables, ranks.rank)
        for name, arguments in split.entries.items():
            if arguments:
                edges.sum_gradients_of(modules[name], arguments, ranks)
        for name in split.gates:
            edges.sum_gradient_of_output(modules[name], ranks)
        for name, places in split.exits.items():
            edges.sum_outputs(
                modules[name], places, ranks, name in split.random, name in split.uneven
            )
        for name, weight in split.gathers.items():
            edges.gather_outputs(modules[name], self._sizes(weight), ranks)
        for name, weight in split.scatters.items():
            edges.scatter_inputs(modules[name], self._sizes(weight), ranks)
        for name, weight in split.embeddings.items():
            edges.look_up_own_tokens(modules[name], self._sizes(weight), ranks)
        head = modules.get(split.whole_head) if split.whole_head else None
        if head is not None and type(head).forward is nn.Linear.forward:
            edges.share_columns(head, ranks)
            vars(head)[_RANKS] = ranks
        if split.head is not None and self._has_causal_loss():
            self._root.loss_function = causal_loss(self._sizes(split.gathers[split.head]), ranks)
        self._stepper = Stepper(self._root, ranks, self._caches)
        # Hooks are closures, which a copy would share with its original. `ranks` refuses copies.
        for module in (self._root, *self._layers, *self._blocks):
            vars(module)[_RANKS] = ranks
        for module, tokens in self._vocabularies:
            refuse_resizing(module, tokens)

    def _has_causal_loss(self) -> bool:
        # Asking a model that has no loss type for its function would log a warning.
        return bool(getattr(self._root, "loss_type", None)) and (
            self._root.loss_function is ForCausalLMLoss
        )

    def after_loading(self, swaps: bool) -> None:
        split = self._split
        for name in sorted({*split.held, *split.summed}):
            param, held = self._params[name], split.held.get(name)
            tensor = param.module._parameters.get(param.attribute)
            if tensor is None or not tensor.is_floating_point():
                continue  # A buffer, or a low-bit weight.
            if hook := completing(held, self._ranks):
                _hook_gradient(param, hook)
            if held is not None:
                part = Part(self._ranks, self._counted(param, held))
                always(tensor.register_post_accumulate_grad_hook, tensor, part.mark)
        self._stepper.alterations = Alterations(self._root, self._layers, self._blocks, swaps)

    def _counted(self, param: Param, held: Held) -> torch.Tensor | None:
        if held.holders.max() == 1:
            return None
        first = torch.from_numpy(held.counted_by(self._ranks.rank))
        pieces = holding(param.module, param.attribute).pieces
        if not pieces:
            return None
        flags = torch.cat([first[whole.slices[held.dim]] for _, whole in pieces])
        return flags.view(-1, *[1] * (len(param.shape) - 1 - held.dim))


def _hook_gradient(param: Param, hook: Hook) -> None:
    """FSDP shows a module another tensor while it computes, and that one gets the gradient."""

    def ensure(module: nn.Module, *_: object) -> None:
        tensor = module._parameters[param.attribute]
        if tensor is not None and not hasattr(tensor, "to_local") and _HOOKED not in vars(tensor):
            vars(tensor)[_HOOKED] = True
            always(tensor.register_hook, tensor, hook)

    ensure(param.module)
    if hasattr(param.module._parameters[param.attribute], "to_local"):
        param.module.register_forward_pre_hook(torch.compiler.disable(ensure))
