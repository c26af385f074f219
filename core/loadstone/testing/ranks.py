"""Rank processes on this machine, which outlive a test because they take seconds to start."""

from __future__ import annotations

import multiprocessing
import os
import socket
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

import cloudpickle

from loadstone.base.errors import LoadstoneWarning

T = TypeVar("T")

_PATIENCE_SECONDS = 300
# On Linux each rank is a fork of one process that has imported these.
_PRELOADED = ["loadstone.testing.strategy", "loadstone.api", "peft", "torch.distributed.fsdp"]

_running: dict[int, _Ranks] = {}


def on_ranks(size: int, function: Callable[[], T]) -> list[T]:
    """What a function returns on each rank, under torchrun's variables.

    Raises:
        AssertionError: a rank raised, died or hung. All are then ended.
    """
    ranks = _running.pop(size, None) or _Ranks(size)
    try:
        results = ranks.run(function)
    except BaseException:
        ranks.close()
        raise
    _running[size] = ranks
    return results


class _Ranks:
    def __init__(self, size: int):
        context: Any = multiprocessing.get_context("spawn")
        if sys.platform == "linux":
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(_PRELOADED)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
        shared |= {"MASTER_ADDR": "127.0.0.1"}
        shared |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        self._connections: list[Connection] = []
        self._processes = []
        for rank in range(size):
            own = {**shared, "RANK": rank, "LOCAL_RANK": rank}
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, own), daemon=True)
            process.start()
            theirs.close()
            self._connections.append(ours)
            self._processes.append(process)

    def run(self, function: Callable[[], T]) -> list[T]:
        job = sys.path, dict(os.environ), os.getcwd(), cloudpickle.dumps(function)  # noqa: PTH109
        for connection in self._connections:
            connection.send(job)
        results: dict[int, T] = {}
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while waiting := {
            c: rank for rank, c in enumerate(self._connections) if rank not in results
        }:
            ready = wait(waiting, deadline - time.monotonic())
            if not ready:
                raise AssertionError(f"Ranks {[*waiting.values()]} hang.")
            for connection, rank in waiting.items():
                if connection in ready:
                    results[rank] = _outcome(connection, rank)
        return [results[rank] for rank in sorted(results)]

    def close(self) -> None:
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.kill()
            process.join()
            connection.close()


def _outcome(connection: Connection, rank: int) -> Any:
    try:
        fine, result = cloudpickle.loads(connection.recv_bytes())
    except (EOFError, ConnectionError):
        raise AssertionError(f"Rank {rank} died.") from None
    if not fine:
        raise AssertionError(f"Rank {rank} raised:\n{result}")
    return result


def _serve(connection: Connection, variables: Mapping[str, object]) -> None:
    import torch

    torch.set_num_threads(1)
    warnings.simplefilter("error", LoadstoneWarning)
    warnings.filterwarnings("ignore", "transformers cannot open", LoadstoneWarning)
    warnings.filterwarnings("default", "Plugin .* was skipped", LoadstoneWarning)
    while True:
        try:
            sys.path[:], environment, folder, function = connection.recv()
        except EOFError:
            return
        os.chdir(folder)
        os.environ.clear()
        os.environ.update({**environment, **{name: str(x) for name, x in variables.items()}})
        try:
            outcome = cloudpickle.dumps((True, cloudpickle.loads(function)()))
        except BaseException:
            outcome = cloudpickle.dumps((False, traceback.format_exc()))
        connection.send_bytes(outcome)
