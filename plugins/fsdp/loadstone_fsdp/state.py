"""Checkpoints of a model and its optimizer, which resume under any layout of ranks."""

from __future__ import annotations

import io
import os
import pickle
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.optim import Optimizer

import loadstone
from loadstone import CheckpointError, OptionError
from loadstone_fsdp.adapters import select, selection_of, train_only
from loadstone_fsdp.failures import together
from loadstone_fsdp.grid import host_group
from loadstone_fsdp.optimizers import Tensors, blank_state, describe
from loadstone_fsdp.pieces import Loading, Part, Saving
from loadstone_fsdp.sharding import local, reshard
from loadstone_fsdp.storage import Reader, Writer, rewriting

_VERSION = 1
_RECORD = "loadstone"


def save_state(
    model: nn.Module,
    optimizer: Optimizer | None,
    folder: str | os.PathLike[str],
    *,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Write what training needs to resume. Call it on every rank, with a folder that all share.

    Each rank writes its own part. Whenever this stops, the folder holds the state that it held
    before or this one, and a second writer is refused meanwhile. Low-bit weights, and the frozen
    base of a ``PeftModel``, are left out.

    Args:
        extra: plain values and tensors, such as the step and a scheduler's ``state_dict()``.
            `load_state` returns those of the first rank.
    """
    group, path = _group_of(model), Path(folder).expanduser()
    first, model = group is None or group.rank() == 0, _resharded(model)
    with together(group):
        stepped = {id(each) for each in optimizer.state} if optimizer is not None else set()
        tensors = _tensors(
            model, {n for n, each in model.named_parameters() if id(each) in stepped}
        )
        parts = {f"model.{name}": part for name, (_, part) in tensors.items()}
        record: dict[str, Any] = {"version": _VERSION, "extra": dict(extra or {})}
        record["adapters"] = selection_of(model)
        if optimizer is not None:
            record["optimizer"] = describe(optimizer, tensors, parts)
        data = _as_bytes(record)
        if first:
            parts[_RECORD] = Part.whole(data)
    with ExitStack() as lock:
        with together(group), _plain_failures(f"Cannot save to {path}"):
            if first:
                lock.enter_context(rewriting(path))
        # No rank returns while the lock is held, so any of them may write there next.
        with together(group), lock, _plain_failures(f"Cannot save to {path}"):
            options = {"process_group": group, "no_dist": group is None}
            state_dict_saver.save({}, storage_writer=Writer(path), planner=Saving(parts), **options)


def load_state(
    model: nn.Module, optimizer: Optimizer | None, folder: str | os.PathLike[str]
) -> dict[str, Any]:
    """Put what `save_state` wrote into a model and its optimizer, and return its ``extra``.

    Call it on every rank. Their number and the strategy may differ from those that saved. The
    peft adapters that were active, and those that trained, are so again.
    """
    group, path = _group_of(model), Path(folder).expanduser()
    model = _resharded(model)
    with together(group):
        reader = Reader(path)
        record, stored = _record_in(reader, path), reader.metadata.state_dict_metadata
        tensors = _tensors(model, {key.removeprefix("model.") for key in stored})
        parts = {f"model.{name}": part for name, (_, part) in tensors.items()}
        _check_fits(parts, stored, path)
        if optimizer is not None:
            state = blank_state(optimizer, record, tensors, parts, reader, path)
    with together(group):
        _read(parts, reader, path)
        if optimizer is not None:
            optimizer.load_state_dict(state)
        if selection := record.get("adapters"):
            select(model, selection)
    extra: dict[str, Any] = record["extra"]
    return extra


def thaw_optimized(model: nn.Module, folder: Path) -> None:
    """Make the adapters train that a state's optimizer has, for one that is about to be made."""
    with together(_group_of(model)):
        record = _record_in(Reader(folder), folder)
    if record.get("adapters") and "optimizer" in record and hasattr(model, "peft_config"):
        groups = record["optimizer"]["groups"]
        train_only(_resharded(model), {name for group in groups for name in group["params"]})


def _group_of(model: nn.Module) -> dist.ProcessGroup | None:
    if not isinstance(model, nn.Module):
        raise OptionError(f"The first argument is the model, not a {type(model).__name__}.")
    return host_group(model)


def _resharded(model: nn.Module) -> nn.Module:
    reshard(model)
    return getattr(model, "_orig_mod", model)  # What torch.compile wraps.


def _tensors(model: nn.Module, trained: Collection[str]) -> Tensors:
    """`trained` names parameters that count even if they are a frozen base's by now."""
    adapters, found, seen = set(getattr(model, "peft_config", ())), {}, set()

    def is_base(name: str) -> bool:
        """A frozen part of an adapter is none: it may be random, or have trained earlier."""
        return bool(adapters) and name not in trained and adapters.isdisjoint(name.split("."))

    for path, module in model.named_modules():
        own: dict[str, torch.Tensor] = {
            name: parameter
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad
            or (parameter.is_floating_point() and not is_base(f"{path}.{name}"))
        }
        buffers = module.named_buffers(recurse=False)
        own |= {n: b for n, b in buffers if n not in module._non_persistent_buffers_set}
        for name, tensor in own.items():
            if id(tensor) not in seen:
                seen.add(id(tensor))
                part = Part(local(tensor), loadstone.holding(module, name))
                found[f"{path}.{name}".lstrip(".")] = tensor, part
    return found


def _as_bytes(record: Mapping[str, Any]) -> torch.Tensor:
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


def _record_in(reader: Reader, path: Path) -> dict[str, Any]:
    stored: Any = reader.metadata.state_dict_metadata.get(_RECORD)
    if stored is None:
        raise CheckpointError(
            f"{path} was not written by save_state. Its weights may load with loadstone.load."
        )
    data = torch.empty(stored.size, dtype=torch.uint8, device="cpu")
    _read({_RECORD: Part.whole(data)}, reader, path)
    try:
        record: dict[str, Any] = torch.load(io.BytesIO(data.numpy().data), "cpu", weights_only=True)
    except (pickle.PickleError, RuntimeError) as error:
        raise CheckpointError(f"The record in {path} is damaged, or would run code.") from error
    if record["version"] > _VERSION:
        raise CheckpointError(f"{path} was saved by a later loadstone-fsdp. Upgrade it.")
    return record


def _check_fits(parts: Mapping[str, Part], stored: Mapping[str, Any], path: Path) -> None:
    advice = "Load the model as it was loaded for saving, with the same quantize= and lora=."
    for key in sorted({*parts, *(key for key in stored if key.startswith("model."))}):
        name = key.removeprefix("model.")
        if key not in stored or key not in parts:
            lacks = "no values for" if key in parts else "values that the model cannot take for"
            raise CheckpointError(f"{path} has {lacks} {name}. {advice}")
        if tuple(stored[key].size) != (shape := parts[key].holding.shape):
            raise CheckpointError(
                f"{name} has shape {list(stored[key].size)} in {path}, and {list(shape)} in the "
                f"model. {advice}"
            )


def _read(parts: Mapping[str, Part], reader: Reader, path: Path) -> None:
    with _plain_failures(f"Cannot read {path}"):
        state_dict_loader.load(
            {}, storage_reader=reader, planner=Loading(parts, reader.metadata), no_dist=True
        )


@contextmanager
def _plain_failures(what: str) -> Iterator[None]:
    """torch's exception is no ``Exception``, and its message is every rank's traceback."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        cause, _ = error.failures[min(error.failures)]
        if not isinstance(cause, Exception):
            raise cause from None
        raise CheckpointError(f"{what}: {cause}") from cause
    except OSError as error:
        raise CheckpointError(f"{what}: {error}") from error
