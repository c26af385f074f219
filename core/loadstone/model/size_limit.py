"""How large a model a checkpoint could fill, so that a config far beyond it is never built.

The limits are generous: a config that is only somewhat wrong gets an error that names each tensor.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from loadstone.base.errors import CheckpointError
from loadstone.base.request import LoadRequest
from loadstone.base.units import format_bytes
from loadstone.checkpoint import Checkpoint

_SPARE_PARAMETERS = 4_000
_SPARE_IF_MISSING = 20_000
# Stacked tensors may be split into many, as long as their bytes account for those.
_SPARE_IF_SPLIT = 100_000
_SPARE_ELEMENTS = 1 << 28
_SPARE_LABELS = 1 << 20
_MIN_COMPUTED_BYTES = 256 << 20
_ELEMENTS_PER_BYTE = 16
_DEPTH = re.compile(r"layers?$|depths?$|blocks?$|repeats$")


class OversizedConfig(CheckpointError):
    """A config describes a model that is far larger than its checkpoint."""


@dataclass(frozen=True)
class SizeLimit:
    """A checkpoint's size. `partial` says that the caller lets tensors be missing from it."""

    name: str
    tensors: int
    nbytes: int
    partial: bool

    @classmethod
    def of(cls, checkpoint: Checkpoint, request: LoadRequest) -> SizeLimit | None:
        if not (request.weights and request.check_memory):
            return None
        nbytes = sum(math.prod(each.shape) * each.dtype.itemsize for each in checkpoint.values())
        return cls(checkpoint.name, len(checkpoint), nbytes, bool(request.allow_missing))

    def check_fields(self, fields: Mapping[str, Any]) -> None:
        """Check a raw config, since its class makes a list entry for each layer and each label."""
        layers = 4 * self.tensors + _SPARE_IF_MISSING
        labels = _SPARE_LABELS + self.nbytes // 64
        for name, value in _integer_fields(fields, ""):
            too_deep = value > layers and _DEPTH.search(name)
            if too_deep or (value > labels and name.endswith("num_labels")):
                self._refuse(f"its {name} is {value:,}")

    def check_parameters(
        self, count: int, elements: int, module: object, last: torch.Tensor
    ) -> None:
        """Check the totals so far, as the parameter `last` is registered."""
        fits_bytes = elements <= _ELEMENTS_PER_BYTE * self.nbytes
        spare = _SPARE_IF_MISSING if self.partial else _SPARE_PARAMETERS
        if count > 4 * self.tensors + (_SPARE_IF_SPLIT if fits_bytes else spare):
            self._refuse(f"it asks for more than {count - 1:,} tensors")
        if not self.partial and elements > _ELEMENTS_PER_BYTE * self.nbytes + _SPARE_ELEMENTS:
            self._refuse(
                f"it asks for at least {elements:,} weights, with a {type(module).__name__} of "
                f"shape {list(last.shape)}"
            )

    def check_call(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Refuse a computed tensor, such as a table of positions, before it is allocated."""
        if func is torch.empty or kwargs.get("device") == "meta":
            return
        limit = max(_MIN_COMPUTED_BYTES, self.nbytes)
        if _max_elements((*args, *kwargs.values())) * torch.float64.itemsize <= limit:
            return
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if any(tensor.is_meta for tensor in tensors):
            return
        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
        try:
            result = func(*args, **(kwargs if tensors else {**kwargs, "device": "meta"}))
        except (RuntimeError, TypeError, ValueError):
            return  # An operator that needs values keeps the size of its inputs.
        if isinstance(result, torch.Tensor) and (size := result.untyped_storage().nbytes()) > limit:
            self._refuse(f"it has the model compute a tensor of {format_bytes(size)}")

    def _refuse(self, reason: str) -> NoReturn:
        raise OversizedConfig(
            f"The config of {self.name} is far larger than its files, which hold {self.tensors:,} "
            f"tensors in {format_bytes(self.nbytes)}: {reason}. Check the sizes in the config, or "
            "pass check_memory=False if they are right."
        )


def _integer_fields(value: object, name: str) -> Iterator[tuple[str, int]]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _integer_fields(each, f"{name}.{key}".lstrip("."))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _integer_fields(each, name)
    elif isinstance(value, int):
        yield name, value


def _max_elements(value: object) -> float:
    """An upper bound on a call's result, whether arguments are taken as sizes or broadcast."""
    if isinstance(value, torch.Tensor):
        return max(1.0, value.numel())
    if isinstance(value, list | tuple):
        return math.prod(map(_max_elements, value))
    return max(1.0, min(abs(value), 1e30)) if isinstance(value, int | float) else 1.0
