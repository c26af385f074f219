"""The CPU backend."""

import os
import platform

from loadstone import Backend, DeviceKind, hookimpl


@hookimpl
def select_device() -> DeviceKind:
    return DeviceKind("cpu", _find, _backend, priority=0)


def _find() -> list[str]:
    return [f"{platform.machine()}, {os.cpu_count()} logical cores"]


def _backend(index: int) -> Backend:
    import torch

    from loadstone.builtin.cpu import kernels, native

    return Backend(
        "cpu",
        torch.device("cpu"),
        pack=lambda *weight: native.pack(*weight) or kernels.pack(*weight),
    )
