"""Finding the GPUs, and what each can do."""

from __future__ import annotations

import functools
import os
import re

import psutil
import torch

from loadstone import Backend, Encoding, OptionError, Packing, SymmetricInt, format_bytes
from loadstone_cuda import VISIBILITY

# PyTorch's int4 kernel needs bfloat16 tensor cores, and Triton supports nothing older.
_AMPERE = (8, 0)
# One chip, which CUDA 13 renumbered.
_THOR = {(10, 1), (11, 0)}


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
    for variable in VISIBILITY:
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
        free_memory=functools.partial(_free_memory, device, bool(card.is_integrated)),
        synchronize=functools.partial(torch.cuda.synchronize, device),
        activate=functools.partial(torch.cuda.set_device, device),
        runtime=torch.cuda,
    )


def planned() -> Backend:
    packer = functools.partial(pack, _AMPERE, False)
    return Backend("cuda", torch.device("cuda"), collective="nccl", pack=packer)


def _check_build(name: str, capability: tuple[int, int]) -> None:
    """Otherwise the first operator would fail, with "no kernel image is available"."""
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


def _free_memory(device: torch.device, integrated: bool) -> int:
    """What the driver has left, and what torch holds without using it."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if integrated:
        # It shares the host's memory, where the driver takes the page cache for used.
        return int(psutil.virtual_memory().available) + cached
    return torch.cuda.mem_get_info(device)[0] + cached


def pack(
    capability: tuple[int, int], rocm: bool, encoding: Encoding, rows: int, columns: int
) -> Packing | None:
    if not isinstance(encoding, SymmetricInt) or capability < _AMPERE:
        return None
    # Registering their operators takes time, which a load onto another device should not pay.
    from loadstone_cuda import int4, int8

    if encoding.bits == 8 and encoding.group_size is None:
        return int8.Int8(encoding, rows, columns)
    # On ROCm the same operator has another layout.
    if encoding.bits == 4 and encoding.group_size in int4.GROUP_SIZES and not rocm:
        return int4.Int4(encoding, rows, columns) if rows <= int4.MAX_ROWS else None
    return None
