"""Huawei's Ascend NPUs, which ``torch_npu`` makes a torch device."""

from __future__ import annotations

import dataclasses
import importlib
from typing import Any

from loadstone import Backend, DeviceKind, OptionError

NAME = "ascend"

_VISIBLE = "ASCEND_RT_VISIBLE_DEVICES"


def kind() -> DeviceKind:
    return DeviceKind(
        NAME,
        _find,
        _backend,
        priority=20,
        aliases=["npu"],
        visibility=_VISIBLE,
        current=lambda: int(_npu().current_device()),
        planned=lambda: _described(0),
    )


def _npu() -> Any:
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


def _find() -> list[str]:
    npu = _npu()
    if not npu.is_available():
        raise OptionError(
            "torch_npu finds no Ascend device: the hardware or its driver is missing, or "
            f"{_VISIBLE} hides it. `npu-smi info` shows what the driver sees."
        )
    return [str(npu.get_device_name(index)) for index in range(npu.device_count())]


def _described(index: int) -> Backend:
    import torch

    from loadstone_npu.ascend.kernels import pack

    # This is the device type that torch_npu renames to "npu". A plan can name it without that.
    device = torch.device("privateuseone", index)
    dtypes = [torch.float16, torch.bfloat16, torch.float32]
    return Backend(NAME, device, collective="hccl", dtypes=dtypes, pack=pack)


def _backend(index: int) -> Backend:
    import torch

    npu = _npu()

    def free_memory() -> int:
        # Each of these would otherwise start a context on device 0.
        with npu.device(index):
            cached = npu.memory_reserved(index) - npu.memory_allocated(index)
            return int(npu.mem_get_info(index)[0] + cached)

    with npu.device(index):
        wide = [torch.bfloat16, torch.float32] if npu.is_bf16_supported() else [torch.float32]
    return dataclasses.replace(
        _described(index),
        dtypes=[torch.float16, *wide],
        free_memory=free_memory,
        synchronize=lambda: npu.synchronize(index),
        activate=lambda: npu.set_device(index),
        runtime=npu,
    )
