"""Showing packed weights to the parts of peft that look for ``target_parameters``.

peft finds those by their names in ``named_parameters``, and passes over a name that is absent.
FSDP, DDP and optimizers call the same method, and must get only the tensors that hold memory. The
arguments are the same, so only the caller tells the two apart.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

# This module of peft walks the whole model, to turn targets that name single experts into stacks.
_CONVERSION = "peft.utils.transformers_weight_conversion"
# This one asks each module for its own parameters, and wraps those that are targeted.
_INJECTION = "peft.tuners.tuners_utils"


def _caller() -> str | None:
    """The Python module whose code has asked, through any of ``nn.Module``'s own methods."""
    frame: FrameType | None = None if is_dynamo_compiling() else sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") in (__name__, nn.Module.__module__):
        frame = frame.f_back
    return None if frame is None else frame.f_globals.get("__name__")


class ListsWeights(nn.Module):
    """A module that shows peft each packed weight in place of its parts, in the dense order."""

    _held: dict[str, Any]

    def _stand_in(self) -> nn.Module:
        parts = {f"{name}_{key}" for name, held in self._held.items() for key in held.keys}
        module = nn.Module()
        module._parameters = {n: getattr(self, n) for n in self._parameters if n not in parts}
        module._modules = self._modules
        return module

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        if not recurse and _caller() == _INJECTION:
            return self._stand_in().named_parameters(prefix, recurse, remove_duplicate)
        return super().named_parameters(prefix, recurse, remove_duplicate)

    def named_modules(self, *args: Any, **options: Any) -> Any:
        if any(held.stack for held in self._held.values()) and _caller() == _CONVERSION:
            return self._stand_in().named_modules(*args, **options)
        return super().named_modules(*args, **options)
