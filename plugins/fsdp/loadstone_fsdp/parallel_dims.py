"""How the ranks divide into the replicate, shard and tensor-parallel axes of a device mesh."""

from __future__ import annotations

import os
import weakref
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import loadstone
from loadstone import Backend, LoadRequest, OptionError
from loadstone_fsdp.options import FSDP, HSDP, DataParallel

#: Every model that has a strategy. The dims are no attribute, so that they stay out of its pickle.
MODEL_DIMS: weakref.WeakKeyDictionary[nn.Module, ParallelDims] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class ParallelDims:
    """The sizes of the mesh's axes, and this rank's place. Making it needs no process group.

    Attributes:
        ranks: all that hold the model, with those of each tensor-parallel group side by side.
        tp: the size of a tensor-parallel group.
        dp_axes: the size of each data-parallel axis, if there is one. FSDP shards over the last.
        shard_rank: this rank's coordinate on the last data-parallel axis.
        user_mesh: the data-parallel axes of the mesh that the user gave.
    """

    backend: Backend
    ranks: tuple[int, ...]
    tp: int
    dp_axes: dict[str, int]
    shard_rank: int = 0
    param_dtype: torch.dtype | str | None = None
    user_mesh: DeviceMesh | None = None

    @property
    def dp(self) -> int:
        return len(self.ranks) // self.tp

    @property
    def dp_shard(self) -> int:
        return list(self.dp_axes.values())[-1]

    def dp_mesh(self) -> DeviceMesh:
        if self.user_mesh is not None:
            return self.user_mesh
        if self.tp == 1:
            return loadstone.device_mesh(self.backend, self.dp_axes)
        mesh = loadstone.device_mesh(self.backend, self.dp_axes | {"tp": self.tp})
        return mesh[tuple(self.dp_axes)]


def find_parallel_dims(model: nn.Module) -> ParallelDims | None:
    """The dims of a model that has a strategy, or of the one that it wraps."""
    return next((MODEL_DIMS[module] for module in model.modules() if module in MODEL_DIMS), None)


def make_parallel_dims(
    request: LoadRequest, backend: Backend, options: DataParallel | None
) -> ParallelDims:
    # Plugins do not import each other, so tensor parallel is known by its name and its attributes.
    tp_options = next((s for s in request.strategies if getattr(s, "name", s) == "tp"), None)
    tp_mesh = getattr(tp_options, "mesh", None)
    tp = 1 if tp_options is None else _tp_size(tp_options, request.world_size)
    world = tuple(range(request.world_size))
    if options is None:
        return ParallelDims(backend, world if tp_mesh is None else _mesh_ranks(tp_mesh), tp, {})
    if options.mesh is not None:
        return _from_mesh(options.mesh, backend, options, tp)
    if tp_mesh is not None and len(_axis_names(tp_mesh)) > 1:
        return _from_mesh(tp_mesh, backend, options, tp)

    dp_rank = request.rank // tp
    tp_ranks = tuple(range(dp_rank * tp, (dp_rank + 1) * tp))
    if tp_mesh is not None and _mesh_ranks(tp_mesh) != tp_ranks:
        raise OptionError(
            f"Give tensor parallel and {options.name} one mesh that has an axis named 'tp'."
        )
    if request.world_size % tp:
        raise OptionError(f"{request.world_size} ranks cannot form tensor-parallel groups of {tp}.")
    dp = dp_shard = request.world_size // tp
    axes = {"data": dp}
    if isinstance(options, HSDP):
        dp_shard = options.shard_size or _dp_ranks_per_node(request, tp)
        if dp % dp_shard:
            raise OptionError(
                f"hsdp cannot divide {dp} data-parallel ranks into groups of {dp_shard}. "
                "Pass HSDP(shard_size=) with a divisor."
            )
        axes = {"replicate": dp // dp_shard, "shard": dp_shard}
    return ParallelDims(backend, world, tp, axes, dp_rank % dp_shard, options.param_dtype)


def _axis_names(mesh: DeviceMesh | dist.ProcessGroup) -> tuple[str, ...]:
    return getattr(mesh, "mesh_dim_names", None) or ()


def _mesh_ranks(mesh: DeviceMesh | dist.ProcessGroup) -> tuple[int, ...]:
    if isinstance(mesh, dist.ProcessGroup):
        return tuple(dist.get_process_group_ranks(mesh))
    names = _axis_names(mesh)
    ranks = mesh.mesh.movedim(names.index("tp"), -1) if "tp" in names else mesh.mesh
    return tuple(ranks.flatten().tolist())


def _tp_size(tp_options: object, world_size: int) -> int:
    size, mesh = getattr(tp_options, "size", None), getattr(tp_options, "mesh", None)
    if size is None and mesh is not None:
        size = mesh["tp"].size() if "tp" in _axis_names(mesh) else mesh.size()
    return int(size or world_size)


def _dp_ranks_per_node(request: LoadRequest, tp: int) -> int:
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


def _from_mesh(mesh: DeviceMesh, backend: Backend, options: DataParallel, tp: int) -> ParallelDims:
    names = _axis_names(mesh)
    if (mesh["tp"].size() if "tp" in names else 1) != tp:
        raise OptionError(
            f"Tensor parallel has {tp} ranks in a group, so the mesh of {options.name} needs an "
            "axis named 'tp' of that size."
        )
    if mesh.device_type != backend.device.type:
        raise OptionError(f"The mesh is on {mesh.device_type}, and the model on {backend.device}.")
    count = mesh.ndim - names.count("tp")
    allowed = (2,) if isinstance(options, HSDP) else (1,) if isinstance(options, FSDP) else (1, 2)
    if count not in allowed or (count > 1 and not names):
        raise OptionError(
            f"Besides any 'tp', fsdp takes a mesh with one axis, hsdp one with two named axes, and "
            f"ddp either. This one has {count}."
        )
    dp_mesh = mesh[tuple(name for name in names if name != "tp")] if "tp" in names else mesh
    axes = dict(zip(dp_mesh.mesh_dim_names or ("data",), dp_mesh.shape, strict=True))
    rank = dp_mesh.get_local_rank(dp_mesh.ndim - 1)
    return ParallelDims(backend, _mesh_ranks(mesh), tp, axes, rank, options.param_dtype, dp_mesh)
