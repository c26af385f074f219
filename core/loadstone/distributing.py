"""A model that is already built, as both the module to fill and the checkpoint to fill it from."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.checkpoint import Checkpoint
from loadstone.errors import OptionError, listing
from loadstone.execution.running import report_of
from loadstone.execution.sinks import BLOCK_ELEMENTS
from loadstone.lazy.node import Node, Reader
from loadstone.lazy.region import Region, blocks
from loadstone.lazy.tensor import lazy
from loadstone.lora.planning import LoraPlan
from loadstone.lora.unloaded import refuse_merging
from loadstone.lowbit.module import LowBit, make_dense
from loadstone.model.config import choose_dtype
from loadstone.model.slots import slot_groups, slots_of
from loadstone.planning.adapting import History
from loadstone.planning.draft import Draft, check_can_be_filled
from loadstone.planning.reading import Adapted, Reading
from loadstone.plugins.manager import PluginManager
from loadstone.ranks.agreement import agree
from loadstone.ranks.relay import Ask, asking_the_leader
from loadstone.ranks.team import Team
from loadstone.request import LoadRequest
from loadstone.saving import contents


def staying_offloaded(request: LoadRequest, model: nn.Module) -> LoadRequest:
    """A model on a device that torch does not know stays on it, though its weights say "cpu"."""
    report = report_of(model) if isinstance(model, nn.Module) else None
    if request.device != "auto" or report is None or not all(p.is_cpu for p in model.parameters()):
        return request
    try:
        torch.device(report.device)
    except RuntimeError:
        return dataclasses.replace(request, device=report.device)
    return request


def staying_put(request: LoadRequest, model: nn.Module) -> LoadRequest:
    """A model on an accelerator stays on it. One on the CPU goes where `load` would put it."""
    devices = {str(p.device) for p in model.parameters() if p.device.type not in ("cpu", "meta")}
    if request.device != "auto" or not devices:
        return staying_offloaded(request, model)
    if len(devices) > 1:
        raise OptionError(f"The model is on {' and '.join(sorted(devices))}. Pass device=.")
    return dataclasses.replace(request, device=devices.pop())


@contextmanager
def from_itself(
    model: nn.Module, request: LoadRequest, plugins: PluginManager, team: Team
) -> Iterator[Draft]:
    """A draft in which every value is the leader's. A failure leaves the model as it was."""
    check_can_be_filled(model, request, "distribute")
    empty = {slots[0].name for slots in slot_groups(model) if slots[0].get().is_meta}
    if empty and team.rank == team.leader:
        raise OptionError(
            f"distribute takes its values from the first rank, where {listing(sorted(empty), 3)} "
            "is on the meta device. Use load_into(model, source, strategy=...) instead."
        )
    own = {name: part.values for name, part in contents.parts_of(model, empty=True).items()}
    agree(team, lambda: {name: f"{node.dtype} {list(node.shape)}" for name, node in own.items()})
    agree(
        team, lambda: {f"whether {n} trains": p.requires_grad for n, p in model.named_parameters()}
    )
    odd, askers = _differing(own, empty, team)
    with ExitStack() as stack:
        if askers:
            ask = stack.enter_context(
                asking_the_leader(team, askers, functools.partial(_read, own))
            )
            own = own | {name: _at_the_leader(ask, name, own[name]) for name in odd}
        tensors = {names[0]: lazy(node) for names, node in contents.of_model(model, own).items()}
        stack.enter_context(_restored_on_failure(model))
        for module in [each for each in model.modules() if isinstance(each, LowBit)]:
            make_dense(module)
        drafted = _draft(model, Checkpoint(tensors, name=str(request.source)), request, plugins)
        note = f"{listing(odd, 3)} differed from rank {team.leader}'s, and took its values."
        yield dataclasses.replace(drafted, notes=(note,) if odd else ())
    if hasattr(model, "peft_config") and not isinstance(model, PreTrainedModel):
        refuse_merging(model)


def _draft(
    model: nn.Module, checkpoint: Checkpoint, request: LoadRequest, plugins: PluginManager
) -> Draft:
    """The names are the model's own already, so no layout's steps run."""
    return Draft(
        request=request,
        plugins=plugins,
        backend=plugins.select_device(request),
        quantizer=None,
        reading=Reading(checkpoint, dataclasses.replace(request, weights=False), plugins),
        config=model.config if isinstance(model, PreTrainedModel) else None,
        dtype=choose_dtype("auto", None, checkpoint),
        model=model,
        slots=slots_of(model),
        adapted=Adapted(dict(checkpoint), History()),
        initial_values=lambda slots: {},
        given=True,
        lora=LoraPlan(),
        own_values=True,
    )


def _differing(own: Mapping[str, Node], empty: set[str], team: Team) -> tuple[list[str], list[int]]:
    """The tensors in which this rank differs from the leader, and all the ranks that have some."""
    if len(team.ranks) == 1:
        return [], []
    sums = {name: None if name in empty else _checksum(node, team) for name, node in own.items()}
    leaders = team.exchange(sums if team.rank == team.leader else None)[team.leader]
    odd = [name for name in own if sums[name] != leaders[name]]
    return odd, [rank for rank, differs in team.exchange(bool(odd)).items() if differs]


def _checksum(node: Node, team: Team) -> int:
    total = 0
    for region in blocks(node.shape, BLOCK_ELEMENTS):
        values = node.read(region).contiguous()
        data = values.as_strided([region.numel], [1]).view(torch.uint8)
        total = zlib.crc32(data.numpy().data, total)
        team.check()
    return total


def _read(own: Mapping[str, Node], question: Any) -> torch.Tensor:
    name, bounds = question
    return own[name].read(Region(tuple(map(tuple, bounds))))


def _at_the_leader(ask: Ask, name: str, like: Node) -> Node:
    shape, dtype = like.shape, like.dtype

    def read(region: Region) -> torch.Tensor:
        return ask([name, region.bounds]).view(dtype).view(region.shape)

    return Reader(shape, dtype, read, None, splits=True)


@contextmanager
def _restored_on_failure(model: nn.Module) -> Iterator[None]:
    """Changes set attributes and classes, and add to a module's tables of tensors and hooks."""

    def attributes(module: nn.Module) -> dict[str, Any]:
        return {k: v.copy() if isinstance(v, dict) else v for k, v in vars(module).items()}

    before = [(module, type(module), attributes(module)) for module in model.modules()]
    try:
        yield
    except BaseException:
        for module, kind, kept in before:
            module.__class__ = kind
            vars(module).clear()
            vars(module).update(kept)
        raise
