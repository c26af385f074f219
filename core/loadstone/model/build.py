"""Building a model with its parameters on the meta device and its computed buffers real."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.base.errors import LoadstoneError
from loadstone.base.forks import Lock
from loadstone.model import bridge, other_libraries
from loadstone.model.default_dtype import DefaultDtype
from loadstone.model.generators import OwnGenerators
from loadstone.model.nesting import NestedDtypes, builds_from_config
from loadstone.model.size_limit import OversizedConfig, SizeLimit
from loadstone.model.slots import Slot, plain_attributes, rebind

# torch has one table of registration hooks, which breaks a thread that is reading it if a second
# hook comes or goes. So builds take turns.
_BUILD_LOCK = Lock()

_LARGE_ELEMENTS = 1 << 23
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_FILLS = frozenset({"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_", "zero_", "fill_"})


class _Building(OwnGenerators):
    """Gives this thread a build's seed and default dtype, and skips the work of making values that
    are about to be thrown away. It is one mode, since each mode costs time in every call."""

    def __init__(
        self, seed: int, spared_shapes: Collection[tuple[int, ...]] | None, budget: SizeLimit | None
    ):
        super().__init__(seed)
        self.spared_shapes = spared_shapes
        self.budget = budget
        self.diverted = False
        self.dtype = DefaultDtype(lambda: torch.float32)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", None)
        if name in ("__get__", "__set__"):
            return func(*args, **kwargs)
        if name in _FILLS:
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, torch.Tensor) and target.is_meta:
                return target
        elif func in _FACTORIES and args and self.spared_shapes is not None:
            shape = tuple(args[0] if isinstance(args[0], tuple | list) else args)
            if math.prod(shape) >= _LARGE_ELEMENTS and shape not in self.spared_shapes:
                kwargs, self.diverted = {**kwargs, "device": "meta"}, True
        if self.budget is not None:
            self.budget.check_call(func, args, kwargs)
        return self.dtype.call(func, args, self.keywords(func, args, kwargs))


@dataclass(frozen=True)
class BuiltModel:
    """A model, and the place of each parameter in the order in which they were registered."""

    model: nn.Module
    order: Mapping[nn.Parameter, int]


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to build one model, any number of times."""

    kind: type[nn.Module]
    config: PreTrainedConfig | None
    dtype: torch.dtype
    options: Mapping[str, Any] = field(default_factory=dict)
    #: For a class that is not of transformers, the fields of its own kind of config.
    settings: Mapping[str, Any] = field(default_factory=dict)

    def build(
        self,
        seed: int,
        real: Mapping[int, tuple[int, ...]] | None = None,
        whole: bool = False,
        budget: SizeLimit | None = None,
    ) -> BuiltModel:
        """Build on the meta device, but for the parameters at the places `real` (with their
        shapes), or for all of them if `whole`. It stops as soon as it is beyond a `budget`."""
        real = real or {}
        keep = (lambda _: True) if whole else real.__contains__
        mode = _Building(seed, None if whole else set(real.values()), budget)
        try:
            built = self._build(keep, mode)
            if not (mode.diverted and any(tensors_on_meta(built.model, buffers_only=True))):
                return built
        except LoadstoneError as error:
            if not mode.diverted or isinstance(error, OversizedConfig):
                raise
        # One of the large tensors was not a parameter after all, so its values matter.
        return self._build(keep, _Building(seed, None, budget))

    def _build(self, keep: Callable[[int], bool], mode: _Building) -> BuiltModel:
        on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        with _BUILD_LOCK, on_cpu:
            try:
                with _parameters_on_meta(keep, mode) as (order, replaced):
                    model = self._construct(mode)
                kept = list(replaced.items())
                rebind(model, {id(given): stand_in for given, stand_in in kept})
                mode.dtype = DefaultDtype(lambda: torch.float32)
                with mode:
                    bridge.recompute_buffers(model)
            except OversizedConfig:
                raise
            except Exception as error:
                where = (
                    "" if self.config is None else f"the config of {self.config.name_or_path} and "
                )
                raise LoadstoneError(
                    f"Cannot build {self.kind.__name__}: {type(error).__name__}: {error}. "
                    f"Check {where}the options."
                ) from error
        return BuiltModel(model, order)

    def _construct(self, mode: _Building) -> nn.Module:
        if self.config is None or not issubclass(self.kind, PreTrainedModel):
            mode.dtype = DefaultDtype(lambda: self.dtype)
            with mode:
                return other_libraries.construct(self.kind, self.settings, self.options)
        config = copy.deepcopy(self.config)
        nested = NestedDtypes(config, self.dtype)
        mode.dtype = DefaultDtype(nested.current)
        shown = None if builds_from_config(self.kind) else self.dtype
        with mode:
            model = bridge.construct(self.kind, config, shown, self.options)
        nested.restore(model)
        return model


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Build or initialise from a seed, on this thread, without torch's own generators."""
    with _BUILD_LOCK, OwnGenerators(seed):
        yield


@contextmanager
def _parameters_on_meta(
    keep: Callable[[int], bool], mode: _Building
) -> Iterator[tuple[Mapping[nn.Parameter, int], WeakIdKeyDictionary]]:
    """Yields the order of registration, and the stand-in of each parameter that is still held."""
    # Not a thread's id, which a new thread may get in a child that was forked meanwhile.
    thread = threading.current_thread()
    order: dict[nn.Parameter, int] = {}
    replaced, elements = WeakIdKeyDictionary(), 0

    def parameter(module: nn.Module, name: str, given: nn.Parameter) -> nn.Parameter | None:
        nonlocal elements
        if threading.current_thread() is not thread:
            return None
        with torch._C.DisableTorchFunction():
            if given not in order and given not in replaced:
                if mode.budget is not None and not nn.parameter.is_lazy(given):
                    elements += given.numel()
                    mode.budget.check_parameters(len(order) + 1, elements, module, given)
                mode.dtype.settle(given)
                if not keep(len(order)) and not given.is_meta:
                    replaced[given] = _on_meta(given)
                order[replaced.get(given, given)] = len(order)
            stand_in: nn.Parameter | None = replaced.get(given)
        return stand_in

    def buffer(module: nn.Module, name: str, given: torch.Tensor | None) -> None:
        if threading.current_thread() is thread and given is not None:
            with torch._C.DisableTorchFunction():
                mode.dtype.settle(given)

    with (
        register_module_parameter_registration_hook(parameter),  # type: ignore[arg-type]
        register_module_buffer_registration_hook(buffer),
    ):
        yield order, replaced


def _on_meta(given: nn.Parameter) -> nn.Parameter:
    empty = torch.empty_like(given, device="meta")
    parameter = torch.Tensor._make_subclass(type(given), empty, given.requires_grad)
    parameter.__dict__.update(given.__dict__)
    return parameter


def tensors_on_meta(model: nn.Module, buffers_only: bool = False) -> Iterator[Slot]:
    """Where the model has tensors on the meta device. Plain attributes count as buffers."""
    parameters = {id(parameter) for parameter in model.parameters()}
    for path, module in model.named_modules():
        plain = plain_attributes(module)
        tables = [module._buffers, plain, *([] if buffers_only else [module._parameters])]
        for table in tables:
            for name, value in table.items():
                is_alias = table is plain and id(value) in parameters
                if isinstance(value, torch.Tensor) and value.is_meta and not is_alias:
                    yield Slot(f"{path}.{name}".lstrip("."), module, name)
