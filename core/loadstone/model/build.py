"""Building a model with its parameters on the meta device and its computed buffers real."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.errors import LoadstoneError
from loadstone.model import bridge
from loadstone.model.slots import Slot, plain_attributes, rebind

# The default dtype and the random generator belong to the process, so builds take turns.
_BUILD_LOCK = threading.RLock()

_LARGE_ELEMENTS = 1 << 23
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_FILLS = frozenset({"normal_", "uniform_", "kaiming_uniform_", "trunc_normal_", "zero_", "fill_"})


class _Shortcuts(TorchFunctionMode):
    """Skips, on this thread only, the work of making values that are about to be thrown away."""

    def __init__(self, spared_shapes: Collection[tuple[int, ...]] | None):
        super().__init__()
        self.spared_shapes = spared_shapes
        self.diverted = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _FILLS:
            target = args[0] if args else kwargs.get("tensor")
            if isinstance(target, torch.Tensor) and target.is_meta:
                return target
        elif func in _FACTORIES and args and self.spared_shapes is not None:
            shape = tuple(args[0] if isinstance(args[0], tuple | list) else args)
            if math.prod(shape) >= _LARGE_ELEMENTS and shape not in self.spared_shapes:
                kwargs, self.diverted = {**kwargs, "device": "meta"}, True
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Built:
    """A model, and the place of each parameter in the order in which they were registered."""

    model: nn.Module
    order: Mapping[nn.Parameter, int]


@dataclass(frozen=True)
class Blueprint:
    """All that is needed to build one model, any number of times."""

    kind: type[nn.Module]
    config: PreTrainedConfig | None
    dtype: torch.dtype
    options: Mapping[str, Any] = field(default_factory=dict)

    def build(
        self, seed: int, real: Mapping[int, tuple[int, ...]] | None = None, whole: bool = False
    ) -> Built:
        """Build on the meta device, but for the parameters at the places `real` (with their
        shapes), or for all of them if `whole`."""
        real = real or {}
        keep = (lambda _: True) if whole else real.__contains__
        shortcuts = _Shortcuts(None if whole else set(real.values()))
        try:
            built = self._build(seed, keep, shortcuts)
            if not (shortcuts.diverted and any(meta_leftovers(built.model, buffers_only=True))):
                return built
        except LoadstoneError:
            if not shortcuts.diverted:
                raise
        # One of the large tensors was not a parameter after all, so its values matter.
        return self._build(seed, keep, _Shortcuts(None))

    def _build(self, seed: int, keep: Callable[[int], bool], shortcuts: _Shortcuts) -> Built:
        with seeded(seed), torch.device("cpu"):
            try:
                with (
                    _parameters_on_meta(keep) as (order, replaced),
                    shortcuts,
                    _default_dtype(self.dtype),
                ):
                    model = self._construct()
                kept = list(replaced.items())
                rebind(model, {id(given): stand_in for given, stand_in in kept})
                with shortcuts, _default_dtype(torch.float32):
                    bridge.recompute_buffers(model)
            except Exception as error:
                where = (
                    "" if self.config is None else f"the config of {self.config.name_or_path} and "
                )
                raise LoadstoneError(
                    f"Cannot build {self.kind.__name__}: {type(error).__name__}: {error}. "
                    f"Check {where}the options."
                ) from error
        return Built(model, order)

    def _construct(self) -> nn.Module:
        if self.config is not None and issubclass(self.kind, PreTrainedModel):
            return bridge.construct(self.kind, self.config, self.dtype, self.options)
        return self.kind(**self.options)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Build or initialise from a seed, alone, and leave the random state as it was."""
    with _BUILD_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed % (1 << 63))
        yield


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def _parameters_on_meta(
    keep: Callable[[int], bool],
) -> Iterator[tuple[Mapping[nn.Parameter, int], WeakIdKeyDictionary]]:
    """Yields the order of registration, and the stand-in of each parameter that is still held."""
    thread = threading.get_ident()
    order: dict[nn.Parameter, int] = {}
    replaced = WeakIdKeyDictionary()

    def register(module: nn.Module, name: str, given: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() != thread or given in order:
            return None
        if given not in replaced:
            parameter = given
            if not keep(len(order)) and not given.is_meta:
                empty = torch.empty_like(given, device="meta")
                parameter = torch.Tensor._make_subclass(type(given), empty, given.requires_grad)
                parameter.__dict__.update(given.__dict__)
                replaced[given] = parameter
            order[parameter] = len(order)
        stand_in: nn.Parameter | None = replaced.get(given)
        return stand_in

    with register_module_parameter_registration_hook(register):  # type: ignore[arg-type]
        yield order, replaced


def meta_leftovers(model: nn.Module, buffers_only: bool = False) -> Iterator[Slot]:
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
