"""Checkpoints of a model and its optimizer, which resume at any world size, under any strategy.

Besides the shards, a state has one record: a dict of everything else, saved as a tensor of bytes.
"""

from __future__ import annotations

import io
import os
import pickle
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.optim import Optimizer

import loadstone
from loadstone import CheckpointError, OptionError
from loadstone_fsdp.adapter_state import get_adapter_state, set_adapter_state, set_trainable
from loadstone_fsdp.dcp_planner import LocalShard, ShardLoadPlanner, ShardSavePlanner
from loadstone_fsdp.dcp_storage import StateReader, StateWriter, as_checkpoint_error, prepare_folder
from loadstone_fsdp.optimizer_state import allocate_optimizer_state, split_optimizer_state
from loadstone_fsdp.process_group import fail_together, get_cpu_group, is_main_rank
from loadstone_fsdp.sharding import reshard

_VERSION = 1
_RECORD_KEY = "loadstone"


def save_state(
    model: nn.Module,
    optimizer: Optimizer | None,
    folder: str | os.PathLike[str],
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write what training needs to resume. Call it on every rank, with a folder that all share.

    Each rank writes its own shards. Whenever this stops, the folder holds the state that it held
    before or this one, and a second writer is refused meanwhile. Low-bit weights, and the frozen
    base of a ``PeftModel``, are left out.

    Args:
        extra: plain values and tensors, such as the step and a scheduler's ``state_dict()``.
            `load_state` returns those of the main rank.
    """
    model, group = _prepare_model(model)
    path = Path(folder).expanduser()
    with fail_together(group):
        stepped = optimizer.state if optimizer is not None else {}
        trained = {name for name, param in model.named_parameters() if param in stepped}
        model_shards = _find_model_shards(model, trained)
        shards = {f"model.{name}": shard for name, shard in model_shards.items()}
        record: dict[str, Any] = {"version": _VERSION, "extra": dict(extra or {})}
        record["adapters"] = get_adapter_state(model)
        if optimizer is not None:
            record["optimizer"], optimizer_shards = split_optimizer_state(optimizer, model_shards)
            shards |= optimizer_shards
        data = _serialize_record(record)  # Every rank checks its own `extra`.
        if is_main_rank(group):
            shards[_RECORD_KEY] = LocalShard.full(data)
    with ExitStack() as lock:
        with fail_together(group), as_checkpoint_error(f"Cannot save to {path}"):
            if is_main_rank(group):
                lock.enter_context(prepare_folder(path))
        # No rank returns while the lock is held, so any of them may write there next.
        with fail_together(group), lock, as_checkpoint_error(f"Cannot save to {path}"):
            writer, planner = StateWriter(path), ShardSavePlanner()
            ranks = {"process_group": group, "no_dist": group is None}
            state_dict_saver.save(shards, storage_writer=writer, planner=planner, **ranks)


def load_state(
    model: nn.Module, optimizer: Optimizer | None, folder: str | os.PathLike[str]
) -> dict[str, Any]:
    """Put what `save_state` wrote into a model and its optimizer, and return its ``extra``.

    Call it on every rank. The world size and the strategy may differ from those that saved. It
    also restores which peft adapters are active, and which of them train.
    """
    model, group = _prepare_model(model)
    if optimizer is not None:
        # The first forward pass would split a late adapter, and leave its optimizer state whole.
        loadstone.adopt_parameters(model, may_replace=False)
    with fail_together(group):
        reader = StateReader(Path(folder).expanduser())
        record = _read_record(reader)
        saved_names = {key.removeprefix("model.") for key in reader.metadata.state_dict_metadata}
        model_shards = _find_model_shards(model, saved_names)
        shards = {f"model.{name}": shard for name, shard in model_shards.items()}
        _check_keys_and_shapes(shards, reader)
        if optimizer is not None:
            optimizer_state, optimizer_shards = allocate_optimizer_state(
                optimizer, record.get("optimizer"), model_shards, reader
            )
            shards |= optimizer_shards
    with fail_together(group):
        _read_shards(shards, reader)
        if optimizer is not None:
            optimizer.load_state_dict(optimizer_state)
        if adapters := record.get("adapters"):
            set_adapter_state(model, adapters)
    extra: dict[str, Any] = record["extra"]
    return extra


def restore_trainable(model: nn.Module, folder: Path) -> None:
    """Train just the adapters that the saved optimizer has, so that a new optimizer matches it."""
    model, group = _prepare_model(model)
    with fail_together(group):
        record = _read_record(StateReader(folder))
    if record.get("adapters") and "optimizer" in record and hasattr(model, "peft_config"):
        groups = record["optimizer"]["groups"]
        set_trainable(model, {name for each in groups for name in each["params"]})


def _prepare_model(model: nn.Module) -> tuple[nn.Module, dist.ProcessGroup | None]:
    """The model, resharded and without the wrapper of ``torch.compile``, and its process group."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"The first argument is the model, not a {type(model).__name__}.")
    reshard(model)
    return getattr(model, "_orig_mod", model), get_cpu_group(model)


def _find_model_shards(model: nn.Module, trained: Collection[str]) -> dict[str, LocalShard]:
    """The tensors that a state holds. Those in `trained` count even if they are frozen by now."""
    adapters, shards, seen = set(getattr(model, "peft_config", ())), {}, set()

    def is_base_weight(name: str) -> bool:
        # An adapter's frozen weights are saved, since they may be random or have trained earlier.
        return bool(adapters) and name not in trained and adapters.isdisjoint(name.split("."))

    for path, module in model.named_modules():
        tensors: dict[str, torch.Tensor] = {
            name: param
            for name, param in module.named_parameters(recurse=False)
            if param.requires_grad
            or (param.is_floating_point() and not is_base_weight(f"{path}.{name}"))
        }
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                tensors[name] = buffer
        for name, tensor in tensors.items():
            if tensor not in seen:
                seen.add(tensor)
                holding = loadstone.holding(module, name)
                shards[f"{path}.{name}".lstrip(".")] = LocalShard(tensor, holding)
    return shards


def _serialize_record(record: Mapping[str, Any]) -> torch.Tensor:
    buffer = io.BytesIO()
    try:
        torch.save(record, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise OptionError(
            "extra=, and the optimizer's settings, may hold only plain values and tensors, so that "
            "reading them runs no code. Pass an object's state_dict()."
        ) from error
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def _read_record(reader: StateReader) -> dict[str, Any]:
    path = reader.folder
    stored: Any = reader.metadata.state_dict_metadata.get(_RECORD_KEY)
    if stored is None:
        raise CheckpointError(
            f"{path} was not written by save_state. Its weights may load with loadstone.load."
        )
    data = torch.empty(stored.size, dtype=torch.uint8, device="cpu")
    _read_shards({_RECORD_KEY: LocalShard.full(data)}, reader)
    try:
        buffer = io.BytesIO(data.numpy().data)
        record: dict[str, Any] = torch.load(buffer, map_location="cpu", weights_only=True)
    except (pickle.PickleError, RuntimeError) as error:
        raise CheckpointError(f"The record in {path} is damaged, or would run code.") from error
    if record["version"] > _VERSION:
        raise CheckpointError(f"{path} was saved by a later loadstone-fsdp. Upgrade it.")
    return record


def _check_keys_and_shapes(shards: Mapping[str, LocalShard], reader: StateReader) -> None:
    path = reader.folder
    stored: Mapping[str, Any] = reader.metadata.state_dict_metadata
    advice = "Load the model as it was loaded for saving, with the same quantize= and lora=."
    for key in sorted({*shards, *(key for key in stored if key.startswith("model."))}):
        name = key.removeprefix("model.")
        if key not in stored or key not in shards:
            problem = "no values for" if key in shards else "values that the model cannot take for"
            raise CheckpointError(f"{path} has {problem} {name}. {advice}")
        if tuple(stored[key].size) != (shape := shards[key].holding.shape):
            raise CheckpointError(
                f"{name} has shape {list(stored[key].size)} in {path}, and {list(shape)} in the "
                f"model. {advice}"
            )


def _read_shards(shards: dict[str, LocalShard], reader: StateReader) -> None:
    with as_checkpoint_error(f"Cannot read {reader.folder}"):
        planner = ShardLoadPlanner()
        state_dict_loader.load(shards, storage_reader=reader, planner=planner, no_dist=True)
