"""transformers' weight conversions: the renames, fusions and splits from checkpoint to model."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping


@dataclass(frozen=True)
class Conversion:
    """Where one checkpoint tensor goes: to `target` alone, or through a shared `converter`."""

    target: str
    pattern: str | None
    converter: Any


def route_names(names: Iterable[str], model: PreTrainedModel) -> dict[str, Conversion]:
    """Apply the renames and the base-model prefix, in the order in which experts are stacked."""
    table = get_model_conversion_mapping(model)
    renames = [entry for entry in table if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, loading.WeightConverter)]
    known = dict.fromkeys(model.state_dict(keep_vars=True), True)
    prefix, routes = model.base_model_prefix, {}
    by_pattern = {p: converter for converter in converters for p in converter.source_patterns}
    for name in sorted(names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renames, converters, prefix, known)
        if target not in known:
            target, pattern = loading.rename_source_key(name, [], [], prefix, known)
        routes[name] = Conversion(target, pattern, by_pattern.get(pattern or ""))
    return routes


def convert(
    routes: Mapping[str, Conversion], tensors: Mapping[str, torch.Tensor], model: PreTrainedModel
) -> dict[str, torch.Tensor]:
    """Run one fusion or split on the tensors that `routes` names, which share a target."""
    first = next(iter(routes.values()))
    converter = copy.deepcopy(first.converter)
    for name, conversion in routes.items():
        converter.add_tensor(first.target, name, conversion.pattern, tensors[name])
    results = converter.convert(first.target, model=model, config=model.config)
    return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}


def revert_conversions(
    tensors: Mapping[str, torch.Tensor], model: PreTrainedModel
) -> dict[str, torch.Tensor]:
    """Undo the renames and fusions, as ``save_pretrained`` does, for the sake of other readers."""
    reverted: dict[str, torch.Tensor] = loading.revert_weight_conversion(model, dict(tensors))
    return reverted


def converts_weights(converter: Any) -> bool:
    """Whether transformers extends a conversion to the parts of a packed weight."""
    return all(name.endswith(".weight") for name in converter._original_source_patterns)


def find_split_weight(model: PreTrainedModel) -> str | None:
    """The pattern of a weight that is split into several, whether or not this model has it."""
    for entry in get_model_conversion_mapping(model):
        splits = isinstance(entry, loading.WeightConverter) and len(entry.target_patterns) > 1
        if splits and converts_weights(entry):
            return str(entry.source_patterns[0]).replace("\\", "")
    return None
