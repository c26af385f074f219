"""The visible GPUs, and the backend for each."""

from __future__ import annotations

import functools
import os
from pathlib import Path

import torch

import loadstone
from loadstone import Backend, Encoding, LoadRequest, OptionError, Packing, format_bytes
from loadstone_xpu import VISIBILITY, kernels

_PCI = Path("/sys/bus/pci/devices")
_INTEL, _DISPLAY_CLASS = "0x8086", "0x03"


def find_gpus() -> list[str]:
    if torch.version.xpu is None:
        raise OptionError(
            f"torch {torch.__version__} was built without XPU. Install an XPU build of torch."
        )
    if not torch.xpu.is_available():
        raise OptionError(_explain_no_gpu())
    gpus = map(torch.xpu.get_device_properties, range(torch.xpu.device_count()))
    return [f"{gpu.name}, {format_bytes(gpu.total_memory)}" for gpu in gpus]


def _explain_no_gpu() -> str:
    for variable in VISIBILITY:
        if variable in os.environ:
            return f"No Intel GPU is visible with {variable}={os.environ[variable]!r}."
    if not _PCI.is_dir():
        return "There is no Intel GPU, or its driver is not installed."
    if not any(_is_intel_gpu(node) for node in _PCI.iterdir()):
        return "This machine has no Intel GPU."
    return (
        "There is an Intel GPU, but no driver offers it. Install Intel's Level Zero driver, and "
        "check that this user may open /dev/dri/renderD*. An old GPU may have no such driver."
    )


def _is_intel_gpu(node: Path) -> bool:
    try:
        vendor, kind = (node / "vendor").read_text(), (node / "class").read_text()
    except OSError:  # A sandbox may list a device and hide its files.
        return False
    return vendor.strip() == _INTEL and kind.startswith(_DISPLAY_CLASS)


def current_index() -> int:
    return torch.xpu.current_device() if torch.xpu.is_initialized() else 0


def make_backend(index: int, request: LoadRequest) -> Backend:
    device, gpu = torch.device("xpu", index), torch.xpu.get_device_properties(index)
    has_xccl = torch.distributed.is_available() and torch.distributed.is_xccl_available()
    if request.strategies and not has_xccl and not request.headers_only:
        raise OptionError(
            f"strategy= on XPU needs XCCL, and torch {torch.__version__} was built without it. "
            "The XPU builds for Linux have it."
        )
    optional = {torch.float16: gpu.has_fp16, torch.float64: gpu.has_fp64}
    matrix_units = bool(gpu.has_subgroup_matrix_multiply_accumulate)
    return Backend(
        "xpu",
        device,
        collective="xccl" if has_xccl else "gloo",
        dtypes=(torch.float32, torch.bfloat16, *(dtype for dtype, has in optional.items() if has)),
        pack=functools.partial(pack, matrix_units),
        pack_stack=functools.partial(pack_stack, matrix_units),
        free_memory=functools.partial(_get_free_memory, device, gpu.total_memory),
        synchronize=functools.partial(torch.xpu.synchronize, device),
        activate=functools.partial(torch.xpu.set_device, device),
        runtime=torch.xpu,
    )


def make_planned_backend() -> Backend:
    return Backend(
        "xpu",
        torch.device("xpu"),
        collective="xccl",
        pack=functools.partial(pack, True),
        pack_stack=functools.partial(pack_stack, True),
    )


def pack(matrix_units: bool, encoding: Encoding, rows: int, columns: int) -> Packing | None:
    """Intel tunes oneDNN for these GPUs, so Triton takes only the encodings that it lacks."""
    weight = encoding, rows, columns
    return kernels.pack(*weight) or loadstone.triton_packing(*weight, tensor_cores=matrix_units)


def pack_stack(matrix_units: bool, encoding: Encoding, rows: int, columns: int) -> Packing | None:
    """Triton multiplies all experts in one launch, where oneDNN needs a loop and a host sync."""
    weight = encoding, rows, columns
    return loadstone.triton_packing(*weight, tensor_cores=matrix_units) or kernels.pack(*weight)


def _get_free_memory(device: torch.device, total: int) -> int:
    """Some drivers report all memory as free, so what this process holds also limits it."""
    used = torch.xpu.memory_allocated(device)
    try:
        free = torch.xpu.mem_get_info(device)[0]
    except RuntimeError:  # Integrated GPUs cannot be asked.
        return total - used
    return min(free + torch.xpu.memory_reserved(device), total) - used
