"""Deciding whether adapters are merged or attached, and what that does to the plan."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from loadstone.errors import OptionError
from loadstone.lazy.encoded import holds_encoded
from loadstone.lazy.tensor import node_of
from loadstone.lora import merging, tokens
from loadstone.lora.attaching import attach
from loadstone.lora.opening import Adapter
from loadstone.lora.survey import survey
from loadstone.lora.tensors import Read, check_complete, sort_tensors
from loadstone.lora.unloaded import Attachment
from loadstone.model.classes import head_modules
from loadstone.model.slots import Slot, slot_groups
from loadstone.request import LoadRequest, matches
from loadstone.strategy import ModelChange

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
# The other initialisers, such as PiSSA's, change the base as well.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
_WHOLE_WEIGHT_LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass(frozen=True)
class LoraPlan:
    """What adapters add to a plan, by the names of the model's tensors.

    Attributes:
        notes: the step that the plan shows for each tensor that an adapter changes.
        dense: the tensors that peft will write to or train, which must not be low-bit.
        early: attaches the adapters while the plan is made, if a strategy is to split them too.
    """

    adapters: Sequence[Adapter] = ()
    change: ModelChange | None = None
    notes: Mapping[str, str] = field(default_factory=dict)
    dense: frozenset[str] = frozenset()
    early: Attachment | None = None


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
        for name, tensor in sort_tensors(adapter, model, set()).values.items():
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
    reads = []
    for adapter in adapters:
        seen = survey(adapter, model)
        reads.append(Read(adapter, seen, sort_tensors(adapter, model, seen.copied)))
    obstacles = [_obstacle(each, model) for each in reads]
    for each, obstacle in zip(reads, obstacles, strict=True):
        if each.adapter.checkpoint and obstacle is None:
            check_complete(each.adapter, each.found, each.survey, model)
    obstacles = [
        o or _loss(each, tensors, request) for each, o in zip(reads, obstacles, strict=True)
    ]
    blocked = [(each.adapter, why) for each, why in zip(reads, obstacles, strict=True) if why]
    if blocked and request.merge_lora:
        raise OptionError(f"Cannot merge {blocked[0][0].label}: {blocked[0][1]}.")

    groups = {slot.name: slots for slots in slot_groups(model) for slot in slots}
    tensors = _completed(tensors, reads, groups)
    changed = {f"{module}.weight" for each in reads for module in each.survey.targets}
    changed |= {f"{module}.weight" for each in reads for module in each.found.deltas}
    whole = {name for each in reads for name in (*each.found.values, *each.found.copies)}
    whole |= {name for each in reads for name in each.survey.parameters}
    copied = tuple(f"{module}." for each in reads for module in each.survey.copied)
    whole |= {name for name in groups if name.startswith(copied)}
    if not blocked and request.merge_lora is not False:
        merged = merging.merged(tensors, reads, model, groups)
        return merged, LoraPlan(adapters, notes=dict.fromkeys(changed | whole, "lora"))

    _check_attachable(reads, tensors, request)
    pairs = [(each.adapter, {} if request.headers_only else each.found.for_peft) for each in reads]
    apply = functools.partial(attach, adapters=pairs, seed=request.seed)
    notes = dict.fromkeys(changed | whole, "lora (attached)")
    if request.strategies:
        early = Attachment(model, apply, whole)
        change = ModelChange("attach-lora", lambda _: early.result.model, stage="lora")
        return tensors, LoraPlan(adapters, change, notes, frozenset(whole), early)
    change = ModelChange("attach-lora", apply, stage="loaded")
    return tensors, LoraPlan(adapters, change, notes, frozenset(whole))


def _rewrites_base(adapter: Adapter) -> bool:
    return getattr(adapter.config, "init_lora_weights", True) not in _PLAIN_INITS


def _obstacle(read: Read, model: nn.Module) -> str | None:
    """Why an adapter is not a plain delta on weights."""
    config = read.adapter.config
    if read.adapter.method != "LORA":
        return (
            f"{read.adapter.method} cannot be merged as a stream; attach it with merge_lora=False"
        )
    if _rewrites_base(read.adapter):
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


def _low_bit_targets(read: Read, tensors: Tensors) -> list[str]:
    names = (f"{module}.weight" for module in read.survey.targets)
    return [name for name in names if name in tensors and holds_encoded(node_of(tensors[name]))]


def _loss(read: Read, tensors: Tensors, request: LoadRequest) -> str | None:
    """What merging a plain adapter would lose."""
    if read.adapter.trainable:
        return "it is to be trained"
    if not request.weights:
        return "with weights=False there is no base to merge it into"
    if low_bit := _low_bit_targets(read, tensors):
        return (
            f"{low_bit[0]} is low-bit already, and rounding again would swallow the delta. Merge "
            "it into the original checkpoint, with quantize="
        )
    for module, parts in read.found.deltas.items():
        if "bias" in parts and f"{module}.bias" not in tensors:
            return f"it adds a bias to {module}, which has none"
    return None


def _check_attachable(reads: Sequence[Read], tensors: Tensors, request: LoadRequest) -> None:
    for read in reads if request.strategies else ():
        if _rewrites_base(read.adapter):
            raise OptionError(
                f"The initialiser of {read.adapter.label} rewrites the base's weights, which no "
                "rank holds whole under a strategy. Convert it to a plain LoRA with peft."
            )
    rewriting = [read.adapter for read in reads if _rewrites_base(read.adapter)]
    if len(rewriting) > 1 or any(adapter.weight != 1 for adapter in rewriting):
        raise OptionError(
            f"The initialiser of {rewriting[-1].label} rewrites the base's weights, so it takes no "
            "weight= and no second adapter of its kind. Convert it to a plain LoRA with peft."
        )
    for read in reads:
        adapter = read.adapter
        _check_experts(read, tensors, request)
        if adapter.weight != 1 and adapter.method != "LORA":
            raise OptionError(f"weight= is for LoRA, and {adapter.label} is {adapter.method}.")
        if _rewrites_base(adapter) and (request.quantize or _low_bit_targets(read, tensors)):
            init = adapter.config.init_lora_weights
            raise OptionError(
                f"The initialiser {init!r} of {adapter.label} rewrites the base's weights, which "
                "low-bit ones do not allow. Load the base dense."
            )


def _check_experts(read: Read, tensors: Tensors, request: LoadRequest) -> None:
    """peft passes over a low-bit parameter, and experts are too large to keep dense unasked."""
    skip = request.quantization.skip if request.quantization else ()
    for name in sorted(read.survey.parameters):
        if name not in tensors or tensors[name].ndim < 3 or matches(name, skip):
            continue
        if request.quantize or holds_encoded(node_of(tensors[name])):
            raise OptionError(
                f"peft cannot attach {read.adapter.label} to the low-bit {name}. Keep the experts "
                "dense with Quantization(skip=...), or leave them out of a new adapter's targets."
            )


def _completed(
    tensors: Tensors, reads: Sequence[Read], groups: Mapping[str, Sequence[Slot]]
) -> dict[str, torch.Tensor]:
    """The base, with what only the adapters have: a new head, or the rows of added tokens."""
    result = dict(tensors)
    for read in reads:
        for name, tensor in (read.found.copies | read.found.values).items():
            present = [slot.name for slot in groups[name] if slot.name in result]
            if not present:
                result[name] = tensor
            for each in present:
                base = result[each]
                if base.ndim and base.shape[1:] == tensor.shape[1:] and len(base) != len(tensor):
                    result[each] = torch.cat([base[: len(tensor)], tensor[len(base) :]])
    # BART and its kind have a bias for each token, which transformers resizes with zeros.
    name = "final_logits_bias"
    if name in result and name in groups:
        bias, width = result[name], groups[name][0].get().shape[-1]
        if bias.ndim == 2 and bias.shape[1] != width:
            added = torch.zeros(1, max(width - bias.shape[1], 0), dtype=bias.dtype, device="cpu")
            result[name] = torch.cat([bias[:, :width], added], dim=1)
    return result
