"""Drafting a load on several ranks, so that all of them read the same files."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from loadstone.errors import CheckpointError, listing
from loadstone.planning.draft import Draft, draft
from loadstone.plugins.manager import PluginManager
from loadstone.ranks.relay import RelayingPlugins, asking_the_leader
from loadstone.ranks.team import Team
from loadstone.request import LoadRequest


@contextmanager
def from_the_source(
    module: nn.Module | None, request: LoadRequest, plugins: PluginManager, team: Team
) -> Iterator[Draft]:
    """Within the block, the leader reads for the ranks that lack files which it has."""
    if len(team.ranks) == 1:
        yield draft(request, module, plugins=plugins)
        return
    relaying, drafted, failure = RelayingPlugins(plugins), None, None
    try:
        drafted = draft(request, module, plugins=relaying)
    except CheckpointError as error:
        failure = error
    folder = drafted and drafted.checkpoint.folder
    told = team.exchange(
        [request.source, request.revision, folder and folder.revision, not failure]
    )
    (*asked, own, _), (*leader_asked, commit, leader_can) = told[team.rank], told[team.leader]
    needy = [rank for rank, (*_, can) in told.items() if not can]
    can_relay = leader_can and all(told[rank][:2] == leader_asked for rank in needy)
    if failure is not None and not can_relay:
        raise failure
    # A branch may move between two ranks' looks at it. All then take the leader's commit.
    moved = leader_can and asked == leader_asked and own != commit
    if drafted is not None and moved and drafted.request.source == request.source:
        drafted = draft(dataclasses.replace(request, revision=commit), module, plugins=plugins)
    if not needy or not can_relay:
        assert drafted is not None
        yield drafted
        return
    with asking_the_leader(team, needy, relaying.answer) as ask:
        note = f"Rank {team.leader} read files for rank {listing(map(str, needy))}."
        if drafted is None:
            relaying.ask = ask
            drafted = draft(request, module, plugins=relaying)
            note += f" This rank took {listing(dict.fromkeys(relaying.relayed))} from it: {failure}"
        yield dataclasses.replace(drafted, notes=(note,))
