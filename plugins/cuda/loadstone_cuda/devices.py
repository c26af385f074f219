"""Finding the GPUs, and what each can do."""

from __future__ import annotations

import functools
import os
import re

import torch

from loadstone import Backend, Encoding, OptionError, Packing, SymmetricInt, format_bytes
from loadstone_cuda import int4, int8

# PyTorch's int4 kernel needs bfloat16 tensor cores, and Triton supports nothing older.
_AMPERE = (8, 0)
_VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def find() -> list[str]:
    if not torch.backends.cuda.is_built():
        raise OptionError(
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
        )
    if not torch.cuda.is_available():
        raise OptionError(_why_none())
    return [_describe(index) for index in range(torch.cuda.device_count())]


def _why_none() -> str:
    # is_available() swallows the reason, and initialising raises it.
    try:
        torch.cuda.init()
        said = ""
    except RuntimeError as error:
        said = " ".join(str(error).split()).rstrip(".")
    if "driver" in said.lower():
        return f"The GPU driver is missing, or does not suit this build of torch: {said}."
    for variable in _VISIBILITY:
        if variable in os.environ:
            return f"No GPU is visible with {variable}={os.environ[variable]!r}."
    return f"There is no GPU, or this container was not given one{f': {said}' * bool(said)}."


def _describe(index: int) -> str:
    card = torch.cuda.get_device_properties(index)
    return f"{card.name}, {format_bytes(card.total_memory)}, capability {card.major}.{card.minor}"


def current() -> int:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else 0


def backend(index: int) -> Backend:
    device, card = torch.device("cuda", index), torch.cuda.get_device_properties(index)
    capability, rocm = (card.major, card.minor), torch.version.hip is not None
    if not rocm:
        _check_build(card.name, capability)
    has_nccl = torch.distributed.is_available() and torch.distributed.is_nccl_available()
    return Backend(
        "cuda",
        device,
        collective="nccl" if has_nccl else "gloo",
        pack=functools.partial(pack, capability, rocm),
        free_memory=functools.partial(_free_memory, device),
        synchronize=functools.partial(torch.cuda.synchronize, device),
        activate=functools.partial(torch.cuda.set_device, device),
        runtime=torch.cuda,
    )


def planned() -> Backend:
    packer = functools.partial(pack, _AMPERE, False)
    return Backend("cuda", torch.device("cuda"), collective="nccl", pack=packer)


def _check_build(name: str, capability: tuple[int, int]) -> None:
    """Otherwise the first operator would fail, with "no kernel image is available"."""
    built = [divmod(int(n), 10) for n in re.findall(r"\d+", " ".join(torch.cuda.get_arch_list()))]
    if built and capability < min(built):
        raise OptionError(
            f"{name} has capability {capability[0]}.{capability[1]}, and torch {torch.__version__} "
            f"was built for {min(built)[0]}.{min(built)[1]} and later. Install a build of torch "
            "for an older CUDA."
        )


def _free_memory(device: torch.device) -> int:
    """What the driver has left, and what torch holds without using it."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def pack(
    capability: tuple[int, int], rocm: bool, encoding: Encoding, rows: int, columns: int
) -> Packing | None:
    if not isinstance(encoding, SymmetricInt) or capability < _AMPERE:
        return None
    if encoding.bits == 8 and encoding.group_size is None:
        return int8.Int8(encoding, rows, columns)
    # On ROCm the same operator has another layout.
    if encoding.bits == 4 and encoding.group_size in int4.GROUP_SIZES and not rocm:
        return int4.Int4(encoding, rows, columns)
    return None
