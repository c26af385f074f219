"""The ranks that load or save one model together, and that fail together.

They communicate through the process group's store, not through collectives: a rank that waits in a
collective can learn neither that another has failed, nor why.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from loadstone.base.errors import RankError, join_names
from loadstone.base.launchers import launch_info

#: A rank that has given no sign of life for this long is dead. A slow one still gives signs.
SILENCE_SECONDS = 20

_PULSE_SECONDS = 0.5
_POLL_SECONDS = 0.1
_FAREWELL_SECONDS = 8
_WATCHED = 8


def _attempt() -> str:
    """Ranks may have been at different rounds when torchrun restarted them. Each machine counts
    its own restarts, so the number is of use only if there is one machine."""
    here = launch_info()
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "") * (here.local_size == here.world_size)


class RankGroup:
    """A group of one rank. `StoreRankGroup` has the same methods for several."""

    def __init__(self, ranks: Sequence[int] = (0,), rank: int = 0):
        self.ranks, self.rank = tuple(ranks), rank

    @property
    def main_rank(self) -> int:
        return self.ranks[0]

    @property
    def is_main(self) -> bool:
        return self.rank == self.main_rank

    def all_gather(self, value: Any) -> dict[int, Any]:
        """Wait for all ranks, and return the JSON value that each one gave."""
        return {self.rank: value}

    def barrier(self) -> None:
        self.all_gather(None)

    def check_same(self, facts: Callable[[], Mapping[str, object]]) -> None:
        """Raise on every rank, naming the first of the facts on which they differ."""

    def check_alive(self) -> None:
        """Raise `RankError` if another rank has failed. It is cheap enough to call often."""

    def run_monitored(self, work: Callable[[], None]) -> None:
        """Do work that cannot call `check_alive` itself, such as a download."""
        work()


class StoreRankGroup(RankGroup):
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
        with suppress(RuntimeError):  # `check_alive` reports a store that is gone.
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

    def all_gather(self, value: Any) -> dict[int, Any]:
        self._exchanges += 1
        keys = {rank: f"{self._exchanges}/{rank}" for rank in self.ranks}
        with self._reaching_store():
            self.store.set(keys[self.rank], json.dumps(value))
            started = time.monotonic()
            while not self.store.check(list(keys.values())):
                self.check_alive()
                waited = time.monotonic() - started
                if waited > self._shared.timeout.total_seconds():
                    late = [str(r) for r, key in keys.items() if not self.store.check([key])]
                    self._declare(
                        f"Rank {join_names(late)} kept the others waiting for {waited:.0f} s while "
                        f"{self._doing}. Every rank must make the same calls. If it is only slow, "
                        "pass a longer timeout to init_distributed."
                    )
                time.sleep(min(_POLL_SECONDS, 0.001 + waited / 10))
            values = self.store.multi_get(list(keys.values()))
        return dict(zip(self.ranks, map(json.loads, values), strict=True))

    def check_same(self, facts: Callable[[], Mapping[str, object]]) -> None:
        texts = {name: re.sub(r" at 0x\w+", "", str(value)) for name, value in facts().items()}
        digest = hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]
        if len(set(self.all_gather(digest).values())) == 1:
            return
        gathered = self.all_gather(texts)
        for name in dict.fromkeys(name for each in gathered.values() for name in each):
            sides = defaultdict(list)
            for rank, each in gathered.items():
                sides[each.get(name, "nothing")].append(str(rank))
            if len(sides) > 1:
                has = "; ".join(
                    f"rank {join_names(ranks, 4)}: {text}" for text, ranks in sides.items()
                )
                raise RankError(
                    f"The ranks differ in {name} ({has}). All must load the same model."
                )

    def check_alive(self) -> None:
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

    def run_monitored(self, work: Callable[[], None]) -> None:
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
            self.check_alive()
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
def rank_group(ranks: Sequence[int], doing: str) -> Iterator[RankGroup]:
    """Every rank leaves this block with an exception, or none does."""
    if len(ranks) == 1:
        yield RankGroup(ranks, ranks[0])
        return
    group = StoreRankGroup(ranks, doing)
    try:
        yield group
        group.barrier()
    except BaseException as error:
        cause = f"Rank {group.rank} failed while {doing}: {type(error).__name__}: {error}"
        with suppress(RuntimeError):
            group.post(str(error) if isinstance(error, RankError) else _encodable(cause))
        raise
    finally:
        group.leave()


def _encodable(text: str) -> str:
    """Text that can be encoded, though it quotes a path that cannot."""
    return text.encode(errors="backslashreplace").decode()
