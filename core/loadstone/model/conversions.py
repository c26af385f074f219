"""transformers' renames and fusions, applied to lazy tensors with their inputs checked."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import nn
from transformers import PreTrainedModel

from loadstone.base.errors import CheckpointError, LoadstoneError, join_names
from loadstone.model import bridge, other_libraries

# In a pattern, `*` stands for a number: alone in `experts.*.w1`, after a word in `shard_*.weight`.
_WORD_BEFORE_NUMBER = re.compile(r"(\w*)\*")


def apply_transformers_conversions(
    tensors: Mapping[str, torch.Tensor], model: nn.Module
) -> dict[str, torch.Tensor]:
    """Give tensors saved by transformers the names and shapes that `model` has today.

    That covers old names, the base-model prefix, and fusions such as stacked experts. A tensor
    with no place in the model keeps its name, as do all if `model`'s library renames none.
    """
    if not isinstance(model, PreTrainedModel):
        return other_libraries.rename_legacy_keys(model, tensors)
    routes = bridge.route_names(tensors, model)
    groups: dict[str, list[str]] = defaultdict(list)
    for name, route in routes.items():
        groups[route.target].append(name)

    converted: dict[str, torch.Tensor] = {}
    origins: dict[str, list[str]] = {}
    for target, names in groups.items():
        if any(routes[name].converter is None for name in names):
            if len(names) > 1:
                raise _collision_error(names, target)
            results = {target: tensors[names[0]]}
        else:
            _check_distinct(names, target, model.base_model_prefix)
            _check_numbering({name: routes[name].pattern or "" for name in names})
            try:
                results = bridge.convert({name: routes[name] for name in names}, tensors, model)
            except LoadstoneError:
                raise
            except Exception as error:
                raise CheckpointError(
                    f"Cannot make {target} from {join_names(names, 4)}: {error}"
                ) from error
        for name, tensor in results.items():
            if name in converted:
                raise _collision_error([*origins[name], *names], name)
            converted[name], origins[name] = tensor, names
    return converted


def _collision_error(names: Sequence[str], target: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint has more than one tensor for {target}: {join_names(names)}. Keep only one."
    )


def _check_distinct(names: Sequence[str], target: str, prefix: str) -> None:
    """Given a tensor both with and without the base-model prefix, a split would just take one."""
    present = set(names)
    for name in names:
        if f"{prefix}.{name}" in present:
            raise _collision_error([name, f"{prefix}.{name}"], target)


def _check_numbering(patterns: Mapping[str, str]) -> None:
    """Tensors are stacked in the order given, so a gap would shift every expert after it."""
    series: dict[tuple[str, str], set[int]] = defaultdict(set)
    for name, pattern in patterns.items():
        words = _WORD_BEFORE_NUMBER.findall(pattern)
        if words and (match := re.fullmatch(rf"(.*\.{words[-1]})(\d{{1,6}})(\..*)", name)):
            series[match[1], match[3]].add(int(match[2]))
    last = max((max(indices) for indices in series.values()), default=-1)
    for (head, tail), indices in series.items():
        for index in range(last + 1):
            if index not in indices:
                raise CheckpointError(f"The checkpoint lacks {head}{index}{tail}.")
