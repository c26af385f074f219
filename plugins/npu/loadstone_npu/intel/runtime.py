"""OpenVINO's runtime: imported without its telemetry, with a compile cache and shared memory."""

from __future__ import annotations

import functools
import importlib
import math
import os
import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import platformdirs
import torch

from loadstone import LoadstoneWarning

_CACHE_VARIABLE = "LOADSTONE_NPU_CACHE"

_CONVERTER = "openvino.tools.ovc"
_PAGE = 4096
_SIMULATION_OPTIONS = {"NPU_USE_NPUW": "YES", "NPUW_DEVICES": "CPU", "NPUW_ONLINE_PIPELINE": "NONE"}
_PACKED_WEIGHTS = "NPU_COMPILER_DYNAMIC_QUANTIZATION"
_IMPORT_LOCK = threading.Lock()


def openvino() -> Any:
    """The ``openvino`` module, without the model converter.

    Importing the package imports the converter, which at once reports the import to an analytics
    service. The package goes on without it if that import fails, as it does while its name is
    bound to None. Whoever asks for ``openvino.convert_model`` later still gets it.
    """
    with _IMPORT_LOCK:
        if "openvino" in sys.modules:
            return importlib.import_module("openvino")
        modules: dict[str, Any] = sys.modules
        modules[_CONVERTER] = None
        try:
            module = importlib.import_module("openvino")
        finally:
            del modules[_CONVERTER]
        vars(module).setdefault("__getattr__", _import_converter)
        return module


def _import_converter(name: str) -> Any:
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_CONVERTER).convert_model


class Runtime:
    """The NPU, or with `simulated` the CPU behind OpenVINO's NPU plugin."""

    def __init__(self, simulated: bool):
        self.simulated = simulated
        self.ov = openvino()
        self._core = self.ov.Core()
        if simulated:
            # On processors that have bfloat16 it would be the default, and coarser than the NPU.
            self._core.set_property("CPU", {"INFERENCE_PRECISION_HINT": "f32"})

    @functools.cached_property
    def device_name(self) -> str | None:
        """The NPU's name; None if its driver shows none."""
        if self.simulated:
            return "Intel NPU, simulated on the CPU"
        # Asking the whole core would start the drivers of every GPU too.
        if not self._core.get_property("NPU", "AVAILABLE_DEVICES"):
            return None
        return str(self._core.get_property("NPU", "FULL_DEVICE_NAME"))

    def compile(self, model: Any, low_bit: bool) -> Any:
        options = {"CACHE_DIR": _prepare_cache(_find_cache_folder())}
        if self.simulated:
            options |= _SIMULATION_OPTIONS
        elif low_bit and _PACKED_WEIGHTS in self._core.get_property("NPU", "SUPPORTED_PROPERTIES"):
            # The compiler then multiplies by packed inputs, rather than expanding them first.
            options[_PACKED_WEIGHTS] = "YES"
        return self._core.compile_model(model, "NPU", options)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Memory that both torch and the NPU read in place.

        Every driver reads what it allocated itself. If it has no more to give, whole pages are the
        next best: recent drivers map them, and older ones copy through one buffer for each graph.
        """
        size = math.prod(shape) * dtype.itemsize
        if size < _PAGE:
            return torch.empty(shape, dtype=dtype, device="cpu")
        memory = None if self.simulated else self._allocate_in_driver(size)
        if memory is None:
            pages = torch.empty(size + _PAGE, dtype=torch.uint8, device="cpu").numpy()
            memory = pages[-pages.ctypes.data % _PAGE :][:size]
        return torch.from_numpy(memory).view(dtype).view(shape)

    def _allocate_in_driver(self, size: int) -> Any:
        try:
            context = self._core.get_default_context("NPU")
            return context.create_host_tensor(self.ov.Type.u8, self.ov.Shape([size])).data
        except RuntimeError:
            return None

    def share(self, tensor: torch.Tensor, shape: Sequence[int], element: str) -> Any:
        """A contiguous tensor's own bytes as an OpenVINO tensor."""
        data = tensor.detach().view(-1).view(torch.uint8).numpy()
        return self.ov.Tensor(data, self.ov.Shape(shape), getattr(self.ov.Type, element))


@functools.cache
def runtime(simulated: bool) -> Runtime:
    return Runtime(simulated)


def _find_cache_folder() -> Path:
    if folder := os.environ.get(_CACHE_VARIABLE):
        return Path(folder).expanduser()
    return platformdirs.user_cache_path("loadstone", appauthor=False) / "npu"


@functools.cache
def _prepare_cache(folder: Path) -> str:
    """The folder, or the empty name that turns OpenVINO's cache off."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # tempfile is avoided, since on Windows it retries a forbidden folder for hours.
        trial = folder / f"trial-{os.getpid()}"
        trial.touch()
        trial.unlink(missing_ok=True)
    except OSError as error:
        warnings.warn(
            f"Compiled NPU graphs are not cached, because {folder} cannot be written: {error}. "
            f"Set {_CACHE_VARIABLE} to another folder.",
            LoadstoneWarning,
            stacklevel=1,
        )
        return ""
    return str(folder)
