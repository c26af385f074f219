"""Parameters that were added after the strategy, whose gradients nothing all-reduces yet."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

import loadstone
from loadstone import OptionError, RankError
from loadstone_fsdp.parallel_dims import MODEL_DIMS
from loadstone_fsdp.unit_assignment import Slot, walk_slots
from loadstone_fsdp.wrap_policy import has_forward, has_params

_ADVICE = "Pass lora= to load, or finish building the model and then call loadstone.distribute."
#: For each model with a data-parallel strategy, how many calls of it are running.
_CALL_DEPTHS: weakref.WeakKeyDictionary[nn.Module, list[int]] = weakref.WeakKeyDictionary()


class UnmanagedParams:
    """Finds a model's new parameters, and has a forward pass that trains one adopt them."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh, device: torch.device):
        self._model, self._mesh, self._device = model, mesh, device
        #: The parameters that `DDPHooks` has, which adds to this set.
        self.replicated: set[nn.Parameter] = set()
        # A sharded parameter is known by its slot, since an all-gather puts another object there.
        self._sharded = {slot for p, slot, _ in walk_slots(model) if isinstance(p, DTensor)}
        self._initial = {slot for _, slot, _ in walk_slots(model)}

    def watch(self) -> None:
        """Call it after registering the hooks that adoption must precede."""
        model = self._model
        # A caller may run the backbone alone, which runs only the hooks of the modules inside.
        for module in {model, next(_find_callable_children(model), model)}:
            module.register_forward_pre_hook(self._adopt_if_training, prepend=True)
        if hasattr(type(model), "get_base_model"):
            return  # peft has wrapped this model already.
        depth = _CALL_DEPTHS[model] = [0]

        def enter(*_: object) -> None:
            depth[0] += 1

        def leave(*_: object) -> None:
            depth[0] = max(depth[0] - 1, 0)

        model.register_forward_pre_hook(enter, prepend=True)
        model.register_forward_hook(leave, always_call=True)
        route_forward_through_hooks(model)

    def _adopt_if_training(self, *_: object) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        if any(param.requires_grad for param in self._find()):
            loadstone.adopt_parameters(self._model, may_replace=False)

    def _find(self) -> dict[nn.Parameter, list[Slot]]:
        slots = defaultdict(list)
        for module in self._model.modules():
            for name, param in module._parameters.items():
                if not isinstance(param, nn.Parameter) or param in self.replicated:
                    continue
                can_train = param.is_floating_point() or param.is_complex()
                if can_train and (module, name) not in self._sharded:
                    slots[param].append((module, name))
        return slots

    def trains_dtensors(self) -> bool:
        """An all-gathered parameter is plain for the moment, so it is known by its slot."""
        sharded = (module._parameters.get(name) for module, name in self._sharded)
        replicated = (param for param in self.replicated if isinstance(param, DTensor))
        return any(param is not None and param.requires_grad for param in (*sharded, *replicated))

    def take(
        self, convert: Callable[[nn.Parameter], nn.Parameter] | None, may_replace: bool
    ) -> dict[nn.Parameter, list[Slot]]:
        """The new parameters with the first rank's values, as plain tensors or else converted."""
        # A frozen one can wait as it is, but a copy of a shard could not run.
        slots = {
            param: places
            for param, places in self._find().items()
            if param.requires_grad or self._initial.isdisjoint(places)
            if param.requires_grad or may_replace or convert is None or isinstance(param, DTensor)
        }
        if not slots:
            return {}
        names = {param: name for name, param in self._model.named_parameters() if param in slots}
        self._check_same(names)
        for param, places in slots.items():
            self._check_one(names[param], param, places, convert is not None, may_replace)
        taken = {}
        for param, places in slots.items():
            if isinstance(param, DTensor):  # It is a copy of a shard, as for `modules_to_save`.
                param = nn.Parameter(param.full_tensor(), param.requires_grad)
            param.data = param.detach().to(self._device).contiguous()
            for group in self._mesh.get_all_groups():
                dist.broadcast(param.detach(), group=group, group_src=0)
            for module, _ in places:
                _forget_original(module)
            taken[param if convert is None else convert(param)] = places
        return taken

    def _check_one(
        self, name: str, param: nn.Parameter, places: list[Slot], converts: bool, may_replace: bool
    ) -> None:
        if not self._initial.isdisjoint(places):
            raise OptionError(
                f"{name} was added after the model got its strategy, in the place of a parameter "
                "that the strategy manages. Copy values into that one, and leave out assign=True."
            )
        if isinstance(param, DTensor) and any(isinstance(each, FSDPModule) for each, _ in places):
            raise OptionError(f"{name} belongs to a copy of an FSDP unit. {_ADVICE}")
        if (converts or isinstance(param, DTensor)) and not may_replace:
            raise OptionError(
                f"{name} was added after the model was sharded, and must be replaced. Call "
                "loadstone.adopt_parameters(model) before you make the optimizer."
            )

    def _check_same(self, names: Mapping[nn.Parameter, str]) -> None:
        own = [(name, tuple(param.shape), param.dtype) for param, name in names.items()]
        for group in self._mesh.get_all_groups():
            layouts: list[Any] = [None] * group.size()
            dist.all_gather_object(layouts, own, group)
            if differing := {name for each in layouts for name, *_ in {*each} ^ {*own}}:
                raise RankError(f"The ranks have not all added the same {min(differing)}.")


def _forget_original(module: nn.Module) -> None:
    """A copy of a module, as for ``modules_to_save``, has its original's wrapper of `forward`."""
    method = getattr(vars(module).get("forward"), "__wrapped__", None)
    if getattr(method, "__self__", module) is not module:
        del vars(module)["forward"]


def route_forward_through_hooks(model: nn.Module) -> None:
    """peft calls the `forward` of the model that it wraps, which would skip the strategy's hooks.

    Call it again after anything has replaced that `forward`, as TRL does.
    """
    for module in model.modules():
        if module in _CALL_DEPTHS and not hasattr(module.forward, "_routes"):
            _route(module, _CALL_DEPTHS[module])


def _route(model: nn.Module, depth: list[int]) -> None:
    forward = model.forward

    @functools.wraps(forward)
    def routed(*args: Any, **kwargs: Any) -> Any:
        return (forward if depth[0] else model)(*args, **kwargs)

    vars(routed)["_routes"] = True
    vars(model)["forward"] = routed


def check_no_outer_params(model: nn.Module) -> None:
    """Refuse a trainable head or prompt in a module around the one that has the strategy."""
    managed = {p for module in model.modules() if module in MODEL_DIMS for p in module.parameters()}
    for name, param in model.named_parameters():
        if param.requires_grad and param not in managed:
            raise OptionError(
                f"{name} was added after the model got its strategy, and outside it, so each rank "
                f"would train its own. {_ADVICE}"
            )


def _find_callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in filter(has_params, module.children()):
        if has_forward(child):
            yield child
        else:
            yield from _find_callable_children(child)
