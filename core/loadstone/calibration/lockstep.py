"""Running a model on several batches in step, so that a layer sees all of its inputs at once.

Each batch has a thread, which is only a way to pause a forward pass: one runs at a time.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from loadstone.calibration.heap import Heap

Request = TypeVar("Request")

_POLL_SECONDS = 0.05


class Stop(BaseException):
    """Ends a pass early. A model's own ``except Exception`` does not catch it."""


class _Pass(Generic[Request]):
    def __init__(self, work: Callable[[], object]):
        self.request: Request | None = None
        self.error: BaseException | None = None
        self.is_over = False
        self.resumed, self.paused = threading.Semaphore(0), threading.Semaphore(0)
        self.thread = threading.Thread(target=self._run, args=[work], daemon=True)

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Stop:
            pass
        except BaseException as error:
            self.error = error
        finally:
            self.is_over = True
            self.paused.release()

    def advance(self) -> None:
        """Let it run until it pauses or ends."""
        self.request = None
        if self.thread.ident is None:
            self.thread.start()
        else:
            self.resumed.release()
        while not self.paused.acquire(timeout=_POLL_SECONDS):  # So that Ctrl-C works on Windows.
            pass
        if self.error is not None:
            raise self.error


class Lockstep(Generic[Request]):
    def __init__(self, heap: Heap):
        self._heap = heap
        self._passes: dict[threading.Thread, _Pass[Request]] = {}
        self._is_cancelled = False

    def pause(self, request: Request) -> None:
        """Called from within a pass. It returns once the request has been served."""
        own = self._passes[threading.current_thread()]
        if not self._is_cancelled:
            own.request = request
            own.paused.release()
            own.resumed.acquire()
        if self._is_cancelled:
            raise Stop

    def run(
        self,
        works: Sequence[Callable[[], object]],
        key: Callable[[Request], tuple[int, ...]],
        serve: Callable[[list[Request]], None],
    ) -> None:
        """Whenever all passes have paused, serve together the requests that have the lowest key."""
        passes = ready = [_Pass[Request](work) for work in works]
        self._passes = {each.thread: each for each in passes}
        try:
            while True:
                for each in ready:
                    each.advance()
                    self._heap.trim()
                keys = {each: key(each.request) for each in passes if each.request is not None}
                if not keys:
                    return
                lowest = min(keys.values())
                ready = [each for each in keys if keys[each] == lowest]
                serve([each.request for each in ready if each.request is not None])
        finally:
            self._is_cancelled = True
            for each in passes:
                each.resumed.release()
            for each in passes:
                if each.thread.ident is not None:
                    each.thread.join()
            self._passes = {}
