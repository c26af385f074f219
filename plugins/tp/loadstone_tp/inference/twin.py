"""A copy of a model that runs on the CPU with no weights."""

from __future__ import annotations

import copy
import functools
import types
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

_PERIOD = 65521  # A prime, so that no width of a model is a multiple of it.


@functools.cache
def _table() -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(_PERIOD, generator=generator, dtype=torch.float32, device="cpu") + 0.5


def noise_at(key: object, places: torch.Tensor) -> torch.Tensor:
    """Values between 0.5 and 1.5 that depend on the key and on each place alone."""
    return _table()[(places + zlib.crc32(repr(key).encode())) % _PERIOD]


def noise(key: object, count: int) -> torch.Tensor:
    return noise_at(key, torch.arange(count))


@dataclass(frozen=True, eq=False)
class Weight:
    """A parameter or a saved buffer in one twin, which holds these `indices` along `dim`."""

    name: str
    whole: tuple[int, ...]
    dim: int = 0
    indices: torch.Tensor | None = None
    factor: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        if self.indices is None:
            return self.whole
        return *self.whole[: self.dim], len(self.indices), *self.whole[self.dim + 1 :]

    def values(self, whole: torch.Tensor | None = None) -> torch.Tensor:
        if whole is None:
            whole = noise(self.name, torch.Size(self.whole).numel()).view(self.whole)
        own = whole if self.indices is None else whole.index_select(self.dim, self.indices)
        return own * self.factor if own.is_floating_point() else own.clone()


class Ghost(torch.Tensor):
    """A matrix, or a view of one, that has strides and no memory. Only a recorder can use it."""

    meta: torch.Tensor
    weight: Weight | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, meta: torch.Tensor, weight: Weight | None) -> Ghost:
        ghost: Ghost = torch.Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=meta.dtype,
            device=torch.device("cpu"),
        )
        ghost.meta, ghost.weight = meta, weight
        return ghost

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(f"{func} was applied to a weight that has no values")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Ghost({list(self.shape)})"


def twin_of(
    model: nn.Module, stand_in: Callable[[torch.Tensor, bool], torch.Tensor], eager: bool
) -> nn.Module:
    """The same code with other tensors, so that what a forward pass changes is thrown away.

    `stand_in` is given each tensor, and whether it is saved. With `eager`, attention is computed
    with plain operators, for a model whose own kernel does not run on the CPU.
    """
    twins: dict[int, Any] = {id(each): object.__new__(type(each)) for each in model.modules()}

    def table(tensors: Mapping[str, Any], computed: Any) -> dict[str, Any]:
        for name, tensor in tensors.items():
            if tensor is not None and id(tensor) not in twins:
                twins[id(tensor)] = stand_in(tensor, name not in computed)
        return {name: twins.get(id(tensor)) for name, tensor in tensors.items()}

    tables = [
        {
            "_parameters": table(module._parameters, ()),
            "_buffers": table(module._buffers, module._non_persistent_buffers_set),
            "_modules": {name: twins.get(id(child)) for name, child in module._modules.items()},
        }
        for module in model.modules()
    ]
    configs: dict[int, Any] = {}

    def moved(value: Any) -> Any:
        if isinstance(value, types.MethodType) and id(value.__self__) in twins:
            return types.MethodType(value.__func__, twins[id(value.__self__)])
        if eager and isinstance(value, PreTrainedConfig):
            return copy.deepcopy(value, configs)
        if isinstance(value, dict | set) or type(value) is list:
            return copy.copy(value)
        return twins.get(id(value), value)

    for module, own in zip(model.modules(), tables, strict=True):
        vars(twins[id(module)]).update({k: moved(v) for k, v in vars(module).items()}, **own)
    twin: nn.Module = twins[id(model)]
    for part in twin.modules():
        _use_every_adapter(part)
    for part in twin.modules() if eager else ():
        if isinstance(part, PreTrainedModel):
            part.set_attn_implementation("eager")
    return twin


def _use_every_adapter(layer: nn.Module) -> None:
    """One of peft's that is off now may be turned on later, and must have been cut by then."""
    if hasattr(type(layer), "get_base_layer") and hasattr(type(layer), "_disable_adapters"):
        tables = (getattr(layer, name) for name in layer.adapter_layer_names)  # type: ignore[union-attr]
        names = list(dict.fromkeys(name for table in tables for name in table))
        vars(layer).update(_disable_adapters=False, _active_adapter=names, merged_adapters=[])
