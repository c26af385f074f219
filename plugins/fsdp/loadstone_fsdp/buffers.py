"""Giving every copy of a model the first one's buffers, when PyTorch's DDP would."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from loadstone import RankError

Slot = tuple[str, nn.Module, str]


def _slots(model: nn.Module) -> Iterator[Slot]:
    """All buffers but the tables that transformers computes from a config and a batch's length."""
    inner = (each for each in model.modules() if isinstance(each, PreTrainedModel))
    computing = {module for each in inner for module in each.modules()}
    for path, module in model.named_modules():
        for name in module._buffers:
            if module not in computing or name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}".lstrip("."), module, name


def _size(buffer: torch.Tensor | None) -> int:
    """In bytes; 0 for one that cannot be written to, such as a sparse or an expanded one."""
    if buffer is None or type(buffer) is not torch.Tensor or buffer.layout != torch.strided:
        return 0
    steps = zip(buffer.shape, buffer.stride(), strict=True)
    return 0 if any(length > 1 and not step for length, step in steps) else buffer.nbytes


class BufferBroadcaster:
    """Broadcasts before each forward pass that follows one whose gradients are to be averaged."""

    def __init__(
        self, model: nn.Module, mesh: DeviceMesh, device: torch.device, syncs: Callable[[], bool]
    ):
        self._groups, self._device, self._syncs = mesh.get_all_groups(), device, syncs
        self._due = False
        if mesh.size() > 1 and next(_slots(model), None) is not None:
            model.register_forward_pre_hook(self._before_forward, prepend=True)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, model: nn.Module, *_: object) -> None:
        due, self._due = self._due, torch.is_grad_enabled() and self._syncs()
        if not due:
            return
        with torch.inference_mode(False), torch.no_grad():
            if not (buffers := self._alike(list(_slots(model)))):
                return
            flat = torch.cat([_bytes_of(each).to(self._device) for each in buffers])
            for group in self._groups:
                dist.broadcast(flat, group=group, group_src=0)
        with torch.inference_mode():  # A buffer may have been made in this mode.
            for buffer, part in zip(buffers, flat.split([b.nbytes for b in buffers]), strict=True):
                # Through `data`, or a backward pass that is still to come would refuse the buffer.
                buffer.data.copy_(part.clone().view(buffer.dtype).view(buffer.shape))

    def _alike(self, slots: list[Slot]) -> list[torch.Tensor]:
        """The buffers of one size on all ranks. A cache may have grown with one rank's batch."""
        buffers = [module._buffers[name] for _, module, name in slots]
        sizes = torch.tensor([_size(each) for each in buffers], device=self._device)
        bounds = torch.stack([sizes, -sizes])
        for group in self._groups:
            dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
        alike = []
        for slot, buffer, (most, least) in zip(slots, buffers, bounds.T.tolist(), strict=True):
            path, module, name = slot
            if most != -least and name not in module._non_persistent_buffers_set:
                raise RankError(
                    f"The buffer {path} has different sizes on the ranks, so they cannot all take "
                    "the first rank's. Pass the strategy broadcast_buffers=False."
                )
            if buffer is not None and most == -least != 0:
                alike.append(buffer)
        return alike


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
