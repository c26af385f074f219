"""A model's buffers: their dtype, and their broadcast from the main rank as in PyTorch's DDP."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from loadstone import RankError
from loadstone_fsdp.wrap_policy import find_transformers_modules


def cast_buffers(model: nn.Module, dtype: torch.dtype) -> None:
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_floating_point():
                setattr(module, name, buffer.to(dtype))


class BufferBroadcaster:
    """Broadcasts before each forward pass that follows one whose gradients are all-reduced."""

    def __init__(
        self, model: nn.Module, mesh: DeviceMesh, device: torch.device, syncs: Callable[[], bool]
    ):
        self._groups, self._device, self._syncs_grads = mesh.get_all_groups(), device, syncs
        self._is_due = False
        if mesh.size() > 1 and next(_find_buffers(model), None) is not None:
            model.register_forward_pre_hook(self._pre_forward, prepend=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _pre_forward(self, model: nn.Module, *_: object) -> None:
        was_due, self._is_due = self._is_due, torch.is_grad_enabled() and self._syncs_grads()
        if not was_due:
            return
        with torch.inference_mode(False), torch.no_grad():
            if not (buffers := self._find_broadcastable(model)):
                return
            flat = torch.cat([_as_bytes(buffer).to(self._device) for buffer in buffers])
            for group in self._groups:
                dist.broadcast(flat, group=group, group_src=0)
        with torch.inference_mode():  # A buffer may have been made in this mode.
            for buffer, data in zip(buffers, flat.split([b.nbytes for b in buffers]), strict=True):
                # Writing to `data` keeps the version that a pending backward pass will check.
                buffer.data.copy_(data.clone().view(buffer.dtype).view(buffer.shape))

    def _find_broadcastable(self, model: nn.Module) -> list[torch.Tensor]:
        """The buffers of one size on all ranks. A cache may have grown with one rank's batch."""
        found = list(_find_buffers(model))
        sizes = torch.tensor([_writable_bytes(each) for _, each, _ in found], device=self._device)
        bounds = torch.stack([sizes, -sizes])  # One all-reduce finds the maximum and the minimum.
        for group in self._groups:
            dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
        buffers = []
        for (name, buffer, persistent), (most, least) in zip(found, bounds.T.tolist(), strict=True):
            if most != -least and persistent:
                raise RankError(
                    f"The buffer {name} has different sizes on the ranks, so they cannot all take "
                    "the first rank's. Pass the strategy broadcast_buffers=False."
                )
            if buffer is not None and most == -least != 0:
                buffers.append(buffer)
        return buffers


def _find_buffers(model: nn.Module) -> Iterator[tuple[str, torch.Tensor | None, bool]]:
    """Each buffer's name, value and persistence. Tables that transformers computes are left out."""
    in_transformers = find_transformers_modules(model)
    for path, module in model.named_modules():
        for name, buffer in module._buffers.items():
            persistent = name not in module._non_persistent_buffers_set
            if persistent or module not in in_transformers:
                yield f"{path}.{name}".lstrip("."), buffer, persistent


def _writable_bytes(buffer: torch.Tensor | None) -> int:
    """A buffer's size, or 0 if it cannot be written to, as a sparse or an expanded one cannot."""
    if buffer is None or type(buffer) is not torch.Tensor or buffer.layout != torch.strided:
        return 0
    dims = zip(buffer.shape, buffer.stride(), strict=True)
    return 0 if any(size > 1 and stride == 0 for size, stride in dims) else buffer.nbytes


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
