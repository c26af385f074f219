"""The shape that each tensor of a set of rank files must have once it is joined."""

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
from loadstone.model.slots import tied_slots

Pieces = Mapping[str, Sequence[torch.Tensor]]

_FUSED = re.compile(
    r"qkv|query_key_value|key_value|c_attn|w_pack|gate_up|up_gate|fused|input_linear|w1[23]"
    r"|^(in_proj|kv(_proj)?|to_kv|wkv)(_weight|_bias)?$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class FullShape:
    """A tensor's joined shape.

    Attributes:
        target: the model's name for it, if steps only rename it.
        learned: whether it ends in a parameter. Buffers may rightly differ between ranks.
        parted: whether steps cut it into several of the model's tensors.
    """

    shape: tuple[int, ...]
    target: str | None
    learned: bool
    parted: bool = False


def concatenated(pieces: Sequence[torch.Tensor], dim: int) -> torch.Tensor | None:
    rests = {(*piece.shape[:dim], None, *piece.shape[dim + 1 :]) for piece in pieces}
    if len(rests) > 1 or any(piece.ndim <= dim for piece in pieces):
        return None
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dim)


def placed(pieces: Pieces, own: Tensors) -> dict[str, FullShape]:
    """The wholes of the tensors that have the model's names already."""
    return {name: _whole_of(name, own) for name in pieces if name in own}


def by_trial(
    pieces: Pieces,
    joined: Tensors,
    own: Tensors,
    dims: Sequence[int],
    steps: Callable[[Tensors], Tensors],
) -> dict[str, FullShape]:
    """The wholes of tensors that later steps rename or fuse, such as experts.

    Steps read nothing, so each way of joining is tried to see which gives the model's shapes.
    """
    wholes: dict[str, FullShape] = {}
    unused: set[str] = set()
    for dim in (None, *dims):
        if len(wholes.keys() | unused) == len(pieces):
            break
        tried: dict[str, torch.Tensor] = {}
        for name, each in pieces.items():
            whole = None if dim is None else concatenated(each, dim)
            # A node of its own to be traced by, since tied names may share one.
            source = node_of(each[0] if whole is None else whole)
            tried[name] = lazy(Crop(source, Region.whole(source.shape)))
        try:
            results = steps({**joined, **tried})
        except LoadstoneError:
            continue  # Not this way. If no way fits, the real run of the steps will say why.
        names = {node_of(tensor): name for name, tensor in tried.items()}
        targets: dict[str, list[str]] = defaultdict(list)
        for target in results.keys() & own.keys():
            for node in names.keys() & node_of(results[target]).walk():
                targets[names[node]].append(target)
        unused = pieces.keys() - targets.keys()
        for name in targets.keys() - wholes.keys():
            made = sorted(targets[name])
            if results[made[0]] is tried[name]:
                wholes[name] = _whole_of(made[0], own)
            elif all(results[target].shape == own[target].shape for target in made):
                learned = isinstance(own[made[0]], nn.Parameter)
                wholes[name] = FullShape(tuple(tried[name].shape), None, learned, len(made) > 1)
    return wholes


def _whole_of(name: str, own: Tensors) -> FullShape:
    return FullShape(tuple(own[name].shape), name, isinstance(own[name], nn.Parameter))


def fused(cuts: Mapping[str, int], wholes: Mapping[str, FullShape], model: nn.Module) -> list[str]:
    """The tensors that hold several projections and are cut across them.

    A rank may hold its own share of each part, or one run of the whole. Both have one shape.
    """
    slots = {slot.name: slot for group in tied_slots(model) for slot in group}
    found, outputs = [], {}
    inputs: Counter[tuple[str, int]] = Counter()
    for name, dim in cuts.items():
        whole = wholes[name]
        slot = slots.get(whole.target or "")
        parent = "" if slot is None else ".".join(slot.name.split(".")[:-2])
        meets = None if slot is None else input_dim(slot.module, slot.attribute)
        if dim == meets:
            inputs[parent, whole.shape[dim]] += 1
        elif whole.parted or (slot is not None and _is_named_as_fused(slot.name)):
            found.append(name)
        elif meets is not None and parent:
            outputs[name] = parent, whole.shape[dim]
    # Whatever its name, a layer is fused if its neighbour takes a half or a third of its outputs.
    for name, (parent, size) in outputs.items():
        shares = [size // parts for parts in (2, 3) if size % parts == 0]
        if not inputs[parent, size] and any(inputs[parent, share] for share in shares):
            found.append(name)
    return found


def _is_named_as_fused(name: str) -> bool:
    return bool(_FUSED.search(re.sub(r"\.(weight|bias)$", "", name).rpartition(".")[2]))
