"""Starting a process group, and laying ranks out on a mesh."""

from __future__ import annotations

import dataclasses
import datetime
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from loadstone.base.errors import OptionError, RankError
from loadstone.base.forks import Lock
from loadstone.base.launchers import launch_info, rendezvous
from loadstone.base.request import LoadRequest
from loadstone.devices.backend import Backend
from loadstone.devices.placement import note_group_device

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_STARTING = Lock()
_MESHES: weakref.WeakKeyDictionary[Any, dict[object, DeviceMesh]] = weakref.WeakKeyDictionary()


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def with_rank(request: LoadRequest) -> LoadRequest:
    here = launch_info()
    rank, size = (
        (dist.get_rank(), dist.get_world_size()) if has_group() else (here.rank, here.world_size)
    )
    return dataclasses.replace(request, rank=rank, world_size=size, local_rank=here.local_rank)


def start_group(
    backend: Backend, collective: str | None = None, timeout: datetime.timedelta | None = None
) -> None:
    if not dist.is_available():
        raise OptionError("This build of PyTorch has no torch.distributed, which ranks need.")
    if collective is None and backend.device.type != "cpu" and backend.collective != "gloo":
        collective = f"cpu:gloo,{backend.device.type}:{backend.collective}"
    with _STARTING:
        backend.activate()
        if has_group():
            return
        here = launch_info()
        store, where = None, ""
        if here.world_size == 1 and "MASTER_PORT" not in os.environ:
            store = dist.HashStore()  # type: ignore[attr-defined]
        else:
            host, port = rendezvous(here)
            where = f" at {host}:{port}"
            exported = {
                "RANK": here.rank,
                "WORLD_SIZE": here.world_size,
                "LOCAL_RANK": here.local_rank,
                "LOCAL_WORLD_SIZE": here.local_size,
                "MASTER_ADDR": host,
                "MASTER_PORT": port,
            }
            os.environ.update({k: str(v) for k, v in exported.items() if v is not None})
        try:
            dist.init_process_group(
                collective or backend.collective,
                timeout=timeout,
                store=store,
                rank=here.rank,
                world_size=here.world_size,
            )
        except (RuntimeError, ValueError, AssertionError) as error:
            raise RankError(
                f"Rank {here.rank} of {here.world_size} could not join a process group{where}: "
                f"{str(error).partition(chr(10))[0]}"
            ) from error
        note_group_device(dist.group.WORLD, backend.device)


def device_mesh(backend: Backend, axes: Mapping[str, int]) -> DeviceMesh:
    """All ranks as a mesh with these axes, the last of which joins neighbours. For strategies.

    Call it on every rank, when a change is applied. It starts a process group if there is none, and
    the same axes give the same mesh.
    """
    from torch.distributed.device_mesh import init_device_mesh

    start_group(backend)
    meshes = _MESHES.setdefault(dist.group.WORLD, {})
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
