"""A copy of a model that runs on the CPU without weights."""

from __future__ import annotations

import copy
import functools
import math
import types
import zlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

_PERIOD = 65521  # The period is a prime, so that no width of a model is a multiple of it.
_PLAIN_CONTAINERS = (OrderedDict, dict, set, list)


@functools.cache
def _noise_table() -> np.ndarray:
    """Two periods, so that a whole one starts at any index of the first."""
    generator = torch.Generator().manual_seed(0)
    period = torch.rand(_PERIOD, generator=generator, dtype=torch.float32, device="cpu") + 0.5
    table = np.tile(period.numpy(), 2)
    table.flags.writeable = False
    return table


def noise_range(key: object, start: int, count: int) -> np.ndarray:
    """Values between 0.5 and 1.5, each of which depends only on the key and on its own index.

    They may be a read-only view. A trace takes thousands, and numpy's calls cost less than torch's.
    """
    start = (start + zlib.crc32(repr(key).encode())) % _PERIOD
    period = _noise_table()[start : start + _PERIOD]
    return period[:count] if count <= _PERIOD else np.resize(period, count)


def noise(key: object, *shape: int) -> torch.Tensor:
    return torch.from_numpy(noise_range(key, 0, math.prod(shape)).copy()).view(shape)


@dataclass(frozen=True, eq=False)
class WeightSpec:
    """A parameter or a persistent buffer, of which a fake model has these `indices` along `dim`."""

    name: str
    full_shape: tuple[int, ...]
    dim: int = 0
    indices: torch.Tensor | None = None
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        if self.indices is None:
            return self.full_shape
        return *self.full_shape[: self.dim], len(self.indices), *self.full_shape[self.dim + 1 :]

    def materialize(self, full: torch.Tensor | None = None) -> torch.Tensor:
        """Return the shard of `full`, which by default is noise."""
        if full is None:
            full = noise(self.name, *self.full_shape)
        local = full if self.indices is None else full.index_select(self.dim, self.indices)
        return local * self.scale if local.is_floating_point() else local.clone()


class FakeWeight(torch.Tensor):
    """A matrix, or a view of one, with strides but no memory. Only an `Interpreter` can use it.

    One that was computed from other weights has no `spec`.
    """

    meta: torch.Tensor
    spec: WeightSpec | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def wrap(cls, meta: torch.Tensor, spec: WeightSpec | None) -> FakeWeight:
        geometry, cpu = (meta.shape, meta.stride(), meta.storage_offset()), torch.device("cpu")
        fake = cls._make_wrapper_subclass(cls, *geometry, dtype=meta.dtype, device=cpu)
        fake.meta, fake.spec = meta, spec
        return fake

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} was applied to a weight that has no values")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FakeWeight({list(self.shape)})"


def make_fake_model(
    model: nn.Module, make_tensor: Callable[[torch.Tensor, bool], torch.Tensor], eager: bool
) -> nn.Module:
    """Copy the module tree with other tensors, so that a forward pass leaves `model` unchanged.

    `make_tensor` gets each tensor, and whether it is persistent. With `eager`, attention is
    computed with plain operators, for a model whose own kernel does not run on the CPU.
    """
    copies: dict[int, Any] = {id(each): object.__new__(type(each)) for each in model.modules()}
    config_memo: dict[int, Any] = {}

    def copy_members(members: Mapping[str, Any], transient: Collection[str] = ()) -> dict[str, Any]:
        for name, member in members.items():
            if member is not None and id(member) not in copies:
                copies[id(member)] = make_tensor(member, name not in transient)
        return {name: copies.get(id(member)) for name, member in members.items()}

    def copy_attribute(value: Any) -> Any:
        if type(value) in _PLAIN_CONTAINERS:  # A module has a dozen, and `copy.copy` is slow.
            return value.copy()
        if isinstance(value, types.MethodType) and id(value.__self__) in copies:
            return types.MethodType(value.__func__, copies[id(value.__self__)])
        if eager and isinstance(value, PreTrainedConfig):
            return copy.deepcopy(value, config_memo)
        if isinstance(value, dict | set):
            return copy.copy(value)
        return copies.get(id(value), value)

    # All tensors are copied first, since a plain attribute may refer to one in any module.
    for module in model.modules():
        vars(copies[id(module)]).update(
            _parameters=copy_members(module._parameters),
            _buffers=copy_members(module._buffers, module._non_persistent_buffers_set),
            _modules=copy_members(module._modules),
        )
    for module in model.modules():
        for name, value in vars(module).items():
            vars(copies[id(module)]).setdefault(name, copy_attribute(value))
    fake_model: nn.Module = copies[id(model)]
    for module in fake_model.modules():
        _enable_all_adapters(module)
        if eager and isinstance(module, PreTrainedModel):
            module.set_attn_implementation("eager")
    return fake_model


def _enable_all_adapters(layer: Any) -> None:
    """A peft adapter that is inactive now may be activated later, so it must be sharded too."""
    if hasattr(type(layer), "get_base_layer") and hasattr(type(layer), "_disable_adapters"):
        tables = (getattr(layer, name) for name in layer.adapter_layer_names)
        names = list(dict.fromkeys(name for table in tables for name in table))
        vars(layer).update(_disable_adapters=False, _active_adapter=names, merged_adapters=[])
