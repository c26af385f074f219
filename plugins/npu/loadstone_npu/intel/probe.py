"""Whether this machine has an Intel NPU, asked of the system without loading any driver."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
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


def obstacle() -> str | None:
    """What is missing, or None if it is worth asking OpenVINO."""
    if sys.platform == "win32":
        return _on_windows()
    return _on_linux() if sys.platform == "linux" else _NO_HARDWARE


def _on_linux() -> str | None:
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
    if _on_the_bus(_SYSFS):
        return "The NPU has no driver. It needs the module intel_vpu of a recent kernel."
    return _NO_HARDWARE


@functools.cache
def _on_the_bus(sysfs: Path) -> bool:
    return any(map(_is_npu, sysfs.glob("bus/pci/devices/*")))


def _is_npu(device: Path) -> bool:
    try:
        vendor, product = (int((device / name).read_text(), 16) for name in ("vendor", "device"))
    except OSError:  # A sandbox hides it, or it was just unplugged.
        return False
    return f"{vendor:04x}" == _INTEL and f"{product:04x}" in _PCI_IDS


def _on_windows() -> str | None:
    vendor = f"ven_{_INTEL}"
    for driver in _subkeys(_WINDOWS_ACCELERATORS):
        if vendor in _value(rf"{_WINDOWS_ACCELERATORS}\{driver}", "MatchingDeviceId").lower():
            return None
    known = tuple(f"{vendor}&dev_{product}" for product in _PCI_IDS)
    # OpenVINO has the last word on a known NPU, wherever its driver is registered.
    present = any(device.lower().startswith(known) for device in _subkeys(_WINDOWS_PCI))
    return None if present else _NO_HARDWARE


def _subkeys(path: str) -> list[str]:
    names: list[str] = []
    if sys.platform == "win32":
        import winreg

        # The registry ends a listing with the error that it gives for an absent key.
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            for index in itertools.count():
                names.append(winreg.EnumKey(key, index))
    return names


def _value(path: str, name: str) -> str:
    if sys.platform == "win32":
        import winreg

        # Beside the drivers lie keys that only the system may open.
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as key:
            return str(winreg.QueryValueEx(key, name)[0])
    return ""
