"""Intel's NPUs, through OpenVINO. To torch the model is on the CPU, whose memory the NPU shares."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING

from loadstone import Backend, DeviceKind, LoadRequest, Lora, OptionError
from loadstone_npu.intel import probe

if TYPE_CHECKING:
    import torch

NAME = "intel-npu"
#: The attribute that marks a layer as computing on the NPU.
NPU_MARKER = "_npu_simulated"

_SIMULATE = "LOADSTONE_NPU_SIMULATE"
_SIMULATE_HINT = f"To try the same graphs on the CPU, set {_SIMULATE}=1."
_GROUP_SIZE = 128


def device_kind(request: LoadRequest) -> DeviceKind:
    backend = functools.partial(_make_backend, request)
    return DeviceKind(
        NAME, _find_devices, lambda index: backend(), priority=20, aliases=["npu"], planned=backend
    )


def is_simulated() -> bool:
    value = os.environ.get(_SIMULATE, "")
    if value not in ("", "0", "1"):
        raise OptionError(f"{_SIMULATE} must be 1 or 0, not {value!r}.")
    return value == "1"


def is_requested(request: LoadRequest) -> bool:
    default = os.environ.get("LOADSTONE_DEVICE", "").strip()
    return request.device != "auto" or default not in ("", "auto")


def check_not_on_npu(model: torch.nn.Module, backend: Backend) -> None:
    """torch sees CPU tensors, so such layers would stay on the NPU whatever the report said."""
    on_npu = (module for module in model.modules() if NPU_MARKER in vars(module))
    if any(p.is_cpu or p.is_meta for module in on_npu for p in module.parameters()):
        raise OptionError(
            f"This {type(model).__name__} computes on the Intel NPU, and cannot be moved to "
            f"{backend.name}. Pass device='npu', or load it anew with device={backend.name!r}."
        )


def _find_devices() -> list[str]:
    simulated = is_simulated()
    if not simulated and (obstacle := probe.find_obstacle()):
        raise OptionError(f"{obstacle} {_SIMULATE_HINT}")
    from loadstone_npu.intel.runtime import runtime

    try:
        name = runtime(simulated).device_name
    except ImportError as error:
        raise OptionError(
            f"The Intel NPU needs the package openvino, which does not load: {error}. Install it "
            "with `pip install openvino`."
        ) from error
    except RuntimeError as error:
        raise OptionError(f"OpenVINO cannot start its NPU plugin: {error}") from error
    if name is None:
        raise OptionError(
            "The NPU's driver is missing or too old: OpenVINO finds no device. Install Intel's "
            f"current NPU driver, which on Linux is linux-npu-driver. {_SIMULATE_HINT}"
        )
    return [name]


def _refuse_training(request: LoadRequest) -> None:
    if request.strategies:
        raise OptionError(
            "The Intel NPU is one device for inference, so it takes no strategy=. Shard or train "
            "on the CPU or on GPUs."
        )
    if any(not isinstance(lora, Lora) or lora.trainable for lora in request.loras):
        raise OptionError(
            "The Intel NPU cannot train, and lora= asks for an adapter to train. Train it on the "
            "CPU or a GPU; a saved adapter then loads on the NPU."
        )
    signs_of_training = {
        "freeze=": request.freeze,
        "weights=False": not request.weights,
        "a job of several ranks": request.world_size > 1,
    }
    signs = [sign for sign, is_present in signs_of_training.items() if is_present]
    if request.device == "auto" and signs:
        raise OptionError(
            f"The Intel NPU cannot train, which {signs[0]} suggests. "
            "For inference, pass device='npu'."
        )


def _make_backend(request: LoadRequest) -> Backend:
    import torch

    from loadstone_npu.intel.packing import pack
    from loadstone_npu.intel.runtime import runtime

    _refuse_training(request)
    simulated = is_simulated()
    return Backend(
        NAME,
        torch.device("cpu"),
        dtypes=[torch.float16, torch.bfloat16, torch.float32],
        group_size=_GROUP_SIZE,
        pack=functools.partial(pack, simulated),
        allocate=lambda shape, dtype: runtime(simulated).allocate(shape, dtype),
        offloads=True,
    )
