"""Huawei's Ascend NPUs, which ``torch_npu`` makes a torch device."""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any

from loadstone import Backend, DeviceKind, OptionError

NAME = "ascend"

_VISIBILITY = "ASCEND_RT_VISIBLE_DEVICES"


def device_kind() -> DeviceKind:
    return DeviceKind(
        NAME,
        _find_devices,
        _make_backend,
        priority=20,
        aliases=["npu"],
        visibility=_VISIBILITY,
        current=lambda: int(_import_npu().current_device()),
        planned=lambda: _describe_backend(0),
    )


def _import_npu() -> Any:
    """The module that is also ``torch.npu``."""
    try:
        return importlib.import_module("torch_npu").npu
    except (ImportError, OSError, RuntimeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            raise OptionError(
                "Ascend needs the package torch_npu, which is not installed. Install CANN and the "
                "release of torch_npu that matches your torch."
            ) from None
        raise OptionError(
            f"torch_npu does not load: {error}. It needs the torch that it was built for, and "
            "CANN's set_env.sh sourced."
        ) from error


def _find_devices() -> list[str]:
    npu = _import_npu()
    if not npu.is_available():
        raise OptionError(
            "torch_npu finds no Ascend device: the hardware or its driver is missing, or "
            f"{_VISIBILITY} hides it. `npu-smi info` shows what the driver sees."
        )
    return [str(npu.get_device_name(index)) for index in range(npu.device_count())]


def _describe_backend(index: int) -> Backend:
    import torch

    from loadstone_npu.ascend.kernels import pack

    # This is the device type that torch_npu renames to "npu". A plan can name it without that.
    device = torch.device("privateuseone", index)
    dtypes = [torch.float16, torch.bfloat16, torch.float32]
    return Backend(NAME, device, collective="hccl", dtypes=dtypes, pack=pack)


def _make_backend(index: int) -> Backend:
    import torch

    npu = _import_npu()

    def free_memory() -> int:
        # Each of these would otherwise start a context on device 0.
        with npu.device(index):
            cached = npu.memory_reserved(index) - npu.memory_allocated(index)
            return int(npu.mem_get_info(index)[0] + cached)

    with npu.device(index):
        has_bfloat16 = npu.is_bf16_supported()
    backend = _describe_backend(index)
    return dataclasses.replace(
        backend,
        dtypes=backend.dtypes if has_bfloat16 else [torch.float16, torch.float32],
        free_memory=free_memory,
        synchronize=lambda: npu.synchronize(index),
        activate=lambda: npu.set_device(index),
        runtime=npu,
    )
