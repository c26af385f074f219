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
from loadstone.model.generators import PrivateGenerators
from loadstone.model.nested_dtypes import NestedDtypes, builds_from_config
from loadstone.model.size_limit import OversizedConfig, SizeLimit
from loadstone.model.slots import Slot, plain_attributes, rebind

# torch keeps its registration hooks in one global dict. A thread that is iterating over it fails if
# a hook is added or removed, so only one thread builds at a time.
_BUILD_LOCK = Lock()

_LARGE_ELEMENTS = 1 << 23
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_FILLS = frozenset({"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_", "zero_", "fill_"})


class _BuildMode(PrivateGenerators):
    """Gives this thread a build's seed and default dtype, and skips making values for parameters.

    Large tensors go straight to the meta device, unless their shape is among `real_shapes` or that
    is None. All this is one mode, since each mode costs time in every call.
    """

    def __init__(
        self, seed: int, real_shapes: Collection[tuple[int, ...]] | None, limit: SizeLimit | None
    ):
        super().__init__(seed)
        self.real_shapes = real_shapes
        self.limit = limit
        self.made_large_meta = False
        self.dtype = DefaultDtype(lambda: torch.float32)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", None)
        if name in ("__get__", "__set__"):
            return func(*args, **kwargs)
        if name in _FILLS:
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, torch.Tensor) and target.is_meta:
                return target
        elif func in _FACTORIES and args and self.real_shapes is not None:
            shape = tuple(args[0] if isinstance(args[0], tuple | list) else args)
            if math.prod(shape) >= _LARGE_ELEMENTS and shape not in self.real_shapes:
                kwargs, self.made_large_meta = {**kwargs, "device": "meta"}, True
        if self.limit is not None:
            self.limit.check_call(func, args, kwargs)
        return self.dtype.call(func, args, self.add_generator(func, args, kwargs))


@dataclass(frozen=True)
class BuiltModel:
    """A model, and the index of each parameter in the order of registration."""

    model: nn.Module
    order: Mapping[nn.Parameter, int]


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to build one model, any number of times."""

    model_class: type[nn.Module]
    config: PreTrainedConfig | None
    dtype: torch.dtype
    options: Mapping[str, Any] = field(default_factory=dict)
    #: The fields of ``config.json``, for a class of another library than transformers.
    settings: Mapping[str, Any] = field(default_factory=dict)

    def build(
        self,
        seed: int,
        real: Mapping[int, tuple[int, ...]] | None = None,
        all_real: bool = False,
        limit: SizeLimit | None = None,
    ) -> BuiltModel:
        """Build on the meta device, and stop as soon as the model is larger than `limit`.

        `real` maps the index of each parameter that needs values to its shape. With `all_real`,
        every parameter gets values.
        """
        real = real or {}
        is_real = (lambda _: True) if all_real else real.__contains__
        mode = _BuildMode(seed, None if all_real else set(real.values()), limit)
        try:
            built = self._build(is_real, mode)
            if not (mode.made_large_meta and any(tensors_on_meta(built.model, buffers_only=True))):
                return built
        except LoadstoneError as error:
            if not mode.made_large_meta or isinstance(error, OversizedConfig):
                raise
        # One of the large tensors was not a parameter after all, so its values matter.
        return self._build(is_real, _BuildMode(seed, None, limit))

    def _build(self, is_real: Callable[[int], bool], mode: _BuildMode) -> BuiltModel:
        on_cpu = nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
        with _BUILD_LOCK, on_cpu:
            try:
                with _parameters_on_meta(is_real, mode) as (order, replaced):
                    model = self._construct(mode)
                alive = list(replaced.items())  # An id is valid only while its tensor lives.
                rebind(model, {id(given): on_meta for given, on_meta in alive})
                mode.dtype = DefaultDtype(lambda: torch.float32)
                with mode:
                    bridge.recompute_buffers(model)
            except OversizedConfig:
                raise
            except Exception as error:
                config = self.config
                where = "" if config is None else f"the config of {config.name_or_path} and "
                raise LoadstoneError(
                    f"Cannot build {self.model_class.__name__}: {type(error).__name__}: {error}. "
                    f"Check {where}the options."
                ) from error
        return BuiltModel(model, order)

    def _construct(self, mode: _BuildMode) -> nn.Module:
        if self.config is None or not issubclass(self.model_class, PreTrainedModel):
            mode.dtype = DefaultDtype(lambda: self.dtype)
            with mode:
                return other_libraries.construct(self.model_class, self.settings, self.options)
        config = copy.deepcopy(self.config)
        nested = NestedDtypes(config, self.dtype)
        mode.dtype = DefaultDtype(nested.current)
        config_dtype = None if builds_from_config(self.model_class) else self.dtype
        with mode:
            model = bridge.construct(self.model_class, config, config_dtype, self.options)
        nested.restore(model)
        return model


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Build or initialise from a seed, on this thread, without torch's own generators."""
    with _BUILD_LOCK, PrivateGenerators(seed):
        yield


@contextmanager
def _parameters_on_meta(
    is_real: Callable[[int], bool], mode: _BuildMode
) -> Iterator[tuple[Mapping[nn.Parameter, int], WeakIdKeyDictionary]]:
    """Yield the order of registration, and the replacement of each parameter still alive."""
    # A thread's id would not do: a new thread may get it in a child that was forked meanwhile.
    thread = threading.current_thread()
    order: dict[nn.Parameter, int] = {}
    replaced, elements = WeakIdKeyDictionary(), 0

    def on_parameter(module: nn.Module, name: str, given: nn.Parameter) -> nn.Parameter | None:
        nonlocal elements
        if threading.current_thread() is not thread:
            return None
        with torch._C.DisableTorchFunction():
            if given not in order and given not in replaced:
                if mode.limit is not None and not nn.parameter.is_lazy(given):
                    elements += given.numel()
                    mode.limit.check_parameters(len(order) + 1, elements, module, given)
                mode.dtype.correct(given)
                if not is_real(len(order)) and not given.is_meta:
                    replaced[given] = _meta_parameter(given)
                order[replaced.get(given, given)] = len(order)
            replacement: nn.Parameter | None = replaced.get(given)
        return replacement

    def on_buffer(module: nn.Module, name: str, given: torch.Tensor | None) -> None:
        if threading.current_thread() is thread and given is not None:
            with torch._C.DisableTorchFunction():
                mode.dtype.correct(given)

    with (
        register_module_parameter_registration_hook(on_parameter),  # type: ignore[arg-type]
        register_module_buffer_registration_hook(on_buffer),
    ):
        yield order, replaced


def _meta_parameter(given: nn.Parameter) -> nn.Parameter:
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
