"""LoRA adapters that are added to a split model, and are then split as their base layers are.

A split ``nn.Linear`` still states its full sizes, so peft makes a full adapter, with the initial
values of one process.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers.pytorch_utils import Conv1D

import loadstone
from loadstone import LoadstoneError, Param, RankError, Region, Shard
from loadstone_tp.arguments import argument_names
from loadstone_tp.plan import ParamSharding, TPPlan
from loadstone_tp.runtime import hooks
from loadstone_tp.runtime.collectives import TPGroup
from loadstone_tp.runtime.gradients import add_gradient_hooks
from loadstone_tp.runtime.guards import ModificationGuard


@dataclasses.dataclass(frozen=True)
class _Adapter:
    """One adapter of one layer. `weight` is the plan's name for the weight of the base layer."""

    path: str
    name: str
    layer: Any
    weight: str | None

    @property
    def matrices(self) -> tuple[Any, Any]:
        return self.layer.lora_A[self.name], self.layer.lora_B[self.name]


class LateAdapters:
    """`modules` and `params` have the names that they had when the plan was made."""

    def __init__(
        self,
        root: nn.Module,
        modules: Mapping[str, nn.Module],
        params: Mapping[str, Param],
        plan: TPPlan,
        tp: TPGroup,
        guard: ModificationGuard,
    ):
        self._root, self._params, self._plan = root, params, plan
        self._tp, self._guard = tp, guard
        self._names = {module: name for name, module in modules.items()}
        self._weights = {p.module: name for name, p in params.items() if p.attribute == "weight"}
        self._known = set(root.modules())
        self._unhooked: list[tuple[Param, ParamSharding | None]] = []

    def split(self) -> None:
        adapters = list(self._find_new())
        for adapter in adapters:
            self._make_whole(adapter)
            self._check(adapter)
        if adapters:
            self._broadcast(adapters)
        for adapter in adapters:
            self._split(adapter)
            self._known.update(adapter.matrices)
            self._guard.accept_adapter(adapter.layer, adapter.matrices)
        self._guard.check_layers()
        self._guard.check_slots()

    def hook_gradients(self) -> None:
        """This comes last, because a data-parallel strategy may change the parameters' class."""
        while self._unhooked:
            add_gradient_hooks(*self._unhooked.pop(0), self._tp)

    def _find_new(self) -> Iterator[_Adapter]:
        for path, layer in self._root.named_modules():
            for name, down in getattr(layer._modules.get("lora_A"), "_modules", {}).items():
                if down not in self._known:
                    base = layer.get_base_layer()
                    yield _Adapter(path, name, layer, self._weights.get(base))

    def _make_whole(self, adapter: _Adapter) -> None:
        """peft takes a ``Conv1D``'s sizes from its shard, so such an adapter is drawn again."""
        layer, (down, up) = adapter.layer, adapter.matrices
        if adapter.weight not in self._plan.shardings or type(down) is not nn.Linear:
            return
        config = vars(self._root).get("peft_config", {}).get(adapter.name)
        init = getattr(config, "init_lora_weights", None)
        if not isinstance(layer.get_base_layer(), Conv1D) or init not in (True, "gaussian"):
            return
        inputs, outputs = self._params[adapter.weight].shape
        is_local = (down.weight.shape[1], up.weight.shape[0]) != (inputs, outputs)
        if is_local and not up.weight.any():
            down.weight.data = down.weight.new_empty(down.weight.shape[0], inputs)
            up.weight.data = up.weight.new_empty(outputs, up.weight.shape[1])
            layer.reset_lora_parameters(adapter.name, init)

    def _check(self, adapter: _Adapter) -> None:
        plan, base = self._plan, adapter.layer.get_base_layer()
        own = (name for name, param in self._params.items() if param.module is base)
        if not any(name in plan.shardings or name in plan.partial_grads for name in own):
            return
        down, up = adapter.matrices
        param = self._params.get(adapter.weight or "")
        if param is None or param.input_dim is None or len(param.shape) != 2:
            reason = "its layer is not a linear one"
        elif hasattr(adapter.layer, "parameter_name"):
            reason = "it targets a parameter"
        elif adapter.name in getattr(adapter.layer, "lora_variant", ()) or up.bias is not None:
            reason = "it is a variant of LoRA, or has a bias"
        elif (down.weight.shape[1], up.weight.shape[0]) != (
            param.shape[param.input_dim],
            param.shape[1 - param.input_dim],
        ):
            reason = "its initial values came from this rank's shard"
        else:
            return
        raise LoadstoneError(
            f"The adapter {adapter.name!r} of {adapter.path} cannot be added after tensor parallel "
            f"has split that layer, because {reason}. Pass it to load as lora=."
        )

    def _broadcast(self, adapters: list[_Adapter]) -> None:
        tp = self._tp
        tensors = [p for each in adapters for matrix in each.matrices for p in matrix.parameters()]
        layouts: list[str | None] = [None] * tp.size
        layout = [[each.path for each in adapters], [tensor.shape for tensor in tensors]]
        dist.all_gather_object(layouts, json.dumps(layout), tp.group)
        if len(set(layouts)) > 1:
            raise RankError("The ranks of a tensor-parallel model have added different adapters.")
        for tensor in tensors:
            values = tensor.detach().to(tp.device).contiguous()
            dist.broadcast(values, group=tp.group, group_src=0)
            tensor.data = values

    def _split(self, adapter: _Adapter) -> None:
        plan, tp, (down, up) = self._plan, self._tp, adapter.matrices
        base = self._names.get(adapter.layer.get_base_layer())
        # The adapter runs beside the base layer, and so outside any hooks of that layer itself.
        if plan.partial_input_grads.get(base or ""):
            hooks.reduce_input_grads(down, argument_names(down)[:1], tp)
        if base in plan.partial_output_grads:
            hooks.reduce_output_grad(up, tp)
        if base in plan.partial_outputs:
            hooks.reduce_outputs(up, [None], tp, uneven=base in plan.uneven)
        if adapter.weight is None:
            return
        param, sharding = self._params[adapter.weight], plan.shardings.get(adapter.weight)
        partial = [down, up] if adapter.weight in plan.partial_grads else []
        if sharding is not None and sharding.dim == param.input_dim:
            self._keep_shard(param, down, dataclasses.replace(sharding, dim=1))
            if base in plan.scatter_inputs:
                hooks.make_row_parallel(down, sharding.sizes, tp)
            else:
                partial = [up]
        elif sharding is not None:
            self._keep_shard(param, up, dataclasses.replace(sharding, dim=0))
            if base in plan.gather_outputs:
                hooks.make_column_parallel(up, sharding.sizes, tp)
            else:
                partial = [down]
        self._unhooked += [(_describe(matrix, param), None) for matrix in partial]

    def _keep_shard(self, base: Param, matrix: Any, sharding: ParamSharding) -> None:
        param, weight, rank = _describe(matrix, base), matrix.weight, self._tp.rank
        indices = torch.from_numpy(sharding.indices[rank]).to(weight.device)
        shard = weight.detach().index_select(sharding.dim, indices)
        weight.data = shard.zero_() if rank in sharding.zero_ranks else shard
        held = Shard(Region.whole(param.shape), dim=sharding.dim, spans=sharding.spans(rank))
        loadstone.record_shard(matrix, "weight", param.shape, held)
        self._unhooked.append((param, sharding))


def _describe(matrix: Any, base: Param) -> Param:
    """The record of an adapter's matrix, which must still be whole."""
    shape = tuple(matrix.weight.shape)
    return dataclasses.replace(base, module=matrix, shape=shape, input_dim=1, encoding=None)
