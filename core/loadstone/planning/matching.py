"""Matching each of the model's tensors with its source, or raising an error that names it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import CheckpointError, LoadstoneError, join_names
from loadstone.base.request import matches_glob
from loadstone.base.units import dtype_name
from loadstone.lazy.node import Node
from loadstone.lazy.tensor import node_of
from loadstone.model import bridge, classes
from loadstone.model.build import ModelSpec, tensors_on_meta
from loadstone.model.config import config_for_class
from loadstone.model.prebuilt import prebuilt_warnings
from loadstone.model.size_limit import SizeLimit
from loadstone.model.slots import Slot, group_tied, tied_slots
from loadstone.planning.inputs import LoadInputs

Origin = Literal["checkpoint", "initialised", "adapter"]


@dataclass(frozen=True)
class Match:
    """Tied slots and their values. `copies` holds each of their names that the checkpoint has."""

    slots: tuple[Slot, ...]
    source: Node
    origin: Origin
    copies: dict[str, Node]
    mismatched_shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Matching:
    matches: list[Match]
    unused: list[str]
    warnings: list[str]


def match(inputs: LoadInputs) -> Matching:
    tensors, request, model = inputs.adapted.tensors, inputs.request, inputs.model
    groups = group_tied(inputs.slots)
    known = {slot.name for slots in groups for slot in slots}
    computed = {slot.name for slots in tied_slots(model, saved=False) for slot in slots}
    is_ignored = bridge.harmless_if_unused(model)
    unused = [n for n in tensors if n not in known and n not in computed and not is_ignored(n)]

    copies: dict[str, dict[str, Node]] = {}
    replaced: dict[str, tuple[int, ...]] = {}
    missing_slots, problems = [], []
    for slots in groups:
        found = {slot.name: node_of(tensors[slot.name]) for slot in slots if slot.name in tensors}
        mismatches = [
            mismatch
            for name in found
            if (mismatch := _mismatch(name, found[name], slots[0], unused))
        ]
        shapes = [node.shape for node in found.values() if node.shape != slots[0].get().shape]
        # A packed tensor of an unknown scheme has another shape too, and is no resize.
        is_resized = shapes and all(node.dtype.is_floating_point for node in found.values())
        if found and not mismatches:
            copies[slots[0].name] = found
        elif (is_resized and request.ignore_mismatched_sizes) or any(
            matches_glob(slot.name, request.allow_missing) for slot in slots
        ):
            if mismatches:
                replaced[slots[0].name] = (*shapes, next(iter(found.values())).shape)[0]
        elif mismatches:
            problems += mismatches
        elif request.weights:
            missing_slots.append(slots)

    is_optional = bridge.optional_in_checkpoints(model)
    is_unread = bridge.unread_in_inference(model)
    unread = [slots[0].name for slots in missing_slots if is_unread(slots[0].name)]
    missing_slots = [slots for slots in missing_slots if slots[0].name not in unread]
    required = [
        slots for slots in missing_slots if not any(is_optional(slot.name) for slot in slots)
    ]
    new = _added_by_task_class(inputs, required, unused)
    if problems or len(new) < len(required):
        missing = [slots[0].name for slots in required if slots[0].name not in new]
        raise _mismatch_error(inputs, missing, problems, unused)

    fresh = [slots[0] for slots in groups if slots[0].name not in copies]
    # What a source lacks is left out of a refresh, and so keeps its values.
    values = {} if inputs.resident else inputs.initial_values(fresh)
    results = []
    for slots in groups:
        if found := copies.get(slots[0].name, {}):
            results.append(Match(slots, next(iter(found.values())), "checkpoint", found))
        elif not inputs.resident:
            name = slots[0].name
            results.append(Match(slots, values[name], "initialised", {}, replaced.get(name)))

    # What the class computes for itself, such as fixed position tables, needs no warning.
    learned = [slots[0].name for slots in missing_slots if slots[0].get().requires_grad]
    warnings = []
    if (initialised := [*learned, *replaced]) and inputs.resident:
        warnings.append(
            f"{inputs.checkpoint.name} has no values for {join_names(initialised)}, which stay as "
            "they were."
        )
    elif initialised:
        warnings.append(
            f"{inputs.checkpoint.name} has no values for {join_names(initialised)}, which "
            f"{type(model).__name__} has initialised afresh. Train the model before using it."
        )
    if unread and not inputs.resident:
        warnings.append(
            f"{inputs.checkpoint.name} has no values for {join_names(unread)}, which have been "
            "initialised afresh. Inference does not depend on them."
        )
    unused = [origin for name in unused for origin in node_of(tensors[name]).leaf_names() or [name]]
    if unused:
        warnings.append(
            f"{type(model).__name__} does not use these tensors of {inputs.checkpoint.name}: "
            f"{join_names(unused)}."
        )
    if inputs.prebuilt and not (inputs.values_from_model or inputs.resident):
        warnings += prebuilt_warnings(model)
    return Matching(results, unused, warnings)


def check_nothing_is_left_empty(model: nn.Module, filled: Iterable[Slot]) -> None:
    planned = {slot.key for slot in filled}
    if empty := [slot.name for slot in tensors_on_meta(model) if slot.key not in planned]:
        raise LoadstoneError(
            f"{join_names(empty)} would be left on the meta device: no checkpoint holds such a "
            "value, and the model has not computed it. Create computed buffers on a real device."
        )


def _mismatch(name: str, source: Node, slot: Slot, unused: list[str]) -> str | None:
    wanted = slot.get()
    origins = source.leaf_names()
    label = name if origins in ((), (name,)) else f"{name} (from {join_names(origins, 3)})"
    if source.shape != tuple(wanted.shape):
        return f"{label} has shape {list(source.shape)}, and the model needs {list(wanted.shape)}"
    if isinstance(wanted, nn.Parameter) and wanted.is_floating_point():
        stem = name.rpartition(".")[0]
        if not source.dtype.is_floating_point or (
            source.dtype.itemsize == 1 and any(n.startswith(stem) and "scale" in n for n in unused)
        ):
            return (
                f"{label} is {dtype_name(source.dtype)}: it is quantized in a scheme that the "
                "config does not name"
            )
    return None


def _added_by_task_class(
    inputs: LoadInputs, missing_slots: list[tuple[Slot, ...]], unused: list[str]
) -> set[str]:
    """The absent parameters that a stock class adds to a checkpoint saved from another class."""
    model, config = inputs.model, inputs.config
    if not missing_slots or config is None or not isinstance(model, PreTrainedModel):
        return set()
    if not type(model).__module__.startswith("transformers.") or inputs.request.model_class is None:
        return set()
    prefix = f"{model.base_model_prefix}."
    saved, saved_names = classes.saved_class(config), set()
    if saved is type(model):
        return set()
    if saved is not None:
        spec = ModelSpec(saved, config_for_class(config, saved), torch.float32)
        original = spec.build(0, limit=SizeLimit.of(inputs.checkpoint, inputs.request)).model
        saved_names = {name.removeprefix(prefix) for name in original.state_dict(keep_vars=True)}
    elif not unused and any(name.startswith(prefix) for name in inputs.converter.tensors):
        return set()  # Saved from a class with a head, and no other head is there.

    heads = classes.head_modules(model)
    added = set()
    for slots in missing_slots:
        slot = slots[0]
        module = slot.name.rpartition(".")[0]
        siblings = (f"{module}.{each}".lstrip(".") for each in slot.module._parameters)
        if (
            (slot.module in heads or "pooler" in slot.name.split("."))
            and not any(each.name.removeprefix(prefix) in saved_names for each in slots)
            and not any(name in inputs.adapted.tensors for name in siblings)
        ):
            added.add(slot.name)
    return added


def _mismatch_error(
    inputs: LoadInputs, missing: list[str], problems: list[str], unused: list[str]
) -> CheckpointError:
    lines = [f"{inputs.checkpoint.name} does not fit {type(inputs.model).__name__}."]
    if missing:
        lines.append(f"Missing: {join_names(missing)}.")
    lines += [f"{problem}." for problem in problems[:8]]
    if len(problems) > 8:
        lines.append(f"{len(problems) - 8} more tensors do not fit.")
    if missing and unused:
        lines.append(
            f"Not used: {join_names(unused, 4)}. It was read in the layout "
            f"{inputs.converter.layout.answer.name!r}; the known layouts are "
            f"{', '.join(inputs.converter.layouts.by_name)}."
        )
    if inputs.resident:
        lines.append("To leave such tensors as they are, name them in allow_missing=.")
    else:
        lines.append(
            "Check the config and model_class. To initialise such tensors afresh, "
            "name them in allow_missing=."
        )
    return CheckpointError("\n".join(lines))
