"""The visible GPUs, and the backend for each."""

from __future__ import annotations

import functools
import os
import re

import psutil
import torch

import loadstone
from loadstone import Backend, Encoding, OptionError, Packing, SymmetricInt, format_bytes
from loadstone_cuda import VISIBILITY, int4

_TURING = (7, 5)
# PyTorch's int4 kernel needs bfloat16 tensor cores, and Triton uses none on older cards.
_AMPERE = (8, 0)
# Jetson Thor has both capabilities, because CUDA 13 renumbered it.
_THOR = {(10, 1), (11, 0)}


def find_gpus() -> list[str]:
    if not torch.backends.cuda.is_built():
        raise OptionError(
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
        )
    if not torch.cuda.is_available():
        raise OptionError(_explain_no_gpu())
    return [_describe(index) for index in range(torch.cuda.device_count())]


def _explain_no_gpu() -> str:
    # is_available() swallows the reason, and initialising raises it.
    try:
        torch.cuda.init()
        reason = ""
    except RuntimeError as error:
        reason = " ".join(str(error).split()).rstrip(".")
    if "driver" in reason.lower():
        return f"The GPU driver is missing, or does not suit this build of torch: {reason}."
    for variable in VISIBILITY:
        if variable in os.environ:
            return f"No GPU is visible with {variable}={os.environ[variable]!r}."
    detail = f": {reason}" if reason else ""
    return f"There is no GPU, or this container was not given one{detail}."


def _describe(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name}, {format_bytes(gpu.total_memory)}, capability {gpu.major}.{gpu.minor}"


def current_index() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def make_backend(index: int) -> Backend:
    device, gpu = torch.device("cuda", index), torch.cuda.get_device_properties(index)
    capability, rocm = (gpu.major, gpu.minor), torch.version.hip is not None
    if not rocm:
        _check_build(gpu.name, capability)
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    return Backend(
        "cuda",
        device,
        collective="nccl" if has_nccl else "gloo",
        pack=functools.partial(pack, capability, rocm),
        free_memory=functools.partial(_get_free_memory, device, bool(gpu.is_integrated)),
        synchronize=functools.partial(torch.cuda.synchronize, device),
        activate=functools.partial(torch.cuda.set_device, device),
        runtime=torch.cuda,
    )


def make_planned_backend() -> Backend:
    packer = functools.partial(pack, _AMPERE, False)
    return Backend("cuda", torch.device("cuda"), collective="nccl", pack=packer)


def _check_build(name: str, capability: tuple[int, int]) -> None:
    """Refuse a GPU that torch has no kernels for, before its first operator fails obscurely."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    built = {(int(major), int(minor)) for _, major, minor in targets}
    # Machine code runs on later cards of its own generation, and PTX on all later cards.
    if not built or any(
        (int(major), int(minor)) <= capability
        and (form == "compute" or int(major) == capability[0])
        for form, major, minor in targets
    ):
        return
    if capability in _THOR and built & _THOR:
        return
    listed = ", ".join(f"{major}.{minor}" for major, minor in sorted(built))
    raise OptionError(
        f"{name} has capability {capability[0]}.{capability[1]}, and torch {torch.__version__} was "
        f"built for {listed}. Install a build of torch for "
        f"{'an older' if capability < min(built) else 'a newer'} CUDA."
    )


def _get_free_memory(device: torch.device, integrated: bool) -> int:
    """The driver's free memory, plus what torch's allocator has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if integrated:
        # An integrated GPU shares host memory, and its driver counts the page cache as used.
        return int(psutil.virtual_memory().available) + cached
    return torch.cuda.mem_get_info(device)[0] + cached


def pack(
    capability: tuple[int, int], rocm: bool, encoding: Encoding, rows: int, columns: int
) -> Packing | None:
    if capability >= _TURING:
        tensor_cores = capability >= _AMPERE
        if packing := loadstone.triton_packing(encoding, rows, columns, tensor_cores=tensor_cores):
            return packing
    # On ROCm the same operator has another layout.
    if rocm or capability < _AMPERE or not isinstance(encoding, SymmetricInt):
        return None
    if encoding.bits != 4 or encoding.group_size not in int4.GROUP_SIZES or rows > int4.MAX_ROWS:
        return None
    return encoding.with_bfloat16_scales(int4.Int4, rows, columns)
