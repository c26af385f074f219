"""What `load_into` and `distribute` require of a model that the caller built."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import OptionError
from loadstone.base.request import LoadRequest
from loadstone.model.holding import is_distributed
from loadstone.model.slots import tied_slots
from loadstone.offload.tensor import OffloadedTensor
from loadstone.pipeline.report import find_report

_DISTRIBUTED_WRAPPERS = ("DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule")


def keep_device(request: LoadRequest, model: nn.Module, leaves: Collection[str]) -> LoadRequest:
    """With ``device="auto"`` a model stays where it is, unless it `leaves` that type of device."""
    if any(isinstance(param, OffloadedTensor) for param in model.parameters()):
        raise OptionError("This model has offloaded weights, which are read-only. Load it again.")
    if request.device != "auto":
        return request
    report = find_report(model)
    if report and not _torch_knows(report.device) and all(p.is_cpu for p in model.parameters()):
        # A backend such as Intel's NPU computes from weights that say "cpu".
        return dataclasses.replace(request, device=report.device)
    devices = {str(p.device) for p in model.parameters() if p.device.type not in leaves}
    if len(devices) > 1:
        raise OptionError(f"The module is on {' and '.join(sorted(devices))}. Pass device=.")
    return dataclasses.replace(request, device=devices.pop()) if devices else request


def _torch_knows(device: str) -> bool:
    try:
        torch.device(device)
    except RuntimeError:
        return False
    return True


def check_load_into(module: nn.Module, request: LoadRequest) -> None:
    building = ["model_class", "model_kwargs", "vocab_size", "attn_implementation"]
    if isinstance(module, PreTrainedModel):
        building.append("config")
    for option in building:
        if getattr(request, option) is not None:
            raise OptionError(f"{option}= is for building a model, and this one is built already.")
    if not request.weights:
        raise OptionError("With weights=False, load_into would have nothing to load.")
    check_can_be_filled(module, request, "load_into")


def check_can_be_filled(module: nn.Module, request: LoadRequest, function: str) -> None:
    is_wrapped = is_distributed(module) or any(
        kind.__name__ in _DISTRIBUTED_WRAPPERS
        for each in module.modules()
        for kind in type(each).__mro__
    )
    if request.strategies and is_wrapped:
        raise OptionError(
            f"This {type(module).__name__} is distributed already, and {function} would wrap it a "
            "second time. Give the plain model all its strategies at once, as a list."
        )
    for slot, *_ in tied_slots(module):
        tensor = slot.get()
        if nn.parameter.is_lazy(tensor) or type(tensor.data) is not torch.Tensor:
            raise OptionError(
                f"{slot.name} is a {type(tensor).__name__}, and {function} fills only ordinary "
                "tensors. Load before wrapping the module, and after lazy layers have shapes."
            )
