"""Loadstone's backend for Intel GPUs, on upstream ``torch.xpu``. Importing it imports no torch."""

import os
from types import ModuleType

from loadstone import DeviceKind, LoadRequest, hookimpl

VISIBILITY = ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR")


@hookimpl
def select_device(request: LoadRequest) -> DeviceKind:
    return DeviceKind(
        "xpu",
        find=lambda: _devices().find_gpus(),
        backend=lambda index: _devices().make_backend(index, request),
        priority=30,
        visibility=next((name for name in VISIBILITY if name in os.environ), VISIBILITY[0]),
        current=lambda: _devices().current_index(),
        planned=lambda: _devices().make_planned_backend(),
    )


def _devices() -> ModuleType:
    from loadstone_xpu import devices

    return devices
