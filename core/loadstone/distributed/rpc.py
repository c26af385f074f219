"""Questions from one rank to another, whose answers are bytes."""

from __future__ import annotations

import datetime
import json
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from loadstone.base.errors import RankError
from loadstone.distributed.rank_group import RankGroup, StoreRankGroup

RpcCall = Callable[[Any], torch.Tensor]

# The wait for a question has no natural limit, and a rank that dies closes its sockets.
_PATIENCE = datetime.timedelta(days=7)
_HANG_UP, _MESSAGE, _FAILURE = range(3)


def _as_bytes(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(text.encode(errors="backslashreplace")), dtype=torch.uint8)


def encode_json(value: Any) -> torch.Tensor:
    return _as_bytes(json.dumps(value))


def decode_json(data: torch.Tensor) -> Any:
    return json.loads(data.numpy().tobytes())


class RpcChannel:
    """A gloo group of the group's own, whatever the device. Every rank of the group makes one."""

    def __init__(self, group: StoreRankGroup, purpose: str):
        group.barrier()  # Connecting blocks, and could not tell why a rank never came.
        self._ranks = group.ranks
        store = dist.distributed_c10d.PrefixStore(purpose, group.store)
        index = group.ranks.index(group.rank)
        self._group: Any = dist.ProcessGroupGloo(store, index, len(group.ranks), _PATIENCE)
        self._locks = {rank: threading.Lock() for rank in group.ranks}

    def ask(self, rank: int, question: Any) -> torch.Tensor:
        """The bytes that `rank` answers to a JSON value. Several threads may ask at once."""
        with self._locks[rank]:
            self._send(rank, _MESSAGE, encode_json(question))
            kind, data = self._receive(rank)
        if kind == _FAILURE:
            raise RankError(f"Rank {rank} failed: {data.numpy().tobytes().decode()}")
        return data

    def hang_up(self, rank: int) -> None:
        with self._locks[rank], suppress(RankError):
            self._send(rank, _HANG_UP, torch.empty(0, dtype=torch.uint8, device="cpu"))

    def serve(self, rank: int, answer: Callable[[Any], torch.Tensor]) -> None:
        """Answer the questions of `rank` with CPU tensors, until it hangs up."""
        while True:
            kind, data = self._receive(rank)
            if kind == _HANG_UP:
                return
            try:
                values = answer(decode_json(data)).contiguous()
                reply = _MESSAGE, values.as_strided([values.numel()], [1]).view(torch.uint8)
            except Exception as error:
                reply = _FAILURE, _as_bytes(f"{type(error).__name__}: {error}")
            self._send(rank, *reply)

    def _send(self, rank: int, kind: int, data: torch.Tensor) -> None:
        self._move(self._group.send, rank, torch.tensor([kind, len(data)], device="cpu"))
        self._move(self._group.send, rank, data)

    def _receive(self, rank: int) -> tuple[int, torch.Tensor]:
        header = torch.empty(2, dtype=torch.int64, device="cpu")
        self._move(self._group.recv, rank, header)
        kind, length = header.tolist()
        data = torch.empty(length, dtype=torch.uint8, device="cpu")
        self._move(self._group.recv, rank, data)
        return kind, data

    def _move(self, operation: Callable[..., Any], rank: int, data: torch.Tensor) -> None:
        try:
            if len(data):
                operation([data], self._ranks.index(rank), 0).wait()
        except RuntimeError as error:
            raise RankError(f"Rank {rank} died: its connection is closed.") from error


@contextmanager
def main_rank_rpc(group: RankGroup, askers: Collection[int], answer: RpcCall) -> Iterator[RpcCall]:
    """While all ranks are in this block, the main rank answers the askers from its own threads."""
    assert isinstance(group, StoreRankGroup)
    lines = RpcChannel(group, "relaying")

    def serve(rank: int) -> None:
        with suppress(RankError):  # The group reports a rank that has died.
            lines.serve(rank, answer)

    served = askers if group.is_main else ()
    # Daemons, since after a failure the main rank does not wait for the others to hang up.
    threads = [threading.Thread(target=serve, args=[rank], daemon=True) for rank in served]
    for thread in threads:
        thread.start()
    try:
        yield lambda question: lines.ask(group.main_rank, question)
    finally:
        if group.rank in askers:
            lines.hang_up(group.main_rank)
    for thread in threads:
        thread.join()
