"""Answers from a server that the main rank asks for, and passes to the others through the store."""

from __future__ import annotations

import hashlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from loadstone.base.errors import CheckpointError
from loadstone.distributed.rank_group import RankGroup, StoreRankGroup
from loadstone.files.folder import Folder

# A TCP store refuses a value of more than 8 MiB, and holds all of them in one process's memory.
_PART_BYTES = 4 << 20
_MAX_BYTES = 128 << 20
_POLL_SECONDS = 0.05
_FINISHED = "answers/finished"
_ANSWER, _FAILURE = b"+", b"-"


class SharedAnswers:
    """All ranks open a source at the same time, so they have the same questions.

    A rank that has another question asks it itself, once the main rank has finished.
    """

    def __init__(self, group: StoreRankGroup):
        self._group: StoreRankGroup | None = group
        self._lock = threading.Lock()
        self._published: dict[str, bytes] = {}
        self._room = _MAX_BYTES
        self._folders: list[Folder] = []
        self.keys: list[str] = []
        #: Why this rank could not open the source. On the main rank it is the answer to the rest.
        self.failure: CheckpointError | None = None

    @property
    def is_open(self) -> bool:
        return self._group is not None

    def attach(self, folder: Folder) -> None:
        if self.is_open:
            # A plugin's folder may be a frozen dataclass.
            vars(folder)["_shared_answers"] = self
            self._folders.append(folder)

    def close(self) -> None:
        """A folder outlives the load and may be pickled, so it must keep nothing of this."""
        with self._lock:
            self._group, self._published = None, {}
        while self._folders:
            vars(self._folders.pop()).pop("_shared_answers", None)

    def ask_once(self, question: str, ask: Callable[[], bytes], is_local: bool) -> bytes:
        group = self._group
        if group is None or (is_local and not group.is_main):
            return ask()
        key = f"answers/{hashlib.sha256(ascii(question).encode()).hexdigest()}"
        if group.is_main:
            if (message := self._published.get(key)) is None:
                try:
                    answer = ask()
                except CheckpointError as error:
                    self._publish(group, key, _encode_failure(error))
                    raise
                self._publish(group, key, _ANSWER + answer)
                return answer
        elif (message := self._receive(group, key)) is None:
            return ask()
        if message.startswith(_FAILURE):
            asker = "" if group.is_main else f" (Rank {group.main_rank} asked for all ranks.)"
            raise CheckpointError(message[1:].decode() + asker)
        return message[1:]

    def _publish(self, group: StoreRankGroup, key: str, message: bytes) -> None:
        with self._lock, group.store_errors():
            if not self.is_open or len(message) > self._room or key in self._published:
                return
            self._room -= len(message)
            self._published[key] = message
            starts = range(0, len(message), _PART_BYTES)
            parts = {f"{key}/{i}": message[at : at + _PART_BYTES] for i, at in enumerate(starts)}
            # The count comes last, so a rank that sees it finds every part.
            parts[key] = b"%d" % len(starts)
            self.keys += parts
            for name, part in parts.items():
                group.store.set(name, part)  # type: ignore[arg-type]

    def _receive(self, group: StoreRankGroup, key: str) -> bytes | None:
        store, started = group.store, time.monotonic()
        while (waited := time.monotonic() - started) < group.timeout_seconds:
            # After `close` the keys are deleted, and a thread that then got one would hang.
            with self._lock, group.store_errors():
                if not self.is_open:
                    raise CheckpointError("This rank has stopped opening the source.")
                is_finished = store.check([_FINISHED])
                if store.check([key]):
                    return b"".join(store.get(f"{key}/{i}") for i in range(int(store.get(key))))
                if is_finished:
                    return store.get(_FINISHED) or None
                group.check_alive()
            time.sleep(min(_POLL_SECONDS, 0.001 + waited / 10))
        return None


def _encode_failure(error: CheckpointError) -> bytes:
    return _FAILURE + str(error).encode(errors="replace")


@contextmanager
def shared_answers(group: RankGroup) -> Iterator[SharedAnswers]:
    """Every rank enters this block, and leaves it when all have finished asking."""
    assert isinstance(group, StoreRankGroup)
    answers = SharedAnswers(group)
    try:
        yield answers
    finally:
        failure, answers.failure = answers.failure, None
        answers.close()
    if group.is_main:
        with group.store_errors():
            group.store.set(_FINISHED, _encode_failure(failure).decode() if failure else "")
    group.barrier()
    with suppress(RuntimeError):  # Not every kind of store can delete.
        for key in answers.keys:
            group.store.delete_key(key)
