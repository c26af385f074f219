"""Which tied weights stay tied when adapters with ``ensure_weight_tying`` are merged."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from loadstone.lora.adapter import Tensors
from loadstone.lora.match.targets import MatchedAdapter
from loadstone.lora.match.ties import TiedWeights


def stays_tied(
    name: str, changed: Tensors, matches: Sequence[MatchedAdapter], ties: TiedWeights
) -> bool:
    """Whether ``ensure_weight_tying`` has given all of a tied weight's modules the same change."""
    names = {slot.name for slot in ties.slots[name]}
    if len(names) == 1 or not names <= changed.keys():
        return False
    for matched in matches:
        config = matched.adapter.config
        targets = {matched.targets.get(each.removesuffix(".weight")) for each in names}
        copies = names & matched.copies.keys()
        if names & matched.target_parameters.keys() or (targets != {None} and config.use_dora):
            return False
        if targets == {None} and not copies:
            continue
        is_one_copy = copies == names and targets == {None}
        is_one_delta = not copies and len(targets) == 1 and set(ties.names_sharing(name)) == names
        if not getattr(config, "ensure_weight_tying", False) or not (is_one_copy or is_one_delta):
            return False
        if not all(ties.are_equal(*pair) for pair in _tied_parts(matched, sorted(names))):
            return False
    return True


def _tied_parts(
    matched: MatchedAdapter, names: Sequence[str]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The pairs of an adapter's tensors that are one if these weights were tied in training."""
    for first, second in itertools.pairwise(names):
        if first in matched.copies:
            yield matched.copies[first], matched.copies[second]
            continue
        a, b = (matched.deltas[each.removesuffix(".weight")] for each in (first, second))
        is_flipped = a["A"].shape != b["A"].shape
        yield from ((a[x], b[y].T if is_flipped else b[x]) for x, y in ("AB", "BA"))
