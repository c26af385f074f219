"""Loadstone's backend for NVIDIA GPUs. Importing it imports no torch."""

import os
from types import ModuleType

from loadstone import DeviceKind, hookimpl

VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


@hookimpl
def select_device() -> DeviceKind:
    return DeviceKind(
        "cuda",
        find=lambda: _devices().find_gpus(),
        backend=lambda index: _devices().make_backend(index),
        priority=40,
        visibility=next((name for name in VISIBILITY if name in os.environ), VISIBILITY[0]),
        current=lambda: _devices().current_index(),
        planned=lambda: _devices().make_planned_backend(),
    )


def _devices() -> ModuleType:
    from loadstone_cuda import devices

    return devices
