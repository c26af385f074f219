"""The gloo process group over which a model's ranks exchange flags, plans and errors."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn

from loadstone import LoadstoneError, RankError
from loadstone_fsdp.parallel_dims import find_parallel_dims

#: For each default process group, the gloo groups by their ranks.
_GROUP_CACHE: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], dist.ProcessGroup]]
_GROUP_CACHE = weakref.WeakKeyDictionary()


def get_cpu_group(model: nn.Module) -> dist.ProcessGroup | None:
    """A gloo group of the ranks that hold a model, or None if this rank is alone."""
    if not dist.is_initialized():
        return None
    dims = find_parallel_dims(model)
    if dims is None and not any(hasattr(param, "device_mesh") for param in model.parameters()):
        return None
    ranks = tuple(sorted(dims.ranks if dims else range(dist.get_world_size())))
    if len(ranks) == 1:
        return None
    if len(ranks) == dist.get_world_size() and "cpu:gloo" in dist.get_backend_config():
        return dist.group.WORLD
    groups = _GROUP_CACHE.setdefault(dist.group.WORLD, {})
    if ranks not in groups:
        groups[ranks] = dist.new_group(list(ranks), backend="gloo", use_local_synchronization=True)
    return groups[ranks]


def is_main_rank(group: dist.ProcessGroup | None) -> bool:
    return group is None or group.rank() == 0


@contextmanager
def fail_together(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Every rank leaves this block with an exception, or none does."""
    if group is None:
        yield
        return
    failures: list[str | None] = [None] * group.size()
    try:
        yield
    except Exception as error:
        message = str(error) if isinstance(error, LoadstoneError) else repr(error)
        dist.all_gather_object(failures, f"Rank {dist.get_rank()}: {message}", group)
        raise
    dist.all_gather_object(failures, None, group)
    for failure in failures:
        if failure is not None:
            raise RankError(failure)
