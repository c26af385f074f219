"""Fetching a load's files, and converting those that have arrived while others are on the way."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, wait

from loadstone.checkpoint import Checkpoint
from loadstone.execution.clock import Clock
from loadstone.execution.executor import Transfer, execute
from loadstone.files.file import File
from loadstone.files.opening import weight_files
from loadstone.lazy.stored import Stored
from loadstone.planning.draft import Draft
from loadstone.planning.planner import Work
from loadstone.ranks.team import Team

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1


class _Abandoned(Exception):
    pass


def checkpoints_of(draft: Draft) -> list[Checkpoint]:
    """All that a load reads tensors from."""
    return [draft.checkpoint, *(c for a in draft.lora.adapters if (c := a.checkpoint) is not None)]


def _is_awaited(file: File) -> bool:
    return file.path is not None and not file.path.is_file()


class Downloads:
    """Fetches once, on the calling thread, where Ctrl-C reaches the folder's own code."""

    def __init__(self, draft: Draft, team: Team, clock: Clock):
        self._draft, self._team, self._clock = draft, team, clock
        self._finished = False

    def can_wait(self, work: Work) -> bool:
        """Whether there is something to gain by putting them off until the weights are read."""
        draft = self._draft
        return (
            sum(map(_is_awaited, weight_files(draft.checkpoint).values())) > 1
            and not all(job.entry.mapped for job in work.jobs if job.entry.sources)
            # A failed download must not leave the caller's own module half filled.
            and not draft.given
            # Ranks compare samples, ties are compared, and a plugin's change may read, before that.
            and len(self._team.ranks) == 1
            and all(len(job.match.copies) <= 1 for job in work.jobs)
            and all(claim.answer.stage == "loaded" for claim in work.changes)
            # An accelerator's current device and stream belong to the calling thread.
            and draft.backend.device.type == "cpu"
            and not draft.backend.whole_tensors
        )

    def finish(self) -> None:
        if self._finished:
            return
        self._finished, draft = True, self._draft
        for checkpoint in checkpoints_of(draft):
            if checkpoint.folder is not None:
                self._team.meanwhile(functools.partial(checkpoint.folder.fetch, checkpoint.files))
        self._clock.lap("download")

    def finish_beside(self, transfers: Sequence[Transfer]) -> list[Transfer]:
        """`finish`, and meanwhile run transfers whose files have arrived. Returns the others."""
        if self._finished:
            return list(transfers)
        self._clock.lap("read")
        early = _Early(transfers, self._draft)
        try:
            self.finish()
            return early.join()
        except BaseException:
            early.abandon()
            raise


class _Early:
    """A thread that runs the transfers of each set of files once all of that set are here."""

    def __init__(self, transfers: Sequence[Transfer], draft: Draft):
        self._draft, self._transfers = draft, transfers
        self._started: set[int] = set()
        self._over, self._abandoned = threading.Event(), False
        self._outcome: Future[None] = Future()
        threading.Thread(target=self._run, name="loadstone-early", daemon=True).start()

    def _run(self) -> None:
        try:
            self._watch()
            self._outcome.set_result(None)
        except BaseException as error:
            self._outcome.set_exception(error)

    def _watch(self) -> None:
        waiting: dict[frozenset[File], list[int]] = defaultdict(list)
        for index, transfer in enumerate(self._transfers):
            leaves = [node for node in transfer.source.walk() if not node.inputs]
            # Nothing tells which files a plugin's own reader needs.
            if all(isinstance(node, Stored) for node in leaves):
                waiting[frozenset(n.file for n in leaves if isinstance(n, Stored))].append(index)
        while waiting and not self._over.is_set():
            files = next((files for files in waiting if all(f.has_arrived for f in files)), None)
            if files is None:
                self._over.wait(_POLL_SECONDS)
                continue
            self._started.update(indices := waiting.pop(files))
            batch = [self._transfers[index] for index in indices]
            execute(batch, self._draft.request.staging_bytes, self._check, self._draft.backend)

    def _check(self, done: int) -> None:
        if self._abandoned:
            raise _Abandoned

    def join(self) -> list[Transfer]:
        """The transfers that it has not run. Raises what any of the others did."""
        self._over.set()
        while not wait([self._outcome], _POLL_SECONDS).done:  # So that Ctrl-C works on Windows.
            pass
        self._outcome.result()
        return [each for index, each in enumerate(self._transfers) if index not in self._started]

    def abandon(self) -> None:
        self._abandoned = True
        self._over.set()
        wait([self._outcome], _GRACE_SECONDS)
        self._outcome = Future()  # Or its error would keep the weights, in a cycle.
