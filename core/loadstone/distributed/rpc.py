"""Remote calls between ranks. A request is a JSON value, and its response is a tensor of bytes."""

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
from loadstone.base.tensor_bytes import as_bytes
from loadstone.distributed.rank_group import RankGroup, StoreRankGroup

RpcCall = Callable[[Any], torch.Tensor]

# The wait for a request has no natural limit, and a rank that dies closes its sockets.
_TIMEOUT = datetime.timedelta(days=7)
_HANG_UP, _MESSAGE, _FAILURE = range(3)


def _encode_text(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(text.encode(errors="backslashreplace")), dtype=torch.uint8)


def encode_json(value: Any) -> torch.Tensor:
    return _encode_text(json.dumps(value))


def decode_json(data: torch.Tensor) -> Any:
    return json.loads(data.numpy().tobytes())


class RpcChannel:
    """A separate gloo process group, whatever the device. Every rank of the group must make it."""

    def __init__(self, group: StoreRankGroup, purpose: str):
        group.barrier()  # Connecting blocks, and could not tell why a rank never came.
        self._ranks = group.ranks
        store = dist.distributed_c10d.PrefixStore(purpose, group.store)
        index = group.ranks.index(group.rank)
        self._group: Any = dist.ProcessGroupGloo(store, index, len(group.ranks), _TIMEOUT)
        self._locks = {rank: threading.Lock() for rank in group.ranks}

    def ask(self, rank: int, request: Any) -> torch.Tensor:
        """Send a request to `rank` and return its response. Several threads may call at once."""
        with self._locks[rank]:
            self._send(rank, _MESSAGE, encode_json(request))
            kind, data = self._receive(rank)
        if kind == _FAILURE:
            raise RankError(f"Rank {rank} failed: {data.numpy().tobytes().decode()}")
        return data

    def hang_up(self, rank: int) -> None:
        with self._locks[rank], suppress(RankError):
            self._send(rank, _HANG_UP, torch.empty(0, dtype=torch.uint8, device="cpu"))

    def serve(self, rank: int, handler: Callable[[Any], torch.Tensor]) -> None:
        """Respond to the requests of `rank` with CPU tensors, until it hangs up."""
        while True:
            kind, data = self._receive(rank)
            if kind == _HANG_UP:
                return
            try:
                response = _MESSAGE, as_bytes(handler(decode_json(data)).contiguous())
            except Exception as error:
                response = _FAILURE, _encode_text(f"{type(error).__name__}: {error}")
            self._send(rank, *response)

    def _send(self, rank: int, kind: int, data: torch.Tensor) -> None:
        self._transfer(self._group.send, rank, torch.tensor([kind, len(data)], device="cpu"))
        self._transfer(self._group.send, rank, data)

    def _receive(self, rank: int) -> tuple[int, torch.Tensor]:
        header = torch.empty(2, dtype=torch.int64, device="cpu")
        self._transfer(self._group.recv, rank, header)
        kind, length = header.tolist()
        data = torch.empty(length, dtype=torch.uint8, device="cpu")
        self._transfer(self._group.recv, rank, data)
        return kind, data

    def _transfer(self, operation: Callable[..., Any], rank: int, data: torch.Tensor) -> None:
        try:
            if len(data):
                operation([data], self._ranks.index(rank), 0).wait()
        except RuntimeError as error:
            raise RankError(f"Rank {rank} died: its connection is closed.") from error


@contextmanager
def main_rank_rpc(
    group: RankGroup, clients: Collection[int], handler: RpcCall, purpose: str = "relaying"
) -> Iterator[RpcCall]:
    """While all ranks are in this block, the main rank serves each client from a thread."""
    assert isinstance(group, StoreRankGroup)
    channel = RpcChannel(group, purpose)

    def serve(rank: int) -> None:
        with suppress(RankError):  # The group reports a rank that has died.
            channel.serve(rank, handler)

    served = clients if group.is_main else ()
    # They are daemons, since after a failure the main rank does not wait for clients to hang up.
    threads = [threading.Thread(target=serve, args=[rank], daemon=True) for rank in served]
    for thread in threads:
        thread.start()
    try:
        yield lambda request: channel.ask(group.main_rank, request)
    finally:
        if group.rank in clients:
            channel.hang_up(group.main_rank)
    for thread in threads:
        thread.join()


@contextmanager
def peer_rpc(
    group: RankGroup, handler: RpcCall, purpose: str
) -> Iterator[Callable[[int, Any], torch.Tensor]]:
    """While all ranks are in this block, each serves every other one from a thread."""
    assert isinstance(group, StoreRankGroup)
    # On one channel, two ranks that ask each other would take a request for a response.
    upward, downward = (RpcChannel(group, f"{purpose}/{way}") for way in ("up", "down"))

    def channel(client: int, server: int) -> RpcChannel:
        return upward if client < server else downward

    def serve(rank: int) -> None:
        with suppress(RankError):  # The group reports a rank that has died.
            channel(rank, group.rank).serve(rank, handler)

    peers = [rank for rank in group.ranks if rank != group.rank]
    threads = [threading.Thread(target=serve, args=[rank], daemon=True) for rank in peers]
    for thread in threads:
        thread.start()
    try:
        yield lambda rank, request: channel(group.rank, rank).ask(rank, request)
    finally:
        for rank in peers:
            channel(group.rank, rank).hang_up(rank)
    for thread in threads:
        thread.join()
