"""A split as the shards and the changes that the hooks answer."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from loadstone import Backend, LoadRequest, ModelChange, Param, Region, Shard, device_mesh
from loadstone_tp.options import TensorParallel
from loadstone_tp.running.collectives import Ranks
from loadstone_tp.running.installing import Installer
from loadstone_tp.splitting import split_of


def answers(
    model: nn.Module,
    params: Sequence[Param],
    backend: Backend,
    request: LoadRequest,
    options: TensorParallel,
) -> tuple[list[ModelChange], dict[tuple[int, str], Shard]]:
    rank, size = options.place(request)
    name = "tensor-parallel"
    if size == 1:
        notes = ["There is one rank, so tensor parallel splits nothing."]
        return [
            ModelChange(name, lambda _: None, stage="tensor_parallel", strategy="tp", notes=notes)
        ], {}

    names = {id(t): name for name, t in (*model.named_buffers(), *model.named_parameters())}
    named = {names[id(getattr(param.module, param.attribute))]: param for param in params}
    split = split_of(model, named, options, size)
    installer = Installer(model, named, split)

    def connect(_: nn.Module) -> None:
        axes = {"data": request.world_size // size, "tp": size}
        group = options.own_group() or device_mesh(backend, axes).get_group("tp")
        installer.before_loading(Ranks(group, rank, size, backend.device))

    shards = {
        (id(named[key].module), named[key].attribute): Shard(
            Region.whole(named[key].shape), dim=held.dim, spans=held.spans(rank), note=held.role
        )
        for key, held in split.held.items()
    }
    changes = [
        ModelChange(name, connect, stage="tensor_parallel", strategy="tp", notes=split.notes),
        ModelChange(f"{name} gradients", lambda _: installer.after_loading(), stage="loaded"),
    ]
    return changes, shards
