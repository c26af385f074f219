"""The changes that make a model compute according to its `TPPlan`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from loadstone import Param, adopt_parameters, register_adopter
from loadstone_tp.hf_model import find_vocabulary_weights, has_causal_loss, unwrap
from loadstone_tp.plan import TPPlan, set_local_sizes, shard_arguments
from loadstone_tp.runtime import hooks
from loadstone_tp.runtime.collectives import TPGroup
from loadstone_tp.runtime.gradients import add_gradient_hooks
from loadstone_tp.runtime.guards import CacheGuard, ModificationGuard, refuse_resizing
from loadstone_tp.runtime.late_adapters import LateAdapters
from loadstone_tp.runtime.loss import make_causal_loss
from loadstone_tp.runtime.sync import CallSynchronizer

_GROUP = "_tensor_parallel_group"


class Parallelizer:
    """It must be made before other changes rename the modules that the plan names."""

    def __init__(
        self, model: nn.Module, params: Mapping[str, Param], plan: TPPlan, other_strategy: bool
    ):
        self._plan, self._params, self._other_strategy = plan, params, other_strategy
        self._modules: dict[str, Any] = dict(model.named_modules())
        self._root = unwrap(model)
        # If a PeftModel has a learned prefix, the trace has seen it and the plan allows for it.
        self._cache_guard = None if hasattr(model, "prompt_encoder") else CacheGuard()
        self._layers = {params[name].module for name in (*plan.shardings, *plan.partial_grads)}
        hooked = [*plan.partial_input_grads, *plan.partial_outputs]
        hooked += [*plan.gather_outputs, *plan.scatter_inputs, *plan.embeddings]
        self._blocks = {self._modules[name] for name in hooked}
        self._vocab_sizes = {}
        for module in model.modules():
            names = find_vocabulary_weights(module, params)
            if names and (plan.replicated_head or plan.shardings.keys() & names):
                self._vocab_sizes[module] = params[names[0]].shape[0]

    def add_hooks(self, tp: TPGroup) -> None:
        """Make the modules compute with their shards."""
        self._tp, plan, modules = tp, self._plan, self._modules
        for name, sizes in plan.local_sizes.items():
            set_local_sizes(modules[name], sizes, tp.rank)
        for name, per_head in plan.per_head_arguments.items():
            shard_arguments(modules[name], per_head, tp.rank)
        for name, arguments in plan.partial_input_grads.items():
            if arguments:
                hooks.reduce_input_grads(modules[name], arguments, tp)
        for name in plan.partial_output_grads:
            hooks.reduce_output_grad(modules[name], tp)
        for name, positions in plan.partial_outputs.items():
            random, uneven = name in plan.random, name in plan.uneven
            hooks.reduce_outputs(modules[name], positions, tp, random, uneven)
        for name, weight in plan.gather_outputs.items():
            hooks.make_column_parallel(modules[name], plan.shardings[weight].sizes, tp)
            if name == plan.loss_parallel_head and has_causal_loss(self._root):
                self._root.loss_function = make_causal_loss(plan.shardings[weight].sizes, tp)
        for name, weight in plan.scatter_inputs.items():
            hooks.make_row_parallel(modules[name], plan.shardings[weight].sizes, tp)
        for name, weight in plan.embeddings.items():
            hooks.make_vocab_parallel(modules[name], plan.shardings[weight].sizes, tp)
        head = modules[plan.replicated_head] if plan.replicated_head else None
        if head is not None and type(head).forward is nn.Linear.forward:
            hooks.divide_head_compute(head, tp)
            vars(head)[_GROUP] = tp

    def before_loading(self, tp: TPGroup) -> None:
        self.add_hooks(tp)
        self._synchronizer = CallSynchronizer(self._root, tp, self._cache_guard)
        # A copy would share these closures with its original, so `tp` refuses to be copied.
        for module in (self._root, *self._layers, *self._blocks):
            vars(module)[_GROUP] = tp
        for module, vocab_size in self._vocab_sizes.items():
            refuse_resizing(module, vocab_size)

    def after_loading(self) -> None:
        for name in sorted({*self._plan.shardings, *self._plan.partial_grads}):
            add_gradient_hooks(self._params[name], self._plan.shardings.get(name), self._tp)
        guard = ModificationGuard(self._root, self._layers, self._blocks, self._other_strategy)
        self._synchronizer.modification_guard = guard
        late = LateAdapters(self._root, self._modules, self._params, self._plan, self._tp, guard)
        register_adopter(self._modules[""], lambda _: late.split(), "tensor_parallel")
        register_adopter(self._modules[""], lambda _: late.hook_gradients(), "loaded")
        guard.adopt = functools.partial(adopt_parameters, self._modules[""], may_replace=False)
