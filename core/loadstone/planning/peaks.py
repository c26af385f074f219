"""The largest magnitude of each weight, for the encodings that scale a whole weight by it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from loadstone.lazy.computed import Peak
from loadstone.planning.matching import Match
from loadstone.plugins.param import Param

# Serving engines fuse these layers into one matrix, which has room for only one such scale.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
)
_FIRST = {name: names[0] for names in _FUSED for name in names}


def find_peaks(params: Sequence[Param], matches: Sequence[Match]) -> dict[str, Peak]:
    """The peak for each parameter that needs one. Nothing is read until it is."""
    groups = defaultdict(list)
    for param, match in zip(params, matches, strict=True):
        if param.encoding is not None and param.encoding.needs_peak:
            fused = tuple(_FIRST.get(part, part) for part in param.name.split("."))
            groups[fused].append((param.name, match.source))
    peaks: dict[str, Peak] = {}
    for members in groups.values():
        names, sources = zip(*members, strict=True)
        peaks |= dict.fromkeys(names, Peak(sources))
    return peaks
