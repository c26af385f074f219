"""A split as the shards and the changes that the hooks answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torch import nn
from transformers import PreTrainedModel

from loadstone import Backend, LoadRequest, ModelChange, Param, Region, Shard, device_mesh
from loadstone_tp.options import TensorParallel
from loadstone_tp.running.collectives import Ranks
from loadstone_tp.running.installing import Installer
from loadstone_tp.split import Split
from loadstone_tp.splitting import split_of

_LAST_PLANNED: dict[object, Split] = {}


def _split(
    model: nn.Module,
    params: Mapping[str, Param],
    options: TensorParallel,
    size: int,
    request: LoadRequest,
) -> Split:
    """`loadstone.plan` is often asked about each rank in turn, and one trace serves them all."""
    custom = options.example_inputs is not None or request.model_kwargs or request.loras
    if not request.headers_only or custom or not isinstance(model, PreTrainedModel):
        return split_of(model, params, options, size)
    weights = tuple((name, param.shape, repr(param.encoding)) for name, param in params.items())
    key = type(model), model.config.to_json_string(), weights, repr(options), size
    if (split := _LAST_PLANNED.get(key)) is None:
        split = split_of(model, params, options, size)
        _LAST_PLANNED.clear()
        _LAST_PLANNED[key] = split
    return split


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
    split = _split(model, named, options, size, request)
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
    swaps = len(request.strategies) > 1
    changes = [
        ModelChange(name, connect, stage="tensor_parallel", strategy="tp", notes=split.notes),
        ModelChange(f"{name} gradients", lambda _: installer.after_loading(swaps), stage="loaded"),
    ]
    return changes, shards
