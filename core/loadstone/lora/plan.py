"""Deciding whether adapters are merged or attached, and what that does to the plan."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.base.errors import OptionError
from loadstone.base.request import LoadRequest
from loadstone.lora.adapter import Adapter, Tensors
from loadstone.lora.attaching import attach
from loadstone.lora.eligibility import check_attachable, why_not_a_delta, why_not_merge
from loadstone.lora.match import tokens
from loadstone.lora.match.checks import check_carried, check_complete
from loadstone.lora.match.targets import MatchedAdapter, match_adapter
from loadstone.lora.match.ties import TiedWeights
from loadstone.lora.merge import merge_adapters
from loadstone.lora.meta_attachment import Attachment
from loadstone.lora.save.loaded_base import missing_parameters
from loadstone.model.classes import head_modules
from loadstone.plugins.strategy import ModelChange

#: Gives the base's tensors as an adapter saw them in training, of which it kept some dense.
RoundBase = Callable[[Tensors, Adapter, frozenset[str]], Tensors]


@dataclass(frozen=True)
class LoraPlan:
    """What adapters add to a plan, by the names of the model's tensors.

    Attributes:
        notes: the step that the plan shows for each tensor that an adapter changes.
        dense: the tensors that peft will write to or train, which must not be low-bit.
        early: attaches the adapters while the plan is made, if a strategy is to split them too.
        merged: the adapters that are merged, in rounds that each build on the one before.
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
        for name, tensor in match_adapter(adapter, model, with_targets=False).replacements.items():
            module = model.get_submodule(name.rpartition(".")[0])
            weight = module._parameters.get("weight") if name.endswith(".weight") else None
            if weight is None or weight.ndim != 2 or tensor.ndim != 2 or len(weight) == len(tensor):
                continue
            if len(weight) == vocabulary:
                resized.get_text_config().vocab_size, changed = len(tensor), True
            elif module in heads and len(weight) == config.num_labels:
                resized.num_labels, changed = len(tensor), True
    return resized if changed else None


def plan_adapters(
    adapters: Sequence[Adapter],
    model: nn.Module,
    tensors: Tensors,
    request: LoadRequest,
    round_base: RoundBase | None = None,
) -> tuple[Tensors, LoraPlan]:
    """Adapters that are a part of another's base are merged first, in their recorded rounds.

    Without `round_base` the tensors are taken as they are, as those of a live model are.
    """
    rounds: list[Sequence[Adapter]] = []
    notes: dict[str, str] = {}
    for merge_round, group in itertools.groupby(adapters, lambda adapter: adapter.merge_round):
        options = request if merge_round is None else dataclasses.replace(request, merge_lora=True)
        tensors, plan = _plan_round(list(group), model, tensors, options, round_base)
        rounds += plan.merged
        notes |= plan.notes
    return tensors, dataclasses.replace(plan, adapters=adapters, notes=notes, merged=rounds)


def _plan_round(
    adapters: Sequence[Adapter],
    model: nn.Module,
    tensors: Tensors,
    request: LoadRequest,
    round_base: RoundBase | None,
) -> tuple[Tensors, LoraPlan]:
    matches = [match_adapter(a, model) for a in adapters if a.active or not request.merge_lora]
    blockers = []
    for matched in matches:
        reason = why_not_a_delta(matched, model)
        check_carried(matched, model)
        if matched.adapter.checkpoint and reason is None:
            check_complete(matched, model)
        if reason := reason or why_not_merge(matched, tensors, request):
            blockers.append(f"Cannot merge {matched.adapter.label}: {reason}.")
    if blockers and request.merge_lora:
        raise OptionError(blockers[0])

    ties = TiedWeights(model, tensors, compare=not request.headers_only)
    missing = missing_parameters(model, tensors)
    tensors = _complete_base(tensors, matches, ties)
    changed: set[str] = set()
    dense: set[str] = set()
    for matched in matches:
        changed |= {f"{module}.weight" for module in (*matched.targets, *matched.deltas)}
        changed.update(matched.target_parameters)
        dense.update(matched.full_tensors)
        # peft forms the whole sum of a single matrix at each step, so packing gains nothing.
        matrices = {n for n, each in matched.target_parameters.items() if len(each.shape) == 2}
        dense.update(matrices.difference(matched.adapter.base.packed_targets))
        dense.update(filter(matched.is_copied, ties.slots))
    read = set().union(*(tokens.find_read_embeddings(each.adapter, model) for each in matches))
    if not blockers and request.merge_lora is not False:
        on_rounded = next((each for each in adapters if each.ref and each.ref.dequantized), None)
        if on_rounded is not None and round_base is not None:
            tensors = round_base(tensors, on_rounded, frozenset(dense | read))
        notes, merged = dict.fromkeys(changed | dense, "lora"), [each.adapter for each in matches]
        return merge_adapters(tensors, matches, model, ties), LoraPlan(notes=notes, merged=[merged])

    check_attachable(matches, tensors, request)
    dense |= read
    apply = functools.partial(attach, matches=matches, request=request)
    plan = LoraPlan(
        change=ModelChange("attach-lora", apply, stage="loaded"),
        notes=dict.fromkeys(changed | dense, "lora (attached)"),
        dense=frozenset(dense),
        carried=(*missing, *(name for each in matches for name in each.replacements)),
    )
    if not request.strategies:
        return tensors, plan
    early = Attachment(model, apply, dense, request.headers_only)
    change = ModelChange("attach-lora", lambda _: early.result.model, stage="lora")
    return tensors, dataclasses.replace(plan, change=change, early=early)


def _complete_base(
    tensors: Tensors, matches: Sequence[MatchedAdapter], ties: TiedWeights
) -> dict[str, torch.Tensor]:
    """Add to the base what only the adapters have: a new head, or the rows of added tokens."""
    result, slots = dict(tensors), ties.slots
    for matched in matches:
        for name, tensor in (matched.copies | matched.replacements).items():
            present = [slot.name for slot in slots[name] if slot.name in result]
            if not present:
                result[name] = tensor
            for each in present:
                base = result[each]
                if base.ndim and base.shape[1:] == tensor.shape[1:] and len(base) != len(tensor):
                    result[each] = torch.cat([base[: len(tensor)], tensor[len(base) :]])
                elif base.shape != tensor.shape == slots[name][0].get().shape:
                    result[each] = tensor
    # BART and its kind have a bias for each token, which transformers resizes with zeros.
    name = "final_logits_bias"
    if name in result and name in slots:
        bias, width = result[name], slots[name][0].get().shape[-1]
        if bias.ndim == 2 and bias.shape[1] != width:
            added = torch.zeros(1, max(width - bias.shape[1], 0), dtype=bias.dtype, device="cpu")
            result[name] = torch.cat([bias[:, :width], added], dim=1)
    return result
