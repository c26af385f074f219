"""The suite for a backend and its kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch

import loadstone
from loadstone.base.errors import OptionError
from loadstone.base.quantization import Quantization
from loadstone.base.request import LoadRequest
from loadstone.devices.backend import Backend, DeviceKind
from loadstone.lowbit.symmetric import SymmetricInt
from loadstone.plugins.device_selection import DeviceRequest, visible_devices
from loadstone.plugins.manager import PluginManager
from loadstone.testing.comparisons import (
    HALF,
    inputs_for,
    logits,
    require,
    require_close,
    require_equal,
    weights_of,
    with_weights_of,
)
from loadstone.testing.models import tiny_model
from loadstone.testing.packings import check_packing, check_stack
from loadstone.testing.suite import Options, Suite

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# One that kernels like, and one that fills no tile and no group.
_SHAPES = ((128, 256), (50, 200))


class BackendSuite(Suite):
    """Set `plugin` and `device`. Tests that need the device skip, with the reason, if it is absent.

    Attributes:
        device: as `loadstone.load` takes it.
    """

    device: str

    @pytest.fixture
    def model(self) -> Any:
        """Wide enough for the groups and tiles of kernels."""
        return tiny_model(hidden_size=128, intermediate_size=256, num_hidden_layers=1)

    @pytest.fixture
    def _options(self, options: Options, _manager: PluginManager) -> Options:
        return {**options, "device": self.device, "plugins": _manager}

    @pytest.fixture
    def _backend(self, _manager: PluginManager) -> Backend:
        try:
            offer = self._offer(_manager)
            if isinstance(offer, Backend):
                return offer
            visible_devices(str(self._info(_manager)), offer)
        except OptionError as absence:
            pytest.skip(f"No {self.device}: {absence}")
        return offer.backend(DeviceRequest.of(self.device).index or 0)

    def _offer(self, manager: PluginManager) -> Backend | DeviceKind:
        request = LoadRequest("a model", device=self.device)
        name = DeviceRequest.of(self.device).name
        offers: list[Backend | DeviceKind] = [
            offer
            for offer in self._answers(
                manager, "select_device", device=self.device, request=request
            )
            if isinstance(offer, Backend) or name in (offer.name, *offer.aliases)
        ]
        require(offers, f"The plugin offers no device named {name!r}.")
        return offers[0]

    def test_the_device_is_found_or_its_absence_explained(self, _manager: PluginManager) -> None:
        try:
            offer = self._offer(_manager)
            found = [offer.name] if isinstance(offer, Backend) else offer.find()
        except OptionError as absence:
            require(str(absence), "Say what is missing, and the way out.")
        else:
            listed = found and not isinstance(found, str) and all(isinstance(x, str) for x in found)
            require(listed, f"find must list the devices or raise OptionError, not give {found!r}.")

    def test_other_names_are_not_claimed(self, _manager: PluginManager) -> None:
        request = LoadRequest("a model", device="no-such-device")
        answers = self._answers(_manager, "select_device", device=request.device, request=request)
        claimed = any(isinstance(answer, Backend) for answer in answers)
        require(not claimed, "Answer a Backend only if `device` means yours, or a DeviceKind.")

    def test_memory_is_allocated_as_asked(self, _backend: Backend) -> None:
        free = _backend.free_memory()
        require(free is None or (isinstance(free, int) and free >= 0), f"free_memory: {free!r}")
        for shape, dtype in (((3, 5), torch.float32), ((), torch.int32), ((0, 4), torch.uint8)):
            tensor = _allocate(_backend, shape, dtype)
            found = tensor.shape, tensor.dtype, tensor.device.type, tensor.is_contiguous()
            require(found == (shape, dtype, _backend.device.type, True), f"allocate gave {found}.")

    @pytest.mark.parametrize("dtype", _DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
    def test_dense_weights_arrive_and_compute(
        self, _backend: Backend, model: Any, dtype: torch.dtype, _folder: Path, _options: Options
    ) -> None:
        if dtype not in _dtypes(_backend):
            pytest.skip(f"{_backend.name} has no {dtype}.")
        loaded = loadstone.load(_folder, **_options, dtype=dtype, mmap=False)
        places = {tensor.device.type for tensor in (*loaded.parameters(), *loaded.buffers())}
        require(places == {_backend.device.type}, f"The model is on {places}.")
        expected = {name: tensor.to(dtype) for name, tensor in model.state_dict().items()}
        require_equal(weights_of(loaded, model), expected, "The weights on the device")
        # Some devices compute in half precision whatever the weights.
        require_close(logits(loaded), logits(model), HALF, "The logits")

    @pytest.mark.parametrize("scheme", ["int4", "int8"])
    def test_low_bit_weights_are_those_of_the_cpu(
        self,
        _backend: Backend,
        model: Any,
        scheme: str,
        _folder: Path,
        _options: Options,
        tmp_path: Path,
    ) -> None:
        group_size = (_backend.group_size or 32) if scheme == "int4" else None
        alike = {"quantize": Quantization(scheme, group_size=group_size)}
        shared = {**_options, **alike, "dtype": _dtypes(_backend)[0]}
        loaded = loadstone.load(_folder, **shared)
        on_cpu = loadstone.load(_folder, **{**shared, "device": "cpu"})
        require_equal(loaded.state_dict(), on_cpu.state_dict(), "The state dict, against the CPU's")
        require_close(logits(loaded), logits(with_weights_of(on_cpu, model)), HALF, "The logits")
        if loaded.can_generate():
            prompt = inputs_for(model, 0)["input_ids"].to(_backend.device)
            loaded.generate(prompt, max_new_tokens=2, do_sample=False)
        loadstone.save(loaded, tmp_path / "saved")
        again = loadstone.load(tmp_path / "saved", **_options)
        require(
            torch.equal(logits(again), logits(loaded)), "Saving and loading changes the logits."
        )

    @pytest.mark.parametrize("bits", [4, 8], ids=["int4", "int8"])
    def test_packings_hold_their_fields_and_multiply(self, _backend: Backend, bits: int) -> None:
        encoding = SymmetricInt(bits, (_backend.group_size or 32) if bits == 4 else None)
        packings = [each for shape in _SHAPES if (each := _backend.pack(encoding, *shape))]
        if not packings:
            pytest.skip(f"{_backend.name} has no kernel for {encoding.name} here.")
        for packing in packings:
            allocate = partial(_allocate, _backend)
            check_packing(packing, allocate, _dtypes(_backend), sent=not _backend.offloads)

    @pytest.mark.parametrize("bits", [4, 8], ids=["int4", "int8"])
    def test_stacks_multiply_in_one_call(self, _backend: Backend, bits: int) -> None:
        encoding = SymmetricInt(bits, (_backend.group_size or 32) if bits == 4 else None)
        packings = [_backend.packing(encoding, *shape, stacked=True) for shape in _SHAPES]
        if not any(packing.has_grouped_linear for packing in packings):
            pytest.skip(f"{_backend.name} has no grouped_linear for {encoding.name} here.")
        for packing in packings:
            check_stack(packing, partial(_allocate, _backend), _dtypes(_backend))


def _dtypes(backend: Backend) -> list[torch.dtype]:
    return [dtype for dtype in _DTYPES if backend.dtypes is None or dtype in backend.dtypes]


def _allocate(backend: Backend, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if backend.allocate is None:
        return torch.empty(shape, dtype=dtype, device=backend.device)
    return backend.allocate(shape, dtype)
