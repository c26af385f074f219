"""The largest magnitude of each weight, for the encodings that scale a whole weight by it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from loadstone.lazy.computed import Peak
from loadstone.planning.fused import fused_name
from loadstone.planning.matching import Match
from loadstone.plugins.param import Param


def find_peaks(params: Sequence[Param], matches: Sequence[Match]) -> dict[str, Peak]:
    """The peak for each parameter that needs one. Nothing is read until it is."""
    groups = defaultdict(list)
    for param, match in zip(params, matches, strict=True):
        if param.encoding is not None and param.encoding.needs_peak:
            groups[fused_name(param.name)].append((param.name, match.source))
    peaks: dict[str, Peak] = {}
    for members in groups.values():
        names, sources = zip(*members, strict=True)
        peaks |= dict.fromkeys(names, Peak(sources))
    return peaks
