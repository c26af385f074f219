"""Ranks in file names, such as ``consolidated.01.pth`` or ``mp_rank_01/model.pt``."""

import re
from collections.abc import Sequence

from loadstone.base.errors import CheckpointError, join_names

_RANK = re.compile(r"(?<![A-Za-z])(consolidated\.|rank[-_]?)(\d{1,6})(?!\d)")
_WORLD_SIZE = re.compile(r"(?:world_size_|rank[-_]?\d{1,6}[-_]of[-_])(\d{1,6})(?!\d)")


def is_rank_name(name: str) -> bool:
    return _RANK.search(name) is not None


def is_series(files: Sequence[str]) -> bool:
    """Whether the names give ranks, and differ in nothing else."""
    return is_rank_name(files[0]) and len({_RANK.sub(r"\1*", name) for name in files}) == 1


def in_rank_order(files: Sequence[str], where: str) -> list[str]:
    """The files by rank, checked to be complete. Names that give no ranks keep their order."""
    if not is_series(files):
        return list(files)
    numbers = ([int(number) for _, number in _RANK.findall(name)] for name in files)
    axes = list(zip(*numbers, strict=True))
    varying = [axis for axis in axes if len(set(axis)) > 1]
    if len(varying) > 1:
        raise CheckpointError(
            f"The rank files of {where} are numbered along several axes: {join_names(files, 4)}. "
            "Only one can be joined. If the others are replicas, give a glob of one as the source."
        )
    ranks = varying[0] if varying else axes[-1]
    world_size = _WORLD_SIZE.search(files[0])
    if len(files) == 1 and not world_size:
        return list(files)  # It may be a whole copy. If it is not, its shapes will show.
    count = max(max(ranks) + 1, int(world_size[1]) if world_size else 0)
    if absent := sorted(set(range(count)) - set(ranks)):
        raise CheckpointError(
            f"{where} lacks the file of rank {join_names(map(str, absent))}: it has "
            f"{join_names(files, 4)}. Every rank's file is needed, at any world size."
        )
    if len(files) > count:
        raise CheckpointError(
            f"{where} has more than one file for a rank: {join_names(files)}. "
            "Give a glob of one set as the source."
        )
    return [name for _, name in sorted(zip(ranks, files, strict=True))]
