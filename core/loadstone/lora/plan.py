"""Deciding whether adapters are merged or attached, and what that does to the plan."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.base.errors import OptionError
from loadstone.base.request import LoadRequest
from loadstone.lora import tokens
from loadstone.lora.adapter import Adapter
from loadstone.lora.attachable import check_attachable, low_bit_targets
from loadstone.lora.attaching import attach
from loadstone.lora.loaded_base import missing_parameters
from loadstone.lora.merging import merged
from loadstone.lora.meta_attachment import Attachment
from loadstone.lora.names import renamed
from loadstone.lora.residual import changes_base
from loadstone.lora.survey import survey
from loadstone.lora.tensors import Read, check_carried, check_complete, sort_tensors
from loadstone.lora.ties import Ties
from loadstone.model.classes import head_modules
from loadstone.plugins.strategy import ModelChange

Tensors = Mapping[str, torch.Tensor]

# With any of these set, a LoRA is more than a delta on each weight.
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "ensure_weight_tying",
    "kasa_config",
    "layer_replication",
    "megatron_config",
    "monteclora_config",
    "target_parameters",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)
_WHOLE_WEIGHT_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class LoraPlan:
    """What adapters add to a plan, by the names of the model's tensors.

    Attributes:
        notes: the step that the plan shows for each tensor that an adapter changes.
        dense: the tensors that peft will write to or train, which must not be low-bit.
        early: attaches the adapters while the plan is made, if a strategy is to split them too.
        merged: the adapters that are merged, in rounds that each see the result of the last.
        carried: the base's tensors whose values come from attached adapters, and from no source.
    """

    adapters: Sequence[Adapter] = ()
    change: ModelChange | None = None
    notes: Mapping[str, str] = field(default_factory=dict)
    dense: frozenset[str] = frozenset()
    early: Attachment | None = None
    merged: Sequence[Sequence[Adapter]] = ()
    carried: Sequence[str] = ()


def resized_config(
    adapters: Sequence[Adapter], model: nn.Module, config: PreTrainedConfig | None
) -> PreTrainedConfig | None:
    """A config with the vocabulary and the labels of the adapters' tensors, if they differ."""
    if config is None or not isinstance(model, PreTrainedModel):
        return None
    resized, heads = copy.deepcopy(config), head_modules(model)
    vocabulary = getattr(config.get_text_config(), "vocab_size", None)
    changed = False
    for adapter in adapters:
        for name, tensor in sort_tensors(renamed(adapter, model), model, set()).values.items():
            module = model.get_submodule(name.rpartition(".")[0])
            own = module._parameters.get("weight") if name.endswith(".weight") else None
            if own is None or own.ndim != 2 or tensor.ndim != 2 or len(own) == len(tensor):
                continue
            if len(own) == vocabulary:
                resized.get_text_config().vocab_size, changed = len(tensor), True
            elif module in heads and len(own) == config.num_labels:
                resized.num_labels, changed = len(tensor), True
    return resized if changed else None


def plan_adapters(
    adapters: Sequence[Adapter], model: nn.Module, tensors: Tensors, request: LoadRequest
) -> tuple[Tensors, LoraPlan]:
    """Those that are a part of another's base are merged first, in the rounds of its training."""
    rounds: list[Sequence[Adapter]] = []
    notes: dict[str, str] = {}
    for _, together in itertools.groupby(adapters, lambda adapter: adapter.round):
        group = list(together)
        forced = dataclasses.replace(request, merge_lora=True)
        tensors, plan = _plan(group, model, tensors, request if group[0].round is None else forced)
        rounds += plan.merged
        notes |= plan.notes
    return tensors, dataclasses.replace(plan, adapters=adapters, notes=notes, merged=rounds)


def _plan(
    adapters: Sequence[Adapter], model: nn.Module, tensors: Tensors, request: LoadRequest
) -> tuple[Tensors, LoraPlan]:
    reads = []
    for adapter in (each for each in adapters if each.active or not request.merge_lora):
        adapter = renamed(adapter, model)
        seen = survey(adapter, model)
        reads.append(Read(adapter, seen, sort_tensors(adapter, model, seen.copied)))
    obstacles = [_obstacle(each, model) for each in reads]
    for each, obstacle in zip(reads, obstacles, strict=True):
        check_carried(each.adapter, each.found, model)
        if each.adapter.checkpoint and obstacle is None:
            check_complete(each.adapter, each.found, each.survey, model)
    obstacles = [
        o or _loss(each, tensors, request) for each, o in zip(reads, obstacles, strict=True)
    ]
    blocked = [(each.adapter, why) for each, why in zip(reads, obstacles, strict=True) if why]
    if blocked and request.merge_lora:
        raise OptionError(f"Cannot merge {blocked[0][0].label}: {blocked[0][1]}.")

    ties, absent = (
        Ties(model, tensors, compare=not request.headers_only),
        missing_parameters(model, tensors),
    )
    tensors = _completed(tensors, reads, ties)
    changed = {f"{module}.weight" for each in reads for module in each.survey.targets}
    changed |= {f"{module}.weight" for each in reads for module in each.found.deltas}
    whole = {name for each in reads for name in (*each.found.values, *each.found.copies)}
    whole |= {name for each in reads for name in each.survey.parameters}
    copied = tuple(f"{module}." for each in reads for module in each.survey.copied)
    whole |= {name for name in ties.groups if name.startswith(copied)}
    used = [each.adapter for each in reads]
    if not blocked and request.merge_lora is not False:
        notes = dict.fromkeys(changed | whole, "lora")
        return merged(tensors, reads, model, ties), LoraPlan(notes=notes, merged=[used])

    check_attachable(reads, tensors, request)
    apply = functools.partial(attach, reads=reads, seed=request.seed, fill=not request.headers_only)
    plan = LoraPlan(
        change=ModelChange("attach-lora", apply, stage="loaded"),
        notes=dict.fromkeys(changed | whole, "lora (attached)"),
        dense=frozenset(whole),
        carried=(*absent, *(name for each in reads for name in each.found.values)),
    )
    if not request.strategies:
        return tensors, plan
    early = Attachment(model, apply, whole)
    change = ModelChange("attach-lora", lambda _: early.result.model, stage="lora")
    return tensors, dataclasses.replace(plan, change=change, early=early)


def _obstacle(read: Read, model: nn.Module) -> str | None:
    """Why an adapter is not a plain delta on weights."""
    config = read.adapter.config
    if read.adapter.method != "LORA":
        return (
            f"{read.adapter.method} cannot be merged as a stream; attach it with merge_lora=False"
        )
    if changes_base(read.adapter):
        return f"its initialiser, {config.init_lora_weights}, changes the base too; attach it"
    for variant in _VARIANTS:
        if getattr(config, variant, None):
            return (
                f"with {variant} it cannot be merged as a stream; attach it with merge_lora=False"
            )
    with_rows = [module for module, parts in read.found.deltas.items() if "tokens" in parts]
    if tokens.splits_a_tie(read.adapter, model, with_rows):
        return "it trains tokens on one side of a tied embedding; attach it with merge_lora=False"
    modules = dict(model.named_modules())
    for name, target in read.survey.targets.items():
        layer = modules.get(name)
        plain = isinstance(layer, _WHOLE_WEIGHT_LAYERS) or type(layer).__name__ == "Conv1D"
        if target is None or not plain or getattr(layer, "groups", 1) != 1:
            return f"{name} is not a layer with one plain weight; attach it with merge_lora=False"
    return None


def _loss(read: Read, tensors: Tensors, request: LoadRequest) -> str | None:
    """What merging a plain adapter would lose."""
    if read.adapter.trainable:
        return "it is to be trained"
    record = read.adapter.record
    several = record is not None and len(record.selection.names) > 1
    if read.adapter.was_training and several and not request.merge_lora:
        return "which of the adapters train would be lost"
    if not read.adapter.active:
        return "it is not active"
    if not request.weights:
        return "with weights=False there is no base to merge it into"
    if low_bit := low_bit_targets(read, tensors):
        return (
            f"{low_bit[0]} is low-bit already, and rounding again would swallow the delta. Merge "
            "it into the original checkpoint, with quantize="
        )
    for module, parts in read.found.deltas.items():
        if "bias" in parts and f"{module}.bias" not in tensors:
            return f"it adds a bias to {module}, which has none"
    return None


def _completed(tensors: Tensors, reads: Sequence[Read], ties: Ties) -> dict[str, torch.Tensor]:
    """The base, with what only the adapters have: a new head, or the rows of added tokens."""
    result, groups = dict(tensors), ties.groups
    for read in reads:
        for name, tensor in (read.found.copies | read.found.values).items():
            present = [slot.name for slot in groups[name] if slot.name in result]
            if not present:
                result[name] = tensor
            for each in present:
                base = result[each]
                if base.ndim and base.shape[1:] == tensor.shape[1:] and len(base) != len(tensor):
                    result[each] = torch.cat([base[: len(tensor)], tensor[len(base) :]])
                elif base.shape != tensor.shape == groups[name][0].get().shape:
                    result[each] = tensor
    # BART and its kind have a bias for each token, which transformers resizes with zeros.
    name = "final_logits_bias"
    if name in result and name in groups:
        bias, width = result[name], groups[name][0].get().shape[-1]
        if bias.ndim == 2 and bias.shape[1] != width:
            added = torch.zeros(1, max(width - bias.shape[1], 0), dtype=bias.dtype, device="cpu")
            result[name] = torch.cat([bias[:, :width], added], dim=1)
    return result
