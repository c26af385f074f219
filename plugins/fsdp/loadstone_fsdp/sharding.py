"""Applying ``fully_shard`` to a model on the meta device."""

from __future__ import annotations

import functools
from collections.abc import Callable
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

from loadstone import OptionError
from loadstone_fsdp.grid import Grid
from loadstone_fsdp.owners import Owners


def check_integers_are_not_cast() -> None:
    if torch.__version__ < "2.13":
        raise OptionError(
            "param_dtype on a sharded low-bit model needs torch 2.13, before which fully_shard may "
            "cast packed integers too. Upgrade it, or choose the dtype with dtype=."
        )


def as_dtensor(values: torch.Tensor, empty: Any) -> torch.Tensor:
    """A loaded shard in the form of the one that `shard_units` left on the meta device."""
    # `DTensor.from_local` would move an offloaded shard to the mesh's device.
    like = empty if empty.dtype == values.dtype else empty.to(values.dtype)
    return DTensor(values, like._spec, requires_grad=False)


def _disguise_integers(model: nn.Module, owners: Owners) -> None:
    """torch 2.11 cannot shard an integer parameter, but looks at dtypes only once it is loaded."""
    stand_ins: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, each in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            is_integer = not each.is_floating_point() and not each.is_complex()
            if is_integer and owners.of_stored(module, name) is not None:
                empty = nn.Parameter(each.float(), requires_grad=False)
                module._parameters[name] = stand_ins.setdefault(each, empty)


def local(tensor: Any) -> torch.Tensor:
    """This rank's values, in the tensor's own memory."""
    values: torch.Tensor = tensor.detach()
    return values.to_local() if isinstance(values, DTensor) else values


def reshard(model: nn.Module) -> None:
    """Put the shards back in the place of any parameters that are gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _inside_out(module: nn.Module, found: dict[nn.Module, None]) -> dict[nn.Module, None]:
    for child in module.children():
        _inside_out(child, found)
    found.setdefault(module)
    return found


def shard_units(model: nn.Module, grid: Grid, options: Any, owners: Owners) -> None:
    mesh, wanted = grid.mesh(), {id(model), *owners.units.values()}
    precision = MixedPrecisionPolicy(options.param_dtype, options.reduce_dtype)
    pinned = grid.backend.runtime is not None
    _disguise_integers(model, owners)
    for unit in (each for each in _inside_out(model, {}) if id(each) in wanted):
        others = {
            parameter
            for module in unit.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if owners.of_stored(module, name) != id(unit)
        }
        fully_shard(
            unit,
            mesh=mesh,
            reshard_after_forward=options.reshard_after_forward,
            mp_policy=precision,
            offload_policy=CPUOffloadPolicy(pinned) if options.cpu_offload else OffloadPolicy(),
            ignored_params=others,
        )
        unit.register_forward_pre_hook(_gather_as_ordinary_tensors, prepend=True)
    units: list[Any] = [each for each in model.modules() if id(each) in wanted]
    for at, unit in enumerate(units) if options.prefetch else ():
        unit.set_modules_to_forward_prefetch(units[at + 1 : at + 1 + options.prefetch])
        if at > 1:
            unit.set_modules_to_backward_prefetch(units[max(at - options.prefetch, 1) : at][::-1])
    _Root(model, options.reshard_after_forward).guard_entrances(owners)


def _gather_as_ordinary_tensors(unit: Any, *_: object) -> None:
    """A unit reuses the tensors of its first gathering, and inference tensors cannot train."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), torch.no_grad():
            unit.unshard()


def _call(root: nn.Module, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    return function(*args, **options)


class _Root:
    """Gathers the outermost unit for calls that do not come through the model's ``forward``.

    That unit has the embeddings and the head, which ``generate`` needs when it runs an encoder.
    """

    def __init__(self, model: Any, reshards: bool):
        self._model, self._reshards, self._depth = model, reshards, 0
        vars(model)["_as_root_unit"] = functools.partial(_call, model)
        register_fsdp_forward_method(model, "_as_root_unit")
        model.register_forward_pre_hook(self._enter, prepend=True)
        model.register_forward_hook(self._leave, always_call=True)

    def guard_entrances(self, owners: Owners) -> None:
        for module in self._model.modules():
            if hasattr(type(module), "generate") and (
                module is self._model or isinstance(module, PreTrainedModel)
            ):
                self._guard(module, "generate")
            is_entrance = isinstance(module, PreTrainedModel | nn.Embedding)
            if is_entrance and not isinstance(module, FSDPModule):
                units = {
                    owners.of_stored(part, name)
                    for part in module.modules()
                    for name, _ in part.named_parameters(recurse=False)
                }
                if id(self._model) in units:
                    self._guard(module, "forward")

    def _guard(self, module: nn.Module, name: str) -> None:
        method = getattr(module, name)

        @functools.wraps(method)
        def guarded(*args: Any, **options: Any) -> Any:
            if self._depth or torch._C._current_graph_task_id() != -1:
                return method(*args, **options)
            self._enter()
            self._model.set_reshard_after_forward(False, recurse=False)
            try:
                _gather_as_ordinary_tensors(self._model)
                return self._model._as_root_unit(method, *args, **options)
            finally:
                self._model.set_reshard_after_forward(self._reshards, recurse=False)
                self._leave()
                if name == "generate":
                    reshard(self._model)

        vars(module)[name] = guarded

    def _enter(self, *_: object) -> None:
        self._depth += 1

    def _leave(self, *_: object) -> None:
        self._depth = max(self._depth - 1, 0)
        # No backward pass will follow, and an optimizer made now must get the shards.
        if not self._depth and not torch.is_grad_enabled():
            reshard(self._model)
