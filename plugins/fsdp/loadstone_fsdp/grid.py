"""How the ranks are laid out: copies of the model, shards of a copy, and tensor parallel."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import loadstone
from loadstone import Backend, LoadRequest, OptionError
from loadstone_fsdp.options import FSDP, HSDP, DataParallel

_GRIDS: weakref.WeakKeyDictionary[nn.Module, Grid] = weakref.WeakKeyDictionary()
_GROUPS: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Grid:
    """One rank's view of the layout. Making it needs no process group.

    Attributes:
        ranks: all that hold the model, with those of each tensor-parallel group side by side.
        axes: the sizes of those over which gradients are averaged. FSDP shards over the last.
        index: this rank's place along the last of them.
        given: those axes of the user's mesh.
    """

    backend: Backend
    ranks: tuple[int, ...]
    axes: dict[str, int]
    index: int
    tp: int
    given: DeviceMesh | None = None
    param_dtype: torch.dtype | str | None = None

    @property
    def shards(self) -> int:
        return list(self.axes.values())[-1]

    def mesh(self) -> DeviceMesh:
        if self.given is not None:
            return self.given
        if self.tp == 1:
            return loadstone.device_mesh(self.backend, self.axes)
        return loadstone.device_mesh(self.backend, self.axes | {"tp": self.tp})[tuple(self.axes)]


def record(model: nn.Module, grid: Grid) -> None:
    _GRIDS[model] = grid


def laid_out(model: nn.Module) -> Iterator[nn.Module]:
    """The modules that were given a strategy: the model itself, or those that it wraps."""
    return (each for each in model.modules() if each in _GRIDS)


def grid_of(model: nn.Module) -> Grid | None:
    """The grid of a model that was given a strategy, or of the one that it wraps."""
    return next((_GRIDS[each] for each in laid_out(model)), None)


def host_group(model: nn.Module) -> dist.ProcessGroup | None:
    """A gloo group of the ranks that hold a model; None if this rank is alone."""
    grid = grid_of(model)
    if not dist.is_initialized() or (grid is None and not _has_dtensors(model)):
        return None
    ranks = tuple(sorted(grid.ranks if grid else range(dist.get_world_size())))
    if len(ranks) == 1:
        return None
    if len(ranks) == dist.get_world_size() and "cpu:gloo" in dist.get_backend_config():
        return dist.group.WORLD
    groups = _GROUPS.setdefault(dist.group.WORLD, {})
    if ranks not in groups:
        groups[ranks] = dist.new_group(list(ranks), backend="gloo", use_local_synchronization=True)
    group: dist.ProcessGroup = groups[ranks]
    return group


def _has_dtensors(model: nn.Module) -> bool:
    return any(hasattr(parameter, "device_mesh") for parameter in model.parameters())


def lay_out(request: LoadRequest, backend: Backend, options: DataParallel | None) -> Grid:
    parallel = next((s for s in request.strategies if getattr(s, "name", s) == "tp"), None)
    theirs = getattr(parallel, "mesh", None)
    tp = 1 if parallel is None else _tp_size(parallel, request.world_size)
    mesh = options.mesh if options else None
    if mesh is None and len(getattr(theirs, "mesh_dim_names", None) or ()) > 1 and options:
        mesh = theirs
    if options is not None and mesh is not None:
        return _on_mesh(mesh, backend, options, tp)
    if options is None:
        ranks = _ranks_in(theirs) if theirs is not None else tuple(range(request.world_size))
        return Grid(backend, ranks, {}, 0, tp)
    first = request.rank // tp * tp
    if theirs is not None and _ranks_in(theirs) != tuple(range(first, first + tp)):
        raise OptionError(
            f"Give tensor parallel and {options.name} one mesh that has an axis named 'tp'."
        )
    if request.world_size % tp:
        raise OptionError(f"{request.world_size} ranks cannot form tensor-parallel groups of {tp}.")
    size = request.world_size // tp
    axes = {"data": size}
    if isinstance(options, HSDP):
        shards = options.shard_size or _on_one_machine(request, tp)
        if size % shards:
            raise OptionError(
                f"hsdp cannot divide {size} data-parallel ranks into groups of {shards}. "
                "Pass HSDP(shard_size=) with a divisor."
            )
        axes = {"replicate": size // shards, "shard": shards}
    index = request.rank // tp % list(axes.values())[-1]
    return Grid(
        backend, tuple(range(request.world_size)), axes, index, tp, None, options.param_dtype
    )


def _ranks_in(mesh: Any) -> tuple[int, ...]:
    if isinstance(mesh, dist.ProcessGroup):
        return tuple(dist.get_process_group_ranks(mesh))
    names = mesh.mesh_dim_names or ()
    ranks = mesh.mesh.movedim(names.index("tp"), -1) if "tp" in names else mesh.mesh
    return tuple(ranks.flatten().tolist())


def _tp_size(parallel: object, world_size: int) -> int:
    size, mesh = getattr(parallel, "size", None), getattr(parallel, "mesh", None)
    if size is None and mesh is not None:
        size = (mesh["tp"] if "tp" in (getattr(mesh, "mesh_dim_names", ()) or ()) else mesh).size()
    return int(size or world_size)


def _on_one_machine(request: LoadRequest, tp: int) -> int:
    # Starting a process group exports this variable under every launcher that knows the number.
    local = os.environ.get("LOCAL_WORLD_SIZE", "")
    if local.isdigit() and not request.headers_only:
        return max(int(local) // tp, 1)
    if request.world_size == tp:
        return 1
    raise OptionError(
        "hsdp shards within a machine, and nothing says how many ranks each has. "
        "Pass HSDP(shard_size=)."
    )


def _on_mesh(mesh: DeviceMesh, backend: Backend, options: DataParallel, tp: int) -> Grid:
    names = mesh.mesh_dim_names or ()
    if (mesh["tp"].size() if "tp" in names else 1) != tp:
        raise OptionError(
            f"Tensor parallel has {tp} ranks in a group, so the mesh of {options.name} needs an "
            "axis named 'tp' of that size."
        )
    if mesh.device_type != backend.device.type:
        raise OptionError(f"The mesh is on {mesh.device_type}, and the model on {backend.device}.")
    count = mesh.ndim - ("tp" in names)
    wanted = (2,) if isinstance(options, HSDP) else (1,) if isinstance(options, FSDP) else (1, 2)
    if count not in wanted or (count > 1 and not names):
        raise OptionError(
            f"Besides any 'tp', fsdp takes a mesh with one axis, hsdp one with two named axes, and "
            f"ddp either. This one has {count}."
        )
    data = mesh[tuple(name for name in names if name != "tp")] if "tp" in names else mesh
    axes = dict(zip(data.mesh_dim_names or ("data",), data.shape, strict=True))
    index = data.get_local_rank(data.ndim - 1)
    return Grid(backend, _ranks_in(mesh), axes, index, tp, data, options.param_dtype)
