"""Running a model that is spread over devices: each part's inputs follow its weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import nn

from loadstone.base.device_map import CPU, DISK
from loadstone.model.blocks import find_blocks


class _MoveInputs(AlignDevicesHook):  # type: ignore[misc]
    def init_hook(self, module: nn.Module) -> nn.Module:
        """The weights are in their places, and accelerate's way of moving them would untie them."""
        return module


def dispatch(model: nn.Module, device_map: Mapping[str, str]) -> None:
    """Set ``hf_device_map``, and hook the modules if they compute on several devices."""
    # A pipeline sends its inputs to the first place, which therefore must not be the disk.
    ordered = sorted(device_map.items(), key=lambda entry: {CPU: 1, DISK: 2}.get(entry[1], 0))
    vars(model)["hf_device_map"] = {name: _as_accelerate_names(place) for name, place in ordered}
    if len(_devices(model)) > 1:
        skip_keys = getattr(model, "_skip_keys_device_placement", None)
        _hook(model, "", set(find_blocks(model).values()), skip_keys)
        own = _one_device(model, recurse=False)
        add_hook_to_module(model, _MoveInputs(own, io_same_device=True, skip_keys=skip_keys))


def _as_accelerate_names(place: str) -> str | int:
    """transformers and peft expect a bare index for a GPU."""
    if place in (CPU, DISK):
        return place
    device, accelerator = torch.device(place), torch.accelerator.current_accelerator()
    is_usual = accelerator is not None and accelerator.type == device.type
    return device.index if is_usual and device.index is not None else place


def _devices(module: nn.Module, recurse: bool = True) -> set[torch.device]:
    return {each.device for each in (*module.parameters(recurse), *module.buffers(recurse))}


def _one_device(module: nn.Module, recurse: bool) -> torch.device | None:
    devices = _devices(module, recurse)
    return devices.pop() if len(devices) == 1 else None


def _hook(module: nn.Module, path: str, blocks: set[str], skip_keys: Any) -> None:
    """A model may call any module outside a block, and not only the outermost on a device."""
    for name, child in module.named_children():
        device = _one_device(child, recurse=True)
        is_callable = type(child).forward is not nn.Module.forward
        if is_callable and (target := device or _one_device(child, recurse=False)):
            add_hook_to_module(child, _MoveInputs(target, skip_keys=skip_keys))
        if not (is_callable and device and path + name in blocks):
            _hook(child, f"{path}{name}.", blocks, skip_keys)
