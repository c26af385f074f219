"""``fully_shard`` for a model on the meta device, and the ``DTensor``s that it makes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
    register_fsdp_forward_method,
)
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from loadstone_fsdp.parallel_dims import ParallelDims
from loadstone_fsdp.unit_assignment import UnitAssignment, walk_slots


def as_dtensor(values: torch.Tensor, like: Any) -> torch.Tensor:
    """A rank's values as a ``DTensor`` that has the mesh, placements and shape of `like`."""
    # `DTensor.from_local` would move an offloaded shard to the mesh's device.
    if like.dtype != values.dtype:
        like = like.to(values.dtype)
    return DTensor(values, like._spec, requires_grad=False)


def to_local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's values, in the tensor's own memory."""
    values = tensor.detach()
    return values.to_local() if isinstance(values, DTensor) else values


def reshard(model: nn.Module) -> None:
    """Put the shards back in the place of any parameters that are all-gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def apply_fsdp(
    model: nn.Module, dims: ParallelDims, options: Any, assignment: UnitAssignment
) -> None:
    mesh, units = dims.dp_mesh(), {model, *assignment.units.values()}
    pin_memory = dims.backend.runtime is not None
    _make_integers_float(model, assignment)
    for unit in dict.fromkeys(module for module in _post_order(model) if module in units):
        fully_shard(
            unit,
            mesh=mesh,
            reshard_after_forward=options.reshard_after_forward,
            mp_policy=MixedPrecisionPolicy(options.param_dtype, options.reduce_dtype),
            offload_policy=CPUOffloadPolicy(pin_memory) if options.cpu_offload else OffloadPolicy(),
            ignored_params={param for param, owner in assignment.walk(unit) if owner is not unit},
        )
        unit.register_forward_pre_hook(_unshard_outside_inference_mode, prepend=True)
    if options.prefetch:
        _set_prefetch([module for module in model.modules() if module in units], options.prefetch)
    _RootUnit(model, options.reshard_after_forward).wrap_entry_points(assignment)


def _post_order(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _post_order(child)
    yield module


def _make_integers_float(model: nn.Module, assignment: UnitAssignment) -> None:
    """torch 2.11 cannot shard an integer parameter, but lets one be loaded in a float's place."""
    floats: dict[nn.Parameter, nn.Parameter] = {}
    for param, (module, name), _ in list(walk_slots(model)):
        is_integer = not param.is_floating_point() and not param.is_complex()
        if is_integer and assignment.find_unit(module, name) is not None:
            empty = nn.Parameter(param.float(), requires_grad=False)
            module._parameters[name] = floats.setdefault(param, empty)


def _set_prefetch(units: list[Any], count: int) -> None:
    """The first unit is the root, which the backward pass has all-gathered before any other."""
    for index, unit in enumerate(units):
        unit.set_modules_to_forward_prefetch(units[index + 1 : index + 1 + count])
        if index > 1:
            unit.set_modules_to_backward_prefetch(units[max(index - count, 1) : index][::-1])


def _unshard_outside_inference_mode(unit: Any, *_: object) -> None:
    """A unit reuses the tensors of its first all-gather, and inference tensors cannot train."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            unit.unshard()


class _RootUnit:
    """All-gathers the root unit for calls that do not come through the model's ``forward``.

    That unit has the embeddings and the head, which ``generate`` needs when it runs an encoder.
    """

    def __init__(self, model: Any, reshard_after_forward: bool):
        self._model, self._reshard_after_forward = model, reshard_after_forward
        self._call_depth = 0
        # This method calls any function between the root unit's forward hooks.
        vars(model)["_call_as_root"] = operator.call
        register_fsdp_forward_method(model, "_call_as_root")
        model.register_forward_pre_hook(self._pre_forward, prepend=True)
        model.register_forward_hook(self._post_forward, always_call=True)

    def wrap_entry_points(self, assignment: UnitAssignment) -> None:
        for module in self._model.modules():
            is_model = module is self._model or isinstance(module, PreTrainedModel)
            if is_model and hasattr(type(module), "generate"):
                self._wrap_method(module, "generate")
            is_entry_point = isinstance(module, PreTrainedModel | nn.Embedding)
            units = (unit for _, unit in assignment.walk(module))
            if is_entry_point and not isinstance(module, FSDPModule) and self._model in units:
                self._wrap_method(module, "forward")

    def _wrap_method(self, module: nn.Module, name: str) -> None:
        method = getattr(module, name)

        @functools.wraps(method)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if self._call_depth or is_in_backward():
                return method(*args, **kwargs)
            self._pre_forward()
            self._model.set_reshard_after_forward(False, recurse=False)
            try:
                _unshard_outside_inference_mode(self._model)
                return self._model._call_as_root(method, *args, **kwargs)
            finally:
                self._model.set_reshard_after_forward(self._reshard_after_forward, recurse=False)
                self._post_forward()
                if name == "generate":
                    reshard(self._model)

        vars(module)[name] = wrapped

    def _pre_forward(self, *_: object) -> None:
        self._call_depth += 1

    def _post_forward(self, *_: object) -> None:
        self._call_depth = max(self._call_depth - 1, 0)
        # No backward pass will follow, and an optimizer made now must get the shards.
        if not self._call_depth and not torch.is_grad_enabled():
            reshard(self._model)
