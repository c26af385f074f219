"""The shapes of an operator's results, from its meta kernel. Each signature is inferred once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

_META = torch.device("meta")


class TensorSpec(NamedTuple):
    """One result. `alias` is the index of the input whose memory it has, if there is one."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    nbytes: int
    alias: int | None = None
    is_input: bool = False


def map_instances(kind: Any, function: Callable[[Any], Any], value: Any) -> Any:
    """Like ``tree_map_only``, which is too slow for the operators of a whole training step."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple):
        mapped = [map_instances(kind, function, each) for each in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    if isinstance(value, dict):
        return {key: map_instances(kind, function, each) for key, each in value.items()}
    return value


def signature(values: Sequence[Any], tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """All that the results' shapes depend on. The tensors among `values` are added to `tensors`."""
    key: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride(), value.storage_offset(), value.dtype))
        elif isinstance(value, list | tuple):
            key.append(signature(value, tensors))
        else:  # 1 equals 1.0 and True, but they give other dtypes.
            key.append((type(value), value))
    return tuple(key)


def infer(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The operator's results, with a `TensorSpec` in place of each tensor."""
    inputs: list[torch.Tensor] = []

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        flat = torch.empty(size, dtype=tensor.dtype, device=_META)
        inputs.append(flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))
        return inputs[-1]

    args, kwargs = map_instances(torch.Tensor, to_meta, (args, kwargs))
    if any(each.name == "device" and each.kwarg_only for each in operator._schema.arguments):
        kwargs["device"] = _META
    kernel = _grouped_mm if operator is torch.ops.aten._grouped_mm.default else operator
    return map_instances(torch.Tensor, lambda t: spec_of(t, inputs), kernel(*args, **kwargs))


def spec_of(tensor: torch.Tensor, inputs: Sequence[torch.Tensor] = ()) -> TensorSpec:
    storage = tensor.untyped_storage()
    alias = next((i for i, each in enumerate(inputs) if each.untyped_storage() is storage), None)
    return TensorSpec(
        tuple(tensor.shape),
        tensor.stride(),
        int(tensor.storage_offset()),
        tensor.dtype,
        storage.nbytes(),
        alias,
        alias is not None and tensor is inputs[alias],
    )


def _grouped_mm(left: torch.Tensor, right: torch.Tensor, offs: Any = None, *_: Any) -> torch.Tensor:
    """torch's meta kernel takes only bfloat16, although the real ones take any floating dtype."""
    if left.ndim != right.ndim:
        return left.new_empty(left.shape[-2], right.shape[-1])
    return left.new_empty(len(left if offs is None else offs), left.shape[-2], right.shape[-1])
