"""An optimizer's state by the names of its parameters, and cut as they are."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from loadstone import CheckpointError, OptionError
from loadstone_fsdp.pieces import Part
from loadstone_fsdp.sharding import local
from loadstone_fsdp.storage import Reader

#: By name, each tensor of the model that is saved, and this rank's part of it.
Tensors = dict[str, tuple[torch.Tensor, Part]]


def _names(optimizer: Optimizer, tensors: Tensors) -> list[list[str | None]]:
    """The name of each parameter in each group; None for a frozen one that is not saved."""
    names = {id(tensor): name for name, (tensor, _) in tensors.items()}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(each.requires_grad and id(each) not in names for group in groups for each in group):
        raise OptionError(
            "The optimizer has parameters that are not this model's. Make it from "
            "model.parameters(), after loading or distributing the model."
        )
    return [[names.get(id(each)) for each in group] for group in groups]


def describe(optimizer: Optimizer, tensors: Tensors, parts: dict[str, Part]) -> dict[str, Any]:
    """Adds the optimizer's large tensors to `parts`, and returns the rest."""
    groups, states = [], {}
    for group, names in zip(optimizer.param_groups, _names(optimizer, tensors), strict=True):
        groups.append({**group, "params": [name for name in names if name is not None]})
        for name in groups[-1]["params"]:
            parameter, part = tensors[name]
            small, large = {}, []
            for key, value in optimizer.state.get(parameter, {}).items():
                is_plain = not isinstance(value, DTensor)
                if not torch.is_tensor(value) or (is_plain and value.ndim == 0):
                    small[key] = value
                elif value.shape == parameter.shape and local(value).shape == part.values.shape:
                    parts[f"optimizer.{name}.{key}"] = Part(local(value), part.holding)
                    large.append(key)
                elif is_plain and part.holding.shape == part.values.shape:
                    small[key] = value
                else:
                    raise OptionError(
                        f"The optimizer's {key} for {name} has neither one value nor one for each "
                        "element, so it cannot be cut anew. Use an optimizer such as AdamW or SGD."
                    )
            if small or large:
                states[name] = small, large
    return {"kind": _kind(optimizer), "groups": groups, "states": states}


def _kind(optimizer: Optimizer) -> str:
    return type(getattr(optimizer, "optimizer", optimizer)).__name__  # accelerate wraps it.


def blank_state(
    optimizer: Optimizer,
    record: Mapping[str, Any],
    tensors: Tensors,
    parts: dict[str, Part],
    reader: Reader,
    path: Path,
) -> dict[str, Any]:
    """A ``state_dict`` for the optimizer, whose large tensors are added to `parts` to be read."""
    saved = record.get("optimizer")
    if saved is None or saved["kind"] != _kind(optimizer):
        held = f"that of {saved['kind']}" if saved else "none"
        raise CheckpointError(f"{path} has no state for {_kind(optimizer)}: it holds {held}.")
    homes = {name: at for at, group in enumerate(saved["groups"]) for name in group["params"]}
    names = _names(optimizer, tensors)
    if odd := sorted(homes.keys() ^ {name for group in names for name in group if name}):
        raise CheckpointError(f"Only one of this optimizer and that in {path} has {odd[0]}.")
    # For a plain scalar parameter, only the other parameters tell a moment from a step count.
    elementwise = {key for _, large in saved["states"].values() for key in large}
    groups, states, count = [], {}, 0
    for group, own in zip(optimizer.param_groups, names, strict=True):
        origins = {homes[name] for name in own if name}
        if len(origins) > 1:
            raise CheckpointError(f"The optimizer in {path} groups its parameters in another way.")
        settings = saved["groups"][origins.pop()] if origins else group
        settings = {key: value for key, value in settings.items() if key != "param_names"}
        groups.append({**settings, "params": list(range(count, count + len(own)))})
        for index, name in enumerate(own, count):
            if name is not None and name in saved["states"]:
                (small, large), (parameter, part) = saved["states"][name], tensors[name]
                states[index] = dict(small)
                for key, value in small.items():
                    if not torch.is_tensor(value):
                        continue
                    if value.ndim and part.holding.shape != part.values.shape:
                        raise CheckpointError(
                            f"The optimizer's {key} for {name} in {path} cannot be cut. Resume "
                            "with that parameter whole, as it was saved."
                        )
                    if isinstance(parameter, DTensor) and key in elementwise and not value.ndim:
                        states[index][key] = torch.full_like(parameter.detach(), value.item())
                for key in large:
                    stored: Any = reader.metadata.state_dict_metadata[f"optimizer.{name}.{key}"]
                    blank = torch.zeros_like(parameter.detach(), dtype=stored.properties.dtype)
                    parts[f"optimizer.{name}.{key}"] = Part(local(blank), part.holding)
                    states[index][key] = blank
        count += len(own)
    return {"state": states, "param_groups": groups}
