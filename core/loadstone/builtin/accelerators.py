"""Accelerators that have no plugin installed.

One that needs none, such as MPS or XLA, gets a generic backend: weights are converted on the CPU
and copied whole, and low-bit layers dequantize. The others get a placeholder just below their
plugin's priority, which says what to install.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from loadstone import Backend, DeviceKind, OptionError, hookimpl

# These device types belong to another `DeviceKind`, or hold no values.
_NOT_GENERIC = ("cpu", "meta", "cuda", "xpu", "npu", "mps", "xla")
# This is where Windows lists the drivers of its "compute accelerators".
_DRIVERS = r"SYSTEM\CurrentControlSet\Control\Class\{f01a9d53-3ff6-48d2-9f97-c8a7004be10c}"


@hookimpl
def select_device(device: str) -> Iterator[DeviceKind]:
    import torch

    yield _placeholder("cuda", "cuda", 39, lambda: _list_devices("cuda"))
    yield _placeholder("xpu", "xpu", 29, lambda: _list_devices("xpu"))
    yield _placeholder("intel-npu", "npu", 19, _intel_npus)
    yield _placeholder("ascend", "npu", 19, lambda: _list_devices("npu"))
    yield DeviceKind("mps", _find_mps, _mps_backend)
    yield DeviceKind("xla", functools.partial(_find_xla, device.startswith("xla")), _xla_backend)
    # This is the accelerator that torch was built for, or that an extension registered.
    other = torch.accelerator.current_accelerator()
    if other is not None and other.type not in _NOT_GENERIC:
        find = functools.partial(_find_generic, other.type)
        backend = functools.partial(_generic_backend, other.type)
        yield DeviceKind(other.type, find, backend, current=torch.accelerator.current_device_index)


def _placeholder(
    name: str, plugin: str, priority: int, probe: Callable[[], list[str]]
) -> DeviceKind:
    advice = (
        f"It needs the plugin loadstone-{plugin}: run `pip install ./plugins/{plugin}` in a clone "
        "of Loadstone."
    )

    def find() -> list[str]:
        if found := probe():
            return found
        raise OptionError(f"{advice} The plugin will say if anything else is missing.")

    def refuse(index: int) -> Backend:
        raise OptionError(advice)

    aliases = [plugin] if plugin != name else []
    return DeviceKind(name, find, refuse, priority=priority, aliases=aliases)


def _list_devices(name: str) -> list[str]:
    import torch

    module = getattr(torch, name, None)
    if module is None or not module.is_available():
        return []
    return [f"{name}:{index}" for index in range(module.device_count())]


def _intel_npus(
    nodes: Path = Path("/sys/class/accel"), dev: Path = Path("/dev/accel")
) -> list[str]:
    """The Intel NPUs that have a driver. A container sees its host's in sysfs, but not in /dev."""
    if sys.platform == "win32":
        import winreg

        found, root = [], winreg.HKEY_LOCAL_MACHINE
        with contextlib.suppress(OSError), winreg.OpenKey(root, _DRIVERS) as drivers:
            for index in range(winreg.QueryInfoKey(drivers)[0]):
                name = winreg.EnumKey(drivers, index)
                # Beside the drivers lie keys that only the system may open.
                with contextlib.suppress(OSError), winreg.OpenKey(drivers, name) as driver:
                    found.append(str(winreg.QueryValueEx(driver, "MatchingDeviceId")[0]))
        return [device for device in found if "ven_8086" in device.lower()]
    return [
        str(dev / node.name)
        for node in sorted(nodes.glob("accel*"))
        if (node / "device/driver").resolve().name == "intel_vpu" and (dev / node.name).exists()
    ]


def _find_generic(name: str) -> list[str]:
    if found := _list_devices(name):
        return found
    raise OptionError(f"torch supports {name}, but finds no such device or no driver for it.")


def _generic_backend(name: str, index: int) -> Backend:
    import torch

    device, collective = torch.device(name, index), "gloo"
    if torch.distributed.is_available():
        collective = torch.distributed.Backend.default_device_backend_map.get(name, collective)
    return Backend(
        name,
        device,
        collective=collective,
        synchronize=lambda: torch.accelerator.synchronize(device),
        activate=lambda: torch.accelerator.set_device_index(index),
        whole_tensors=True,
    )


def _find_mps() -> list[str]:
    import torch

    if not torch.backends.mps.is_built():
        raise OptionError(f"torch {torch.__version__} was built without MPS, which is for macOS.")
    if not torch.backends.mps.is_available():
        raise OptionError(
            "MPS needs a Mac with Apple silicon and a macOS that this torch supports."
        )
    return ["Apple GPU"]


def _mps_backend(index: int) -> Backend:
    import torch

    return Backend(
        "mps",
        torch.device("mps", 0),
        dtypes=(torch.float32, torch.bfloat16, torch.float16),
        synchronize=torch.mps.synchronize,
        whole_tensors=True,
    )


def _find_xla(is_requested: bool) -> list[str]:
    if importlib.util.find_spec("torch_xla") is None:
        raise OptionError("It needs the package torch_xla, of the same version as torch.")
    torch_xla = importlib.import_module("torch_xla")
    hardware = importlib.import_module("torch_xla.runtime").device_type()
    if hardware in (None, "CPU") and not is_requested:
        raise OptionError("XLA has only the CPU here. To use it all the same, pass device='xla'.")
    return [f"{device} ({hardware})" for device in torch_xla.devices()]


def _xla_backend(index: int) -> Backend:
    torch_xla = importlib.import_module("torch_xla")
    return Backend(
        "xla",
        torch_xla.devices()[index],
        collective="xla",
        synchronize=lambda: torch_xla.sync(wait=True),
        activate=_register_xla_collectives,
        whole_tensors=True,
    )


def _register_xla_collectives() -> None:
    importlib.import_module("torch_xla.distributed.xla_backend")
