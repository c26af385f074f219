"""Starting a process group, and laying ranks out on a mesh."""

from __future__ import annotations

import dataclasses
import datetime
import os
import weakref
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from loadstone.base.errors import OptionError, RankError
from loadstone.base.forks import Lock
from loadstone.base.launchers import launch_info, rendezvous
from loadstone.base.request import LoadRequest
from loadstone.devices.backend import Backend
from loadstone.devices.placement import note_group_device

_START_LOCK = Lock()
_MESH_CACHE: weakref.WeakKeyDictionary[Any, dict[object, DeviceMesh]] = weakref.WeakKeyDictionary()


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def with_rank(request: LoadRequest) -> LoadRequest:
    launch = launch_info()
    rank = dist.get_rank() if has_group() else launch.rank
    size = dist.get_world_size() if has_group() else launch.world_size
    return dataclasses.replace(request, rank=rank, world_size=size, local_rank=launch.local_rank)


def start_group(
    backend: Backend, collective: str | None = None, timeout: datetime.timedelta | None = None
) -> None:
    if not dist.is_available():
        raise OptionError("This build of PyTorch has no torch.distributed, which ranks need.")
    if collective is None and backend.device.type != "cpu" and backend.collective != "gloo":
        collective = f"cpu:gloo,{backend.device.type}:{backend.collective}"
    with _START_LOCK:
        backend.activate()
        if has_group():
            return
        launch = launch_info()
        store, where = None, ""
        if launch.world_size == 1 and "MASTER_PORT" not in os.environ:
            store = dist.HashStore()  # type: ignore[attr-defined]
        else:
            host, port = rendezvous(launch)
            where = f" at {host}:{port}"
            exported = {
                "RANK": launch.rank,
                "WORLD_SIZE": launch.world_size,
                "LOCAL_RANK": launch.local_rank,
                "LOCAL_WORLD_SIZE": launch.local_size,
                "MASTER_ADDR": host,
                "MASTER_PORT": port,
            }
            os.environ.update({k: str(v) for k, v in exported.items() if v is not None})
        try:
            dist.init_process_group(
                collective or backend.collective,
                timeout=timeout,
                store=store,
                rank=launch.rank,
                world_size=launch.world_size,
            )
        except (RuntimeError, ValueError, AssertionError) as error:
            summary = str(error).partition("\n")[0]
            raise RankError(
                f"Rank {launch.rank} of {launch.world_size} could not join a process group{where}: "
                f"{summary}"
            ) from error
        note_group_device(dist.group.WORLD, backend.device)


def device_mesh(backend: Backend, axes: Mapping[str, int]) -> DeviceMesh:
    """A device mesh of all ranks for a strategy. Adjacent ranks differ in the last axis.

    Call it on every rank, when a change is applied. It starts a process group if there is none, and
    the same axes give the same mesh.
    """
    start_group(backend)
    meshes = _MESH_CACHE.setdefault(dist.group.WORLD, {})
    key = backend.device.type, *axes.items()
    if key not in meshes:
        shape, names = tuple(axes.values()), tuple(axes)
        meshes[key] = init_device_mesh(backend.device.type, shape, mesh_dim_names=names)
    return meshes[key]


def participating_ranks(request: LoadRequest) -> tuple[int, ...]:
    """The ranks that load together: those of the strategies' ``mesh``, if they share one."""
    if not request.strategies:
        return (request.rank,)
    first, *others = (getattr(each, "mesh", None) for each in request.strategies)
    if first is None or not has_group() or any(other is not first for other in others):
        return tuple(range(request.world_size))
    if isinstance(first, dist.ProcessGroup):
        return tuple(dist.get_process_group_ranks(first))
    ranks = tuple(first.mesh.flatten().tolist())
    if request.rank not in ranks:
        raise OptionError(f"Rank {request.rank} is not in the mesh of ranks {list(ranks)}.")
    return ranks
