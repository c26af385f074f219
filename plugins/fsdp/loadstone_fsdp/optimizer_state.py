"""An optimizer's state, keyed by the names of its parameters and sharded as they are.

A parameter's state has two parts. Tensors with a value for each element, such as Adam's moments,
are saved as shards. Everything else, such as the step count, is saved inline in the record.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from loadstone import CheckpointError, OptionError
from loadstone_fsdp.dcp_planner import LocalShard
from loadstone_fsdp.dcp_storage import StateReader
from loadstone_fsdp.sharding import to_local


def split_optimizer_state(
    optimizer: Optimizer, model_shards: Mapping[str, LocalShard]
) -> tuple[dict[str, Any], dict[str, LocalShard]]:
    """The optimizer's entry in the record, and its shards."""
    groups, states, shards = [], {}, {}
    group_names = _find_param_names(optimizer, model_shards)
    for group, names in zip(optimizer.param_groups, group_names, strict=True):
        groups.append({**group, "params": [name for name in names if name is not None]})
        for name in groups[-1]["params"]:
            shard, param = model_shards[name], model_shards[name].tensor
            inline, sharded_keys = {}, []
            for key, value in optimizer.state.get(param, {}).items():
                is_plain = not isinstance(value, DTensor)
                if not torch.is_tensor(value) or (is_plain and value.ndim == 0):
                    inline[key] = value
                elif value.shape == param.shape and to_local(value).shape == shard.values.shape:
                    shards[f"optimizer.{name}.{key}"] = LocalShard(value, shard.holding)
                    sharded_keys.append(key)
                elif is_plain and shard.is_full:
                    inline[key] = value
                else:
                    raise OptionError(
                        f"The optimizer's {key} for {name} has neither one value nor one for each "
                        "element, so it cannot be cut anew. Use an optimizer such as AdamW or SGD."
                    )
            if inline or sharded_keys:
                states[name] = inline, sharded_keys
    return {"kind": _class_name(optimizer), "groups": groups, "states": states}, shards


def allocate_optimizer_state(
    optimizer: Optimizer,
    saved: Mapping[str, Any] | None,
    model_shards: Mapping[str, LocalShard],
    reader: StateReader,
) -> tuple[dict[str, Any], dict[str, LocalShard]]:
    """A state dict for the optimizer, and the shards in it that are still to be read."""
    path, kind = reader.folder, _class_name(optimizer)
    if saved is None or saved["kind"] != kind:
        found = f"that of {saved['kind']}" if saved else "none"
        raise CheckpointError(f"{path} has no state for {kind}: it holds {found}.")
    group_of = {name: i for i, group in enumerate(saved["groups"]) for name in group["params"]}
    group_names = _find_param_names(optimizer, model_shards)
    if unmatched := sorted(group_of.keys() ^ {n for names in group_names for n in names if n}):
        raise CheckpointError(f"Only one of this optimizer and that in {path} has {unmatched[0]}.")

    groups = []
    for group, names in zip(optimizer.param_groups, group_names, strict=True):
        saved_groups = {group_of[name] for name in names if name}
        if len(saved_groups) > 1:
            raise CheckpointError(f"The optimizer in {path} groups its parameters in another way.")
        settings = saved["groups"][saved_groups.pop()] if saved_groups else group
        groups.append({**settings, "params": names})  # Any key can stand for a parameter.
        groups[-1].pop("param_names", None)

    # For a plain scalar parameter, only the other parameters tell a moment from a step count.
    elementwise = {key for _, sharded_keys in saved["states"].values() for key in sharded_keys}
    states, shards = {}, {}
    for name, (inline, sharded_keys) in saved["states"].items():
        shard = model_shards[name]
        state = states[name] = dict(inline)
        for key, value in inline.items():
            if not torch.is_tensor(value):
                continue
            if value.ndim and not shard.is_full:
                raise CheckpointError(
                    f"The optimizer's {key} for {name} in {path} cannot be cut. Resume "
                    "with that parameter whole, as it was saved."
                )
            if isinstance(shard.tensor, DTensor) and key in elementwise and not value.ndim:
                state[key] = torch.full_like(shard.tensor.detach(), value.item())
        for key in sharded_keys:
            stored: Any = reader.metadata.state_dict_metadata[f"optimizer.{name}.{key}"]
            state[key] = torch.zeros_like(shard.tensor.detach(), dtype=stored.properties.dtype)
            shards[f"optimizer.{name}.{key}"] = LocalShard(state[key], shard.holding)
    return {"state": states, "param_groups": groups}, shards


def _find_param_names(
    optimizer: Optimizer, model_shards: Mapping[str, LocalShard]
) -> list[list[str | None]]:
    """The name of each parameter in each group, or None for a frozen one that is not saved."""
    names = {shard.tensor: name for name, shard in model_shards.items()}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(param.requires_grad and param not in names for group in groups for param in group):
        raise OptionError(
            "The optimizer has parameters that are not this model's. Make it from "
            "model.parameters(), after loading or distributing the model."
        )
    return [[names.get(param) for param in group] for group in groups]


def _class_name(optimizer: Optimizer) -> str:
    return type(getattr(optimizer, "optimizer", optimizer)).__name__  # accelerate wraps it.
