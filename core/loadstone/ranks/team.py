"""Ranks that do one piece of work together, and fail together.

They talk through the process group's store, not through collectives: a rank that waits in a
collective can learn neither that another has failed, nor why.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from loadstone.errors import RankError, listing
from loadstone.ranks.launchers import place

#: A rank that has given no sign of life for this long is dead. A slow one still gives signs.
SILENCE_SECONDS = 20

_PULSE_SECONDS = 0.5
_POLL_SECONDS = 0.1
_FAREWELL_SECONDS = 8
_WATCHED = 8


def _attempt() -> str:
    """Ranks may have been at different rounds when torchrun restarted them. Each machine counts
    its own restarts, so the number is of use only if there is one machine."""
    here = place()
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "") * (here.local_size == here.world_size)


class Team:
    """This rank alone. Subclassed for several."""

    def __init__(self, ranks: Sequence[int], rank: int):
        self.ranks, self.rank = tuple(ranks), rank

    @property
    def leader(self) -> int:
        return self.ranks[0]

    def exchange(self, value: Any) -> dict[int, Any]:
        """Wait for all, and return the JSON value that each rank gave."""
        return {self.rank: value}

    def check(self) -> None:
        """Raise `RankError` if another rank has failed. Cheap enough to call often."""

    def meanwhile(self, work: Callable[[], None]) -> None:
        """Do work that cannot call `check` itself, such as a download."""
        work()


class StoreTeam(Team):
    def __init__(self, ranks: Sequence[int], doing: str):
        super().__init__(ranks, dist.get_rank())
        world: Any = dist.group.WORLD
        self._shared = world.get_group_store()
        self._doing, self._exchanges, self._checked = doing, 0, 0.0
        # torchrun's store outlives a process group and a restart, so the count is kept in it too.
        name = f"loadstone/{_attempt()}/{hash(self.ranks)}"
        with self._reaching_store():
            self._prefix = f"{name}/{self._shared.add(f'{name}/rounds of {self.rank}', 1)}"
        self.store = self._view(self._shared)
        at = self.ranks.index(self.rank)
        watched = (self.ranks[at + 1 :] + self.ranks[:at])[:_WATCHED]
        self._pulses = dict.fromkeys(watched, (0, 0.0))
        self._stop = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="loadstone-pulse", daemon=True)
        self._heart.start()
        # A rank that dies before it arrives has had no pulse, but gloo sees its sockets close.
        self._arrival: Any = None
        if len(self.ranks) == world.size() and "cpu:gloo" in dist.get_backend_config():
            self._arrival = dist.all_reduce(torch.zeros(1, device="cpu"), async_op=True)

    def _view(self, store: Any) -> dist.distributed_c10d.PrefixStore:
        return dist.distributed_c10d.PrefixStore(self._prefix, store)

    def _beat(self) -> None:
        with suppress(RuntimeError):  # `check` reports a store that is gone.
            # On a connection of its own, since another thread may block the shared one.
            store = self._view(self._shared.clone())
            store.add(f"pulse/{self.rank}", 1)
            while not self._stop.wait(_PULSE_SECONDS):
                store.add(f"pulse/{self.rank}", 1)

    @contextmanager
    def _reaching_store(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise RankError(
                f"Rank 0, or the launcher that holds the ranks' store, died while {self._doing}."
            ) from error

    def exchange(self, value: Any) -> dict[int, Any]:
        self._exchanges += 1
        keys = {rank: f"{self._exchanges}/{rank}" for rank in self.ranks}
        with self._reaching_store():
            self.store.set(keys[self.rank], json.dumps(value))
            started = time.monotonic()
            while not self.store.check(list(keys.values())):
                self.check()
                waited = time.monotonic() - started
                if waited > self._shared.timeout.total_seconds():
                    late = [str(r) for r, key in keys.items() if not self.store.check([key])]
                    self._declare(
                        f"Rank {listing(late)} kept the others waiting for {waited:.0f} s while "
                        f"{self._doing}. Every rank must make the same calls. If it is only slow, "
                        "pass a longer timeout to init_distributed."
                    )
                time.sleep(min(_POLL_SECONDS, 0.001 + waited / 10))
            values = self.store.multi_get(list(keys.values()))
        return dict(zip(self.ranks, map(json.loads, values), strict=True))

    def check(self) -> None:
        now = time.monotonic()
        if now - self._checked < _POLL_SECONDS:
            return
        self._checked = now
        with self._reaching_store():
            if self.store.check(["failure"]):
                raise RankError(self.store.get("failure").decode())
            self._check_arrival()
            for rank, (count, since) in self._pulses.items():
                if (latest := self.store.add(f"pulse/{rank}", 0)) != count:
                    self._pulses[rank] = latest, now
                elif count and now - since > SILENCE_SECONDS:
                    self._declare(
                        f"Rank {rank} died while {self._doing}: it has given no sign of life for "
                        f"{SILENCE_SECONDS} s. If it was killed, it may have run out of memory."
                    )

    def _check_arrival(self) -> None:
        if self._arrival is None or not self._arrival.is_completed():
            return
        arrival, self._arrival = self._arrival, None
        try:
            arrival.wait()
        except RuntimeError:
            if absent := [str(r) for r in self.ranks if not self.store.add(f"pulse/{r}", 0)]:
                self._declare(f"Rank {' or '.join(absent)} ended before it began {self._doing}.")

    def _declare(self, failure: str) -> None:
        raise RankError(self.post(failure))

    def post(self, failure: str) -> str:
        """Tell the others of a failure. Returns the first that any rank told of."""
        return self.store.compare_set("failure", "", failure).decode(errors="replace")

    def meanwhile(self, work: Callable[[], None]) -> None:
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                work()
                outcome.set_result(None)
            except BaseException as error:
                outcome.set_exception(error)

        # A daemon, so that a download which is no longer needed does not keep the rank alive.
        threading.Thread(target=run, name="loadstone-work", daemon=True).start()
        while not wait([outcome], _POLL_SECONDS).done:
            self.check()
        outcome.result()

    def leave(self) -> None:
        """Rank 0 leaves last, because the store may end with its process."""
        deadline = time.monotonic() + _FAREWELL_SECONDS
        self._stop.set()
        self._heart.join(_FAREWELL_SECONDS)
        with suppress(RuntimeError):
            self.store.add("left", 1)
            while self.rank == 0 and self.store.add("left", 0) < len(self.ranks):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.005)


@contextmanager
def together(ranks: Sequence[int], doing: str) -> Iterator[Team]:
    """Every rank leaves this block with an exception, or none does."""
    if len(ranks) == 1:
        yield Team(ranks, ranks[0])
        return
    team = StoreTeam(ranks, doing)
    try:
        yield team
        team.exchange(None)
    except BaseException as error:
        cause = f"Rank {team.rank} failed while {doing}: {type(error).__name__}: {error}"
        with suppress(RuntimeError):
            team.post(str(error) if isinstance(error, RankError) else _encodable(cause))
        raise
    finally:
        team.leave()


def _encodable(text: str) -> str:
    """Text that can be encoded, though it quotes a path that cannot."""
    return text.encode(errors="backslashreplace").decode()
