"""An all-reduce of gradients in buckets, which can overlap with the backward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from loadstone_fsdp.replicated_param import ReplicatedParam

_BUCKET_BYTES = 32 << 20


@dataclass
class _Bucket:
    dtype: torch.dtype
    params: list[ReplicatedParam] = field(default_factory=list)
    nbytes: int = 0
    ready: set[ReplicatedParam] = field(default_factory=set)
    flat: torch.Tensor | None = None  # It is set when the all-reduce starts.
    work: Any = None
    #: Whether a gradient grew after the all-reduce began, as under reentrant checkpointing.
    stale: bool = False

    def views(self) -> Iterator[tuple[ReplicatedParam, torch.Tensor]]:
        """Each parameter, with its gradient's place in `flat`."""
        assert self.flat is not None
        views = self.flat.split([param.compute_param.numel() for param in self.params])
        for param, view in zip(self.params, views, strict=True):
            yield param, view.view(param.compute_param.shape)


class GradReducer:
    """Every rank all-reduces the same buckets in the same order, whichever gradients it has."""

    def __init__(self, mesh: DeviceMesh, reduce_dtype: torch.dtype | None, overlap: bool):
        self._groups, self._world_size = mesh.get_all_groups(), mesh.size()
        self._reduce_dtype, self._overlap = reduce_dtype, overlap
        self.prepare([])

    def prepare(self, params: Sequence[ReplicatedParam]) -> None:
        self._buckets: list[_Bucket] = []
        self._bucket_of: dict[ReplicatedParam, _Bucket] = {}
        bucket = None
        for param in reversed(params):  # Gradients come in about this order.
            dtype = param.compute_param.dtype
            if bucket is None or bucket.nbytes >= _BUCKET_BYTES or bucket.dtype != dtype:
                bucket = _Bucket(dtype)
                self._buckets.append(bucket)
            bucket.params.append(param)
            bucket.nbytes += param.compute_param.nbytes
            self._bucket_of[param] = bucket

    def mark_ready(self, param: ReplicatedParam) -> None:
        if (bucket := self._bucket_of.get(param)) is None:
            return
        bucket.ready.add(param)
        bucket.stale |= bucket.flat is not None
        for each in self._buckets:
            if not self._overlap or len(each.ready) < len(each.params):
                break
            if each.flat is None:
                self._start_all_reduce(each)

    @torch.no_grad()
    def _start_all_reduce(self, bucket: _Bucket) -> None:
        tensors = [param.compute_param for param in bucket.params]
        dtype = self._reduce_dtype if bucket.dtype.is_floating_point else None
        bucket.flat = tensors[0].new_zeros(sum(each.numel() for each in tensors), dtype=dtype)
        for param, view in bucket.views():
            if param.compute_param.grad is not None:
                view.copy_(param.compute_param.grad.to_dense())
        bucket.flat.div_(self._world_size)  # Dividing first keeps a float16 sum in range.
        bucket.work = dist.all_reduce(bucket.flat, group=self._groups[-1], async_op=True)

    def finalize(self) -> None:
        """A parameter that has a gradient on no rank gets none, as in one process."""
        buckets = self._buckets
        self.prepare([])  # Setting a gradient runs its hooks, which call `mark_ready` again.
        if not buckets:
            return
        for bucket in buckets:
            if bucket.flat is None:
                self._start_all_reduce(bucket)
        used, stale = self._all_reduce_flags(buckets)
        for bucket, is_stale in zip(buckets, stale, strict=True):
            bucket.work.wait()
            if is_stale:
                self._start_all_reduce(bucket)
                bucket.work.wait()
            for group in self._groups[:-1]:
                dist.all_reduce(bucket.flat, group=group)
            for param, grad in bucket.views():
                if param in used:
                    param.set_reduced_grad(grad)
            bucket.flat = bucket.work = None

    def _all_reduce_flags(self, buckets: list[_Bucket]) -> tuple[set[ReplicatedParam], list[int]]:
        """The parameters that have a gradient on any rank, and which buckets are stale on any."""
        params = [param for bucket in buckets for param in bucket.params]
        local = [param.compute_param.grad is not None for param in params]
        local += [bucket.stale for bucket in buckets]
        flags = torch.tensor(local, dtype=torch.int32, device=params[0].compute_param.device)
        for group in self._groups:
            dist.all_reduce(flags, group=group)
        counts = flags.tolist()
        used = {param for param, count in zip(params, counts, strict=False) if count}
        return used, counts[len(params) :]
