"""Intel and Ascend NPUs for Loadstone, and Auto classes that use one or refuse."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import loadstone
from loadstone import hookimpl
from loadstone_npu import ascend, intel

if TYPE_CHECKING:
    from collections.abc import Sequence

    import torch

    from loadstone import Backend, DeviceKind, LoadRequest, ModelChange, Param


@hookimpl
def select_device(request: LoadRequest) -> list[DeviceKind]:
    # To torch, "npu" is Ascend, so that comes first.
    return [ascend.device_kind(), intel.device_kind(request)]


@hookimpl
def wrap_model(
    model: torch.nn.Module, params: Sequence[Param], backend: Backend, request: LoadRequest
) -> ModelChange | None:
    if backend.name != intel.NAME:
        intel.check_not_on_npu(model, backend)
        return None
    from loadstone_npu.intel.placement import plan_placement

    return plan_placement(model, params, intel.is_simulated(), intel.is_requested(request))


def __getattr__(name: str) -> Any:
    """The Auto classes are made on first use, since plugin discovery must not import torch."""
    if name == "__all__":
        return [each for each in dir(loadstone) if each.startswith("AutoModel")]
    if not name.startswith("AutoModel"):
        raise AttributeError(f"module 'loadstone_npu' has no attribute {name!r}")
    return getattr(importlib.import_module("loadstone_npu.auto"), name)
