"""Running a command on several ranks of this machine, through torchrun's API."""

from __future__ import annotations

import logging
import os
import uuid
import warnings
from collections.abc import Callable

import torch
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from loadstone.cli.output import show_warnings_plainly
from loadstone.errors import LoadstoneError, RankError


def launch(count: int, work: Callable[[], None]) -> None:
    """Call `work`, which must pickle, on each of `count` new processes."""
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
    )
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    threads = max(1, torch.get_num_threads() // count)
    try:
        errors = elastic_launch(config, _on_rank)(work, threads)
    except SignalException as error:
        raise KeyboardInterrupt from error
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        cause = failure.message["message"] if isinstance(failure.message, dict) else {}
        detail = cause.get("extraInfo", {}).get("py_callstack") if isinstance(cause, dict) else None
        ending = f"signal {failure.signal_name()}" if failure.exitcode < 0 else "an error"
        raise RankError(f"Rank {rank} ended with {ending}.\n{detail or ''}".strip()) from error
    # The other ranks only repeat what the one at fault says.
    failures = sorted((e for e in errors.values() if e), key=lambda e: isinstance(e, RankError))
    if failures:
        raise failures[0]


def _on_rank(work: Callable[[], None], threads: int) -> LoadstoneError | None:
    torch.set_num_threads(threads)
    show_warnings_plainly()
    if os.environ["RANK"] != "0":
        warnings.simplefilter("ignore")
    try:
        work()
    except LoadstoneError as error:
        return error
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
    return None
