"""Whether this machine has an Intel NPU, asked of the system without loading any driver."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_SYSFS, _DEV = Path("/sys"), Path("/dev")
# From Linux's ivpu driver: Meteor, Arrow, Lunar, Panther, Wildcat and Nova Lake. They only tell a
# missing driver from missing hardware: a later NPU is found through its driver.
_PCI_IDS = ("7d1d", "ad1d", "643e", "b03e", "fd3e", "d71d")
_INTEL = "8086"
_WINDOWS_PCI = r"SYSTEM\CurrentControlSet\Enum\PCI"
_WINDOWS_ACCELERATORS = (
    r"SYSTEM\CurrentControlSet\Control\Class\{f01a9d53-3ff6-48d2-9f97-c8a7004be10c}"
)
_NO_HARDWARE = "The hardware is missing: this machine has no Intel NPU."


def find_obstacle() -> str | None:
    """What is missing, or None if it is worth asking OpenVINO."""
    if sys.platform == "win32":
        return _probe_windows()
    return _probe_linux() if sys.platform == "linux" else _NO_HARDWARE


def _probe_linux() -> str | None:
    nodes = [
        _DEV / "accel" / device.name
        for device in _SYSFS.glob("class/accel/accel*")
        if (device / "device" / "driver").resolve().name == "intel_vpu"
    ]
    if any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        return None
    if nodes and nodes[0].exists():
        return f"This user may not open the NPU's {nodes[0]}. Join the group that owns it."
    if nodes:
        return f"The NPU's {nodes[0]} is absent. In a container, pass it in with --device."
    if _has_pci_npu(_SYSFS):
        return "The NPU has no driver. It needs the module intel_vpu of a recent kernel."
    return _NO_HARDWARE


@functools.cache
def _has_pci_npu(sysfs: Path) -> bool:
    return any(map(_is_npu, sysfs.glob("bus/pci/devices/*")))


def _is_npu(device: Path) -> bool:
    try:
        vendor, product = (int((device / name).read_text(), 16) for name in ("vendor", "device"))
    except OSError:  # A sandbox hides it, or it was just unplugged.
        return False
    return f"{vendor:04x}" == _INTEL and f"{product:04x}" in _PCI_IDS


def _probe_windows() -> str | None:
    winreg = importlib.import_module("winreg")

    def list_subkeys(path: str) -> Iterator[str]:
        # The registry ends a listing with the error that it gives for an absent key.
        with contextlib.suppress(OSError), winreg.OpenKey(root, path) as key:
            for index in itertools.count():
                yield winreg.EnumKey(key, index)

    root, vendor = winreg.HKEY_LOCAL_MACHINE, f"ven_{_INTEL}"
    for driver in list_subkeys(_WINDOWS_ACCELERATORS):
        path = rf"{_WINDOWS_ACCELERATORS}\{driver}"
        # Beside the drivers lie keys that only the system may open.
        with contextlib.suppress(OSError), winreg.OpenKey(root, path) as key:
            if vendor in str(winreg.QueryValueEx(key, "MatchingDeviceId")[0]).lower():
                return None
    known = tuple(f"{vendor}&dev_{product}" for product in _PCI_IDS)
    # OpenVINO has the last word on a known NPU, wherever its driver is registered.
    present = any(device.lower().startswith(known) for device in list_subkeys(_WINDOWS_PCI))
    return None if present else _NO_HARDWARE
