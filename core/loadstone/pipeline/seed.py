"""The seed of a load that was given none: it follows torch's, as building a model does."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from loadstone.base.request import LoadRequest, Lora, Unseeded
from loadstone.distributed.rank_group import RankGroup
from loadstone.planning.plan import Plan

# Loads that overlap in time see one state of the generator, and must not get the same values.
_IN_USE: dict[int, object] = {}


@contextmanager
def with_seed(request: LoadRequest, group: RankGroup) -> Iterator[LoadRequest]:
    """The request with the caller's seed, or else with one from the main rank's generator.

    The generator is only looked at, since it is not known yet whether anything will be fresh.
    """
    if not isinstance(request.seed, Unseeded):
        yield request
        return
    state, token = torch.get_rng_state().numpy().tobytes(), object()
    digests = (hashlib.sha256(b"%d %b" % (turn, state)).digest() for turn in itertools.count())
    seeds = (int.from_bytes(digest[:7]) for digest in digests)
    own = next(seed for seed in seeds if _IN_USE.setdefault(seed, token) is token)
    try:
        yield dataclasses.replace(request, seed=group.all_gather(own)[group.main_rank])
    finally:
        del _IN_USE[own]


def advance_generator(request: LoadRequest, plan: Plan) -> None:
    """Move torch's generator on if it gave a load fresh values, so that the next gets others."""
    fresh = any(entry.origin == "initialised" for entry in plan.entries)
    new_adapter = not all(isinstance(lora, Lora) for lora in request.loras)
    if isinstance(request.seed, Unseeded) and (fresh or new_adapter):
        torch.rand((), device="cpu")
