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

#: A rank that sends no heartbeat for this long is dead. A slow rank still sends them.
DEAD_AFTER_SECONDS = 20

_HEARTBEAT_SECONDS = 0.5
_POLL_SECONDS = 0.1
_LEAVE_SECONDS = 8
_MONITORED_RANKS = 8


def _restart_count() -> str:
    """Ranks may have been at different rounds when torchrun restarted them. Each machine counts
    its own restarts, so the number is of use only if there is one machine."""
    launch = launch_info()
    is_one_machine = launch.local_size == launch.world_size
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "") if is_one_machine else ""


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
    def __init__(self, ranks: Sequence[int], activity: str):
        super().__init__(ranks, dist.get_rank())
        world: Any = dist.group.WORLD
        self._world_store = world.get_group_store()
        self._activity, self._all_gathers, self._last_check = activity, 0, 0.0
        # torchrun's store outlives a process group and a restart, so the count is kept in it too.
        name = f"loadstone/{_restart_count()}/{hash(self.ranks)}"
        with self.store_errors():
            self._prefix = f"{name}/{self._world_store.add(f'{name}/rounds of {self.rank}', 1)}"
        self.store = self._prefixed(self._world_store)
        index = self.ranks.index(self.rank)
        monitored = (self.ranks[index + 1 :] + self.ranks[:index])[:_MONITORED_RANKS]
        self._heartbeats = dict.fromkeys(monitored, (0, 0.0))
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="loadstone-heartbeat", daemon=True)
        self._thread.start()
        # A rank that dies before it joins has sent no heartbeat, but gloo sees its sockets close.
        self._join_probe: Any = None
        if len(self.ranks) == world.size() and "cpu:gloo" in dist.get_backend_config():
            self._join_probe = dist.all_reduce(torch.zeros(1, device="cpu"), async_op=True)

    @property
    def timeout_seconds(self) -> float:
        return float(self._world_store.timeout.total_seconds())

    def _prefixed(self, store: Any) -> dist.distributed_c10d.PrefixStore:
        return dist.distributed_c10d.PrefixStore(self._prefix, store)

    def _beat(self) -> None:
        with suppress(RuntimeError):  # `check_alive` reports a store that is gone.
            # This thread has its own connection, since another thread may block the shared one.
            store = self._prefixed(self._world_store.clone())
            store.add(f"heartbeat/{self.rank}", 1)
            while not self._stop.wait(_HEARTBEAT_SECONDS):
                store.add(f"heartbeat/{self.rank}", 1)

    @contextmanager
    def store_errors(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError as error:
            raise RankError(
                f"Rank 0, or the launcher that holds the ranks' store, died while {self._activity}."
            ) from error

    def all_gather(self, value: Any) -> dict[int, Any]:
        self._all_gathers += 1
        keys = {rank: f"{self._all_gathers}/{rank}" for rank in self.ranks}
        with self.store_errors():
            self.store.set(keys[self.rank], json.dumps(value))
            started = time.monotonic()
            while not self.store.check(list(keys.values())):
                try:
                    self.check_alive()
                except RankError:
                    # A rank may have given its value since the check above, and failed after that.
                    if self.store.check(list(keys.values())):
                        break
                    raise
                waited = time.monotonic() - started
                if waited > self.timeout_seconds:
                    late = [str(r) for r, key in keys.items() if not self.store.check([key])]
                    self._fail(
                        f"Rank {join_names(late)} kept the others waiting for {waited:.0f} s while "
                        f"{self._activity}. Every rank must make the same calls. If it is only "
                        "slow, pass a longer timeout to init_distributed."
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
            ranks_by_value = defaultdict(list)
            for rank, each in gathered.items():
                ranks_by_value[each.get(name, "nothing")].append(str(rank))
            if len(ranks_by_value) > 1:
                values = "; ".join(
                    f"rank {join_names(ranks, 4)}: {text}" for text, ranks in ranks_by_value.items()
                )
                raise RankError(
                    f"The ranks differ in {name} ({values}). All must load the same model."
                )

    def check_alive(self) -> None:
        now = time.monotonic()
        if now - self._last_check < _POLL_SECONDS:
            return
        self._last_check = now
        with self.store_errors():
            if self.store.check(["failure"]):
                raise RankError(self.store.get("failure").decode())
            self._check_join_probe()
            for rank, (count, since) in self._heartbeats.items():
                if (latest := self.store.add(f"heartbeat/{rank}", 0)) != count:
                    self._heartbeats[rank] = latest, now
                elif count and now - since > DEAD_AFTER_SECONDS:
                    self._fail(
                        f"Rank {rank} died while {self._activity}: it has sent no heartbeat for "
                        f"{DEAD_AFTER_SECONDS} s. If it was killed, it may have run out of memory."
                    )

    def _check_join_probe(self) -> None:
        if self._join_probe is None or not self._join_probe.is_completed():
            return
        probe, self._join_probe = self._join_probe, None
        try:
            probe.wait()
        except RuntimeError:
            if absent := [str(r) for r in self.ranks if not self.store.add(f"heartbeat/{r}", 0)]:
                self._fail(f"Rank {' or '.join(absent)} ended before it began {self._activity}.")

    def _fail(self, failure: str) -> None:
        raise RankError(self.report_failure(failure))

    def report_failure(self, failure: str) -> str:
        """Tell the others of a failure. Returns the first failure that any rank reported."""
        text = failure.encode(errors="backslashreplace").decode()  # It may quote an invalid path.
        return self.store.compare_set("failure", "", text).decode(errors="replace")

    def run_monitored(self, work: Callable[[], None]) -> None:
        future: Future[None] = Future()

        def run() -> None:
            try:
                work()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)

        # A daemon thread lets a failed rank exit without waiting for a download.
        threading.Thread(target=run, name="loadstone-work", daemon=True).start()
        while not wait([future], _POLL_SECONDS).done:
            self.check_alive()
        future.result()

    def leave(self) -> None:
        """Rank 0 leaves last, because the store may end with its process."""
        deadline = time.monotonic() + _LEAVE_SECONDS
        self._stop.set()
        self._thread.join(_LEAVE_SECONDS)
        with suppress(RuntimeError):
            self.store.add("left", 1)
            while self.rank == 0 and self.store.add("left", 0) < len(self.ranks):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.005)


@contextmanager
def rank_group(ranks: Sequence[int], activity: str) -> Iterator[RankGroup]:
    """Every rank leaves this block with an exception, or none does."""
    if len(ranks) == 1:
        yield RankGroup(ranks, ranks[0])
        return
    group = StoreRankGroup(ranks, activity)
    try:
        yield group
        group.barrier()
    except BaseException as error:
        cause = f"Rank {group.rank} failed while {activity}: {type(error).__name__}: {error}"
        with suppress(RuntimeError):
            group.report_failure(str(error) if isinstance(error, RankError) else cause)
        raise
    finally:
        group.leave()
