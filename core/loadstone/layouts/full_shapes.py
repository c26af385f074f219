"""The shape that each tensor of a set of rank files must have once its shards are merged."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from loadstone.base.errors import LoadstoneError
from loadstone.layouts.steps import Tensors
from loadstone.lazy.region import Region
from loadstone.lazy.tensor import lazy, node_of
from loadstone.lazy.views import Crop
from loadstone.model.linear import input_dim
from loadstone.model.slots import slots_of

_FUSED = re.compile(
    r"qkv|query_key_value|key_value|c_attn|w_pack|gate_up|up_gate|fused|input_linear|w1[23]"
    r"|^(in_proj|kv(_proj)?|to_kv|wkv)(_weight|_bias)?$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class FullShape:
    """A tensor's shape after merging.

    Attributes:
        target: the model's name for it, if steps only rename it.
        is_parameter: whether it ends in a parameter. Buffers may rightly differ between ranks.
        is_fused: whether steps split it into several of the model's tensors.
    """

    shape: tuple[int, ...]
    target: str | None
    is_parameter: bool
    is_fused: bool = False

    @classmethod
    def of(cls, name: str, state_dict: Tensors) -> FullShape:
        return cls(tuple(state_dict[name].shape), name, isinstance(state_dict[name], nn.Parameter))


def try_cat(shards: Sequence[torch.Tensor], dim: int) -> torch.Tensor | None:
    """``torch.cat``, or None if the shapes do not allow it."""
    other_dims = {(*shard.shape[:dim], None, *shard.shape[dim + 1 :]) for shard in shards}
    if len(other_dims) > 1 or any(shard.ndim <= dim for shard in shards):
        return None
    return shards[0] if len(shards) == 1 else torch.cat(list(shards), dim)


def infer_full_shapes(
    shards: Mapping[str, Sequence[torch.Tensor]],
    merged: Tensors,
    state_dict: Tensors,
    dims: Sequence[int],
    run_steps: Callable[[Tensors], Tensors],
) -> dict[str, FullShape]:
    """The full shapes of tensors that later steps rename or fuse, such as experts.

    Steps read nothing, so merging on each of `dims` is tried to see which gives the model's shapes.
    """
    shapes: dict[str, FullShape] = {}
    unused: set[str] = set()
    for dim in (None, *dims):  # None takes each tensor to be replicated.
        if len(shapes.keys() | unused) == len(shards):
            break
        candidates: dict[str, torch.Tensor] = {}
        for name, each in shards.items():
            full = None if dim is None else try_cat(each, dim)
            # Each name needs a node of its own to be traced by, and tied names may share one.
            source = node_of(each[0] if full is None else full)
            candidates[name] = lazy(Crop(source, Region.whole(source.shape)))
        try:
            results = run_steps({**merged, **candidates})
        except LoadstoneError:
            continue  # If no dim fits, the real run of the steps will say why.
        names = {node_of(tensor): name for name, tensor in candidates.items()}
        targets_of: dict[str, list[str]] = defaultdict(list)
        for target in sorted(results.keys() & state_dict.keys()):
            for node in names.keys() & node_of(results[target]).walk():
                targets_of[names[node]].append(target)
        unused = shards.keys() - targets_of.keys()
        for name in targets_of.keys() - shapes.keys():
            candidate, targets = candidates[name], targets_of[name]
            first = FullShape.of(targets[0], state_dict)
            if results[targets[0]] is candidate:
                shapes[name] = first
            elif all(results[target].shape == state_dict[target].shape for target in targets):
                is_fused = len(targets) > 1
                shapes[name] = FullShape(tuple(candidate.shape), None, first.is_parameter, is_fused)
    return shapes


def find_fused(
    shard_dims: Mapping[str, int], shapes: Mapping[str, FullShape], model: nn.Module
) -> list[str]:
    """The tensors that hold several projections and are sharded across them.

    A rank may hold a slice of each projection, or one slice of them all. The shapes do not tell.
    """
    slots = {slot.name: slot for slot in slots_of(model)}
    fused, column_parallel = [], {}
    row_parallel: Counter[tuple[str, int]] = Counter()
    for name, dim in shard_dims.items():
        full = shapes[name]
        slot = slots.get(full.target or "")
        parent = "" if slot is None else ".".join(slot.name.split(".")[:-2])
        in_dim = None if slot is None else input_dim(slot.module, slot.attribute)
        if dim == in_dim:
            row_parallel[parent, full.shape[dim]] += 1
        elif full.is_fused or (slot is not None and _has_fused_name(slot.name)):
            fused.append(name)
        elif in_dim is not None and parent:
            column_parallel[name] = parent, full.shape[dim]
    # Whatever its name, a layer is fused if its neighbour takes a half or a third of its outputs.
    for name, (parent, size) in column_parallel.items():
        widths = [size // parts for parts in (2, 3) if size % parts == 0]
        if not row_parallel[parent, size] and any(row_parallel[parent, w] for w in widths):
            fused.append(name)
    return fused


def _has_fused_name(name: str) -> bool:
    return bool(_FUSED.search(re.sub(r"\.(weight|bias)$", "", name).rpartition(".")[2]))
