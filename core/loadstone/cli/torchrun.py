"""Running a command on several ranks of this machine, through torchrun's API."""

from __future__ import annotations

import errno
import gc
import logging
import os
import signal
import tempfile
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.elastic.multiprocessing.api import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from loadstone.base.errors import LoadstoneError, RankError
from loadstone.cli.output import show_warnings_plainly


def launch(count: int, work: Callable[[], None]) -> None:
    """Call `work`, which must pickle, on each of `count` new processes."""
    # torchrun's loggers each set their own level, and would tell of every signal that it sends.
    logging.disable(logging.ERROR)
    try:
        with tempfile.TemporaryDirectory(prefix="loadstone-") as logs:
            failure = _first_failure(count, work, logs)
    finally:
        logging.disable(logging.NOTSET)
    gc.collect()  # Frees the launcher's semaphores, which an interrupted exit would not.
    if failure is not None:
        raise failure


def _first_failure(count: int, work: Callable[[], None], logs: str) -> BaseException | None:
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        logs_specs=DefaultLogsSpecs(log_dir=logs),
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    threads = max(1, torch.get_num_threads() // count)
    try:
        errors = elastic_launch(config, _on_rank)(work, threads)
    except SignalException:
        return KeyboardInterrupt()
    except ChildFailedError as error:
        return _explained(*error.get_first_failure())
    # The other ranks only repeat what the one at fault says.
    raised: list[LoadstoneError] = [each for each in errors.values() if each]
    return min(raised, key=lambda each: isinstance(each, RankError), default=None)


def _explained(rank: int, failure: ProcessFailure) -> Exception:
    record: Any = failure.message
    if not isinstance(record, dict):
        killed = failure.exitcode < 0
        ending = f"signal {failure.signal_name()}" if killed else f"status {failure.exitcode}"
        return RankError(f"Rank {rank} ended with {ending}.")
    if record["message"].startswith("BrokenPipeError"):  # As in `loadstone run ... | head`.
        return BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))
    return RankError(f"Rank {rank} failed.\n{record['extraInfo']['py_callstack']}".strip())


def _interrupt(*_: object) -> None:
    """Ctrl-C comes twice: from the terminal, and from the launcher."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def _on_rank(work: Callable[[], None], threads: int) -> LoadstoneError | None:
    signal.signal(signal.SIGINT, _interrupt)
    torch.set_num_threads(threads)
    show_warnings_plainly()
    if os.environ["RANK"] != "0":
        warnings.simplefilter("ignore")
    failure = None
    try:
        work()
    except LoadstoneError as error:
        failure = error
    except KeyboardInterrupt:
        os._exit(128 + signal.SIGINT)  # An ordinary exit would wait for downloads in other threads.
    # Not after any other error: the ranks that it cut off could end first, and take the blame.
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    return failure
