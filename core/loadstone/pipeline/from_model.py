"""The inputs of `distribute`: a built model is both the module to fill and its own checkpoint."""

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

from loadstone.base.errors import OptionError, join_names
from loadstone.base.tensor_bytes import as_bytes
from loadstone.checkpoint import Checkpoint
from loadstone.distributed.rank_group import RankGroup
from loadstone.distributed.rpc import RpcCall, main_rank_rpc
from loadstone.execution.sinks import BLOCK_ELEMENTS
from loadstone.layouts.converter import ConvertedTensors, LayoutConverter
from loadstone.layouts.steps import StepHistory
from loadstone.lazy.node import Callback, Node
from loadstone.lazy.region import Region, blocks
from loadstone.lazy.tensor import lazy
from loadstone.lora.meta_attachment import refuse_merging
from loadstone.lowbit.head import take_kernels_away
from loadstone.lowbit.module import LowBit, make_dense
from loadstone.model.config import choose_dtype
from loadstone.model.slots import slots_of, tied_slots
from loadstone.pipeline.context import LoadContext
from loadstone.pipeline.prebuilt import check_can_be_filled
from loadstone.planning.inputs import LoadInputs
from loadstone.saving.full_tensors import region_from_json
from loadstone.saving.state_dict import local_shards, tensors_of_model


@contextmanager
def from_model(context: LoadContext, model: nn.Module) -> Iterator[LoadInputs]:
    """Every rank takes the main rank's values. A failure leaves the model as it was."""
    plugins, group = context.plugins, context.group
    request = dataclasses.replace(context.request, round_activations=_rounding_of(model))
    check_can_be_filled(model, request, "distribute")
    empty = {slots[0].name for slots in tied_slots(model) if slots[0].get().is_meta}
    if empty and group.is_main:
        raise OptionError(
            f"distribute takes its values from the first rank, where "
            f"{join_names(sorted(empty), 3)} is on the meta device. Use "
            "load_into(model, source, strategy=...) instead."
        )
    own = {name: shard.values for name, shard in local_shards(model, allow_meta=True).items()}
    group.check_same(
        lambda: {name: f"{node.dtype} {list(node.shape)}" for name, node in own.items()}
    )
    group.check_same(
        lambda: {f"whether {n} trains": p.requires_grad for n, p in model.named_parameters()}
    )
    differing, clients = _find_differences(own, empty, group)
    with ExitStack() as stack:
        if clients:
            ask = stack.enter_context(main_rank_rpc(group, clients, functools.partial(_read, own)))
            own = own | {name: _from_main_rank(ask, name, own[name]) for name in differing}
        tensors = {names[0]: lazy(node) for names, node in tensors_of_model(model, own).items()}
        stack.enter_context(_restored_on_failure(model))
        make_dense(model)
        take_kernels_away(model)
        checkpoint = Checkpoint(tensors, name=str(request.source))
        note = (
            f"{join_names(differing, 3)} differed from rank {group.main_rank}'s, and took its "
            "values."
        )
        # The names are the model's own already, so no layout's steps run.
        without_steps = dataclasses.replace(request, weights=False)
        yield LoadInputs(
            request=request,
            plugins=plugins,
            backend=plugins.select_device(request),
            converter=LayoutConverter(checkpoint, without_steps, plugins),
            config=model.config if isinstance(model, PreTrainedModel) else None,
            dtype=choose_dtype("auto", None, checkpoint),
            model=model,
            slots=slots_of(model),
            adapted=ConvertedTensors(dict(checkpoint), StepHistory()),
            initial_values=lambda slots: {},
            prebuilt=True,
            values_from_model=True,
            notes=(note,) if differing else (),
        )
    if hasattr(model, "peft_config") and not isinstance(model, PreTrainedModel):
        refuse_merging(model)


def _rounding_of(model: nn.Module) -> bool | None:
    """The `round_activations` that it was loaded with. If its parts differ, the most exact."""
    low_bit = (module for module in model.modules() if isinstance(module, LowBit))
    asked = {held.round_activations for module in low_bit for held in module._held.values()}
    return next((each for each in (False, None, True) if each in asked), None)


def _find_differences(
    own: Mapping[str, Node], empty: set[str], group: RankGroup
) -> tuple[list[str], list[int]]:
    """The tensors in which this rank differs from the main rank, and the ranks that have any."""
    if len(group.ranks) == 1:
        return [], []
    sums = {name: None if name in empty else _checksum(node, group) for name, node in own.items()}
    main_sums = group.all_gather(sums if group.is_main else None)[group.main_rank]
    differing = [name for name in own if sums[name] != main_sums[name]]
    return differing, [
        rank for rank, differs in group.all_gather(bool(differing)).items() if differs
    ]


def _checksum(node: Node, group: RankGroup) -> int:
    total = 0
    for region in blocks(node.shape, BLOCK_ELEMENTS):
        total = zlib.crc32(as_bytes(node.read(region).contiguous()).numpy().data, total)
        group.check_alive()
    return total


def _read(own: Mapping[str, Node], request: Any) -> torch.Tensor:
    name, bounds = request
    return own[name].read(region_from_json(bounds))


def _from_main_rank(ask: RpcCall, name: str, like: Node) -> Node:
    shape, dtype = like.shape, like.dtype

    def read(region: Region) -> torch.Tensor:
        return ask([name, region.bounds]).view(dtype).view(region.shape)

    return Callback(shape, dtype, read, None, splits=True)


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
