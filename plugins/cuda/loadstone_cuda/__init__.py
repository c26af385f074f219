"""Loadstone's backend for NVIDIA GPUs. Importing it imports no torch."""

from types import ModuleType

from loadstone import DeviceKind, hookimpl


@hookimpl
def select_device() -> DeviceKind:
    return DeviceKind(
        "cuda",
        find=lambda: _devices().find(),
        backend=lambda index: _devices().backend(index),
        priority=40,
        visibility="CUDA_VISIBLE_DEVICES",
        current=lambda: _devices().current(),
        planned=lambda: _devices().planned(),
    )


def _devices() -> ModuleType:
    from loadstone_cuda import devices

    return devices
