"""What lasts for a whole load: its ranks, its plugins, its seed and its clock."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from loadstone.base.request import LoadRequest
from loadstone.distributed.process_group import participating_ranks, start_group
from loadstone.distributed.rank_group import RankGroup, rank_group
from loadstone.execution.modes import weight_mode
from loadstone.pipeline.rank_checks import option_facts
from loadstone.pipeline.report import Clock
from loadstone.pipeline.seed import with_seed
from loadstone.plugins.manager import PluginManager, manager_for


@dataclass(frozen=True)
class LoadContext:
    """`request` has its seed, which is the same on all the ranks of `group`."""

    request: LoadRequest
    plugins: PluginManager
    group: RankGroup
    clock: Clock


@contextmanager
def start_load(request: LoadRequest, ranks: Sequence[int] | None = None) -> Iterator[LoadContext]:
    """The ranks meet and compare their options. If one fails within the block, all do.

    By default they are those of the request's strategies.
    """
    with weight_mode():
        clock, plugins = Clock(), manager_for(request.plugins)
        if ranks is None:  # One process can plan for any rank.
            ranks = (request.rank,) if request.headers_only else participating_ranks(request)
        if len(ranks) > 1:
            start_group(plugins.select_device(request))
        with rank_group(ranks, "loading") as group:
            group.check_same(lambda: option_facts(request, plugins))
            with with_seed(request, group) as seeded:
                yield LoadContext(seeded, plugins, group, clock)
