"""When the strategies take and free memory in a training step, for Loadstone's estimate of one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from loadstone_fsdp.options import FSDP, DataParallel
from loadstone_fsdp.parallel_dims import ParallelDims
from loadstone_fsdp.sharding import is_in_backward
from loadstone_fsdp.unit_assignment import UnitAssignment

Hold = Callable[[int], object]


def simulate_ddp(
    model: nn.Module,
    hold: Hold,
    options: DataParallel,
    params: Iterable[nn.Parameter] | None = None,
) -> None:
    """Each gradient has a copy in a bucket, and ``param_dtype`` needs a copy of each parameter."""
    held: list[object] = []
    for param in model.parameters() if params is None else params:
        if _cast(param, options):
            held.append(hold(param.nbytes))
        if param.requires_grad:
            param.register_post_accumulate_grad_hook(
                lambda param: held.append(hold(_reduced_bytes(param, options)))
            )
    # The hook keeps the copies counted even if none of these parameters trains.
    model.register_forward_pre_hook(lambda *_, held=held: None)


def simulate_fsdp(
    model: nn.Module, hold: Hold, options: FSDP, dims: ParallelDims, assignment: UnitAssignment
) -> None:
    params: dict[Any, dict[nn.Parameter, None]] = defaultdict(dict)
    for param, unit in assignment.walk(model):
        params[unit][param] = None
    simulate_ddp(model, hold, options, params.pop(None, {}))
    units = _Units(hold, options, dims, {unit: list(each) for unit, each in params.items()})
    for unit in params:
        unit.register_forward_pre_hook(units.pre_forward)
        unit.register_forward_hook(units.post_forward)


def _cast(param: nn.Parameter, options: Any) -> bool:
    if not param.is_floating_point() or options.param_dtype in (None, param.dtype):
        return False
    param.data = param.data.to(options.param_dtype)
    return True


def _reduced_bytes(param: torch.Tensor, options: Any) -> int:
    itemsize: int = (options.reduce_dtype or param.dtype).itemsize
    return param.numel() * itemsize


class _Units:
    """Follows ``fully_shard``, whose collectives each work on a flat copy of a unit's tensors."""

    def __init__(
        self,
        hold: Hold,
        options: FSDP,
        dims: ParallelDims,
        params: dict[nn.Module, list[nn.Parameter]],
    ):
        self._hold, self._options, self._params = hold, options, params
        self._all_gathers = dims.dp_shard > 1
        # gloo makes one more flat copy during each collective.
        self._copies = dims.backend.collective == "gloo" and self._all_gathers
        self._unsharded: dict[nn.Module, object] = {}
        self._prefetched: dict[nn.Module, object] = {}
        self._grads: dict[nn.Module, list[object]] = defaultdict(list)
        self._last_all_gather: object = None
        self._last_reduce_scatter: object = None
        self._finished: list[nn.Module] = []
        self._in_backward: list[nn.Module] = []
        for unit, each in params.items():
            for param in each:
                _cast(param, options)
                if param.requires_grad:
                    param.register_post_accumulate_grad_hook(partial(self._keep_grad, unit))

    def _keep_grad(self, unit: nn.Module, param: torch.Tensor) -> None:
        self._grads[unit].append(self._hold(param.nbytes))

    def _bytes(self, unit: nn.Module) -> int:
        return sum(param.nbytes for param in self._params[unit])

    def _prefetch(self, units: Iterable[nn.Module]) -> None:
        for unit in units:
            if self._all_gathers and unit not in self._unsharded and unit not in self._prefetched:
                self._prefetched[unit] = self._hold(self._bytes(unit))
                self._hold(self._bytes(unit) * self._copies)

    def _unshard(self, unit: nn.Module) -> object:
        """Return the flat buffer that the parameters were copied out of."""
        self._prefetch([unit])
        self._last_all_gather = None
        if unit not in self._unsharded:
            self._unsharded[unit] = self._hold(self._bytes(unit))
        return self._prefetched.pop(unit, None)

    def pre_forward(self, unit: nn.Module, _: object) -> None:
        if not is_in_backward():  # Checkpointing runs a forward pass again there.
            self._last_all_gather = self._unshard(unit)
            order = list(self._params)
            self._prefetch(order[order.index(unit) + 1 :][: self._options.prefetch])

    def post_forward(self, unit: nn.Module, _: object, output: object) -> None:
        if is_in_backward():
            return
        self._finished.append(unit)
        if self._options.reshard_after_forward:
            self._unsharded.pop(unit, None)
        pre_backward = partial(self._pre_backward, len(self._finished) - 1)
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                tensor.register_hook(pre_backward)

    def _pre_backward(self, index: int, _: object) -> None:
        unit = self._finished[index]
        if unit in self._in_backward:
            return
        # A unit's last output may be that of the unit around it, whose hook then comes second.
        for other in list(self._in_backward):
            if unit not in other.modules() and other not in unit.modules():
                self._post_backward(other)
        if not self._in_backward:
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(self._end_backward)
        self._in_backward.append(unit)
        self._unshard(unit)
        self._prefetch(self._finished[:index][::-1][: max(self._options.prefetch, 1)])

    def _post_backward(self, unit: nn.Module) -> None:
        self._in_backward.remove(unit)
        self._unsharded.pop(unit, None)
        trained = [param for param in self._params[unit] if param.requires_grad]
        nbytes = sum(_reduced_bytes(param, self._options) for param in trained)
        self._last_reduce_scatter = None
        self._last_reduce_scatter = self._hold(nbytes)
        self._grads.pop(unit, None)
        self._hold(nbytes * self._copies)

    def _end_backward(self) -> None:
        for unit in self._in_backward[::-1]:
            self._post_backward(unit)
        self._last_reduce_scatter = None
        self._unsharded.clear()
        self._prefetched.clear()
