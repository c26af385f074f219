"""The CPU backend."""

from __future__ import annotations

import os
import platform
from typing import TYPE_CHECKING

from loadstone import Backend, DeviceKind, hookimpl

if TYPE_CHECKING:
    from loadstone import Encoding, Packing


@hookimpl
def select_device() -> DeviceKind:
    return DeviceKind("cpu", _find_devices, _make_backend, priority=0)


def _find_devices() -> list[str]:
    return [f"{platform.machine()}, {os.cpu_count()} logical cores"]


def _make_backend(index: int) -> Backend:
    import torch

    from loadstone.builtin.cpu import dense

    return Backend("cpu", torch.device("cpu"), pack=_pack, head_linear=dense.linear)


def _pack(encoding: Encoding, rows: int, columns: int) -> Packing | None:
    from loadstone.builtin.cpu import grouped, kernels, native

    for pack in (native.pack, grouped.pack, kernels.pack):
        if (packing := pack(encoding, rows, columns)) is not None:
            return packing
    return None
