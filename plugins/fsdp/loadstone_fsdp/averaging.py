"""Averaging gradients across ranks in buckets, while the backward pass is still running."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

_BUCKET_BYTES = 32 << 20


class Member(Protocol):
    """A parameter whose ``twin.grad`` is to be averaged."""

    twin: nn.Parameter

    def accept(self, average: torch.Tensor) -> None: ...


@dataclass
class _Bucket:
    members: list[Member] = field(default_factory=list)
    size: int = 0
    arrived: set[int] = field(default_factory=set)
    flat: torch.Tensor | None = None
    work: Any = None
    #: Whether a gradient grew after the bucket was sent, as under reentrant checkpointing.
    stale: bool = False


class Averager:
    """Every rank sends the same buckets in the same order, whichever gradients it has."""

    def __init__(self, mesh: DeviceMesh, dtype: torch.dtype | None, early: bool):
        self._groups, self._count = mesh.get_all_groups(), mesh.size()
        self._dtype, self._early = dtype, early
        self.finishing = False
        self.begin([])

    def begin(self, members: Sequence[Member]) -> None:
        self._buckets: list[_Bucket] = []
        self._homes: dict[int, _Bucket] = {}
        self._sent = 0
        for member in reversed(members):  # Gradients come in about this order.
            last = self._buckets[-1] if self._buckets else None
            if (
                not last
                or last.size >= _BUCKET_BYTES
                or last.members[0].twin.dtype != member.twin.dtype
            ):
                self._buckets.append(last := _Bucket())
            last.members.append(member)
            last.size += member.twin.nbytes
            self._homes[id(member)] = last

    def ready(self, member: Member) -> None:
        if (bucket := self._homes.get(id(member))) is None:
            return
        bucket.arrived.add(id(member))
        bucket.stale |= bucket.flat is not None
        for bucket in self._buckets[self._sent :] if self._early else ():
            if len(bucket.arrived) < len(bucket.members):
                break
            self._send(bucket)
            self._sent += 1

    @torch.no_grad()
    def _send(self, bucket: _Bucket) -> None:
        twins = [member.twin for member in bucket.members]
        dtype = self._dtype if twins[0].is_floating_point() else None
        bucket.flat = twins[0].new_zeros(sum(twin.numel() for twin in twins), dtype=dtype)
        for twin, part in zip(twins, self._parts(bucket), strict=True):
            if twin.grad is not None:
                part.copy_(twin.grad.to_dense())
        # Dividing first keeps a float16 sum in range.
        bucket.work = dist.all_reduce(
            bucket.flat.div_(self._count), group=self._groups[-1], async_op=True
        )

    def _parts(self, bucket: _Bucket) -> list[torch.Tensor]:
        assert bucket.flat is not None
        parts = bucket.flat.split([member.twin.numel() for member in bucket.members])
        return [part.view(m.twin.shape) for part, m in zip(parts, bucket.members, strict=True)]

    def finish(self) -> None:
        """A parameter that has a gradient on no rank gets none, as in one process."""
        if not self._buckets:
            return
        self.finishing = True
        try:
            for bucket in self._buckets[self._sent :]:
                self._send(bucket)
            used, stale = self._on_any_rank()
            for bucket, is_stale in zip(self._buckets, stale, strict=True):
                bucket.work.wait()
                if is_stale:
                    self._send(bucket)
                    bucket.work.wait()
                for group in self._groups[:-1]:
                    dist.all_reduce(bucket.flat, group=group)
                for member, part in zip(bucket.members, self._parts(bucket), strict=True):
                    if id(member) in used:
                        member.accept(part)
                bucket.flat = bucket.work = None
        finally:
            self.finishing = False
            self.begin([])

    def _on_any_rank(self) -> tuple[set[int], list[int]]:
        members = [member for bucket in self._buckets for member in bucket.members]
        facts = [m.twin.grad is not None for m in members] + [b.stale for b in self._buckets]
        flags = torch.tensor(facts, dtype=torch.int32, device=members[0].twin.device)
        for group in self._groups:
            dist.all_reduce(flags, group=group)
        counts = flags.tolist()
        used = {id(member) for member, count in zip(members, counts, strict=False) if count}
        return used, counts[len(members) :]
