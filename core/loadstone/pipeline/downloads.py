"""Fetching a load's files, and converting those that have arrived while others are on the way."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, wait

from loadstone.execution.executor import Transfer, execute
from loadstone.files.file import File
from loadstone.lazy.stored import Stored
from loadstone.pipeline.context import LoadContext
from loadstone.planning.inputs import LoadInputs
from loadstone.planning.planner import BoundPlan
from loadstone.sources.resolve import weight_files

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1


def _needs_download(file: File) -> bool:
    return file.path is not None and not file.path.is_file()


class Downloads:
    """Fetches once, on the calling thread, where Ctrl-C reaches the folder's own code."""

    def __init__(self, context: LoadContext, inputs: LoadInputs):
        self._inputs, self._group, self._clock = inputs, context.group, context.clock
        self._finished = False
        self._clock.lap("plan")

    def can_overlap(self, plan: BoundPlan) -> bool:
        """Whether it is safe and useful to convert some files while others are downloaded."""
        inputs = self._inputs
        return (
            sum(map(_needs_download, weight_files(inputs.checkpoint).values())) > 1
            and not all(job.entry.mapped for job in plan.jobs if job.entry.sources)
            # A failed download must not leave the caller's own module half filled.
            and not inputs.prebuilt
            # Ranks compare samples, ties are compared, and a plugin's change may read, before that.
            and len(self._group.ranks) == 1
            and all(len(job.match.copies) <= 1 for job in plan.jobs)
            and all(claim.answer.stage == "loaded" for claim in plan.changes)
            # An accelerator's current device and stream belong to the calling thread.
            and inputs.backend.device.type == "cpu"
            and not inputs.backend.whole_tensors
        )

    def finish(self) -> None:
        if self._finished:
            return
        self._finished, inputs = True, self._inputs
        for checkpoint in inputs.checkpoints:
            if checkpoint.folder is not None:
                self._group.run_monitored(
                    functools.partial(checkpoint.folder.fetch, checkpoint.files)
                )
        self._clock.lap("download")

    def finish_while_running(self, transfers: Sequence[Transfer]) -> list[Transfer]:
        """`finish`, and meanwhile run transfers whose files have arrived. Returns the others."""
        if self._finished:
            return list(transfers)
        self._clock.lap("read")
        early = _EarlyTransfers(transfers, self._inputs)
        try:
            self.finish()
            return early.join()
        except BaseException:
            early.abandon()
            raise


class _EarlyTransfers:
    """A thread that runs the transfers of each set of files once all of that set are here."""

    def __init__(self, transfers: Sequence[Transfer], inputs: LoadInputs):
        self._inputs, self._transfers = inputs, transfers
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
            execute(batch, self._inputs.request.staging_bytes, self._check, self._inputs.backend)

    def _check(self, done: int) -> None:
        if self._abandoned:
            raise CancelledError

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
