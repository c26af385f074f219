"""Fork handlers that leave a child process able to run a model and to load one.

A child has only the thread that forked. Locks that other threads held are never released, and GNU
OpenMP would wait forever for a thread pool that no longer exists.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

import torch
from threadpoolctl import ThreadpoolController

_TIMEOUT_SECONDS = 30
_POLL_SECONDS = 0.002
_OMP_PAUSE_SOFT = 1


def _at_fork(**handlers: Callable[[], object]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(**handlers)


class Lock:
    """A re-entrant lock for the life of the process, which a forked child finds free."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        if self._lock.acquire(blocking=False):  # It is free, or the child's own thread has it.
            self._lock.release()
        else:
            self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def _holds_python_lock(top: FrameType) -> bool:
    """Whether Loadstone is importing on this stack, or computing a cached property, which before
    Python 3.12 locks that property of every instance."""
    is_locked = False
    for frame, _ in traceback.walk_stack(top):
        if is_locked and frame.f_globals.get("__name__", "").startswith("loadstone"):
            return True
        if frame.f_code.co_qualname in ("_find_and_load", "cached_property.__get__"):
            is_locked = True
    return False


def _wait_for_other_threads() -> None:
    """A child could never finish an import that another thread was in the middle of."""
    current, deadline = threading.get_ident(), time.monotonic() + _TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        others = [top for thread, top in sys._current_frames().items() if thread != current]
        if not any(map(_holds_python_lock, others)):
            return
        time.sleep(_POLL_SECONDS)


@functools.cache
def _gnu_openmp() -> ThreadpoolController:
    return ThreadpoolController().select(prefix="libgomp")


def _stop_openmp_pool() -> None:
    """The parent and the child each start a new pool when they next need one."""
    # With one thread no pool is needed, and one that an earlier fork left dead cannot be ended.
    if torch.get_num_threads() > 1:
        for library in _gnu_openmp().lib_controllers:
            if pause := getattr(library.dynlib, "omp_pause_resource_all", None):
                pause(_OMP_PAUSE_SOFT)


# Handlers run in reverse order, and the wait must come last.
_at_fork(before=_wait_for_other_threads)
_at_fork(before=_stop_openmp_pool)
