"""Dense linear layers, which keep their class and weights while the NPU runs their matmuls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from loadstone_npu.intel.graph import Graph
from loadstone_npu.intel.kernel import Kernel
from loadstone_npu.intel.training import forward_only

ELEMENT_TYPES = {torch.float16: "f16", torch.bfloat16: "f16", torch.float32: "f32"}
_MATMULS = (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.__matmul__)
_BLOCK_ELEMENTS = 1 << 20


def move_to_npu(module: nn.Module, simulated: bool) -> None:
    if not isinstance(module, _OnNpu):
        kind: Any = type(module)
        module.__class__ = _npu_class(kind)
    vars(module).update(_npu_simulated=simulated, _npu_kernel=None)


class _OnNpu(nn.Module):
    """Mixed into a layer's class. Its own ``forward`` runs, so a subclass keeps what it adds."""

    weight: torch.Tensor
    _dense_class: type[nn.Module]
    _npu_simulated: bool
    _npu_kernel: Kernel | None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._parameters.get("weight") is None:  # It was quantized or reparametrized since.
            return super().forward(*args, **kwargs)
        with _MatmulMode(self):
            return super().forward(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._dense_class,), self.__getstate__()  # type: ignore[no-untyped-call]

    def _matmul(self, inputs: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor | None:
        """``inputs @ matrix`` if that is the weight or its transpose, and the NPU takes it."""
        weight = self.weight
        if not (weight.is_cpu and weight.is_contiguous() and weight.dtype in ELEMENT_TYPES):
            return None
        if matrix.ndim != 2 or matrix.dtype != weight.dtype or not weight.numel():
            return None
        if matrix.data_ptr() != weight.data_ptr() or matrix.numel() != weight.numel():
            return None
        columns, rows = matrix.shape
        if inputs.shape[-1:] != (columns,) or not inputs.numel() or not inputs.is_floating_point():
            return None
        graph = Graph(rows, columns, ELEMENT_TYPES[weight.dtype], 0, not matrix.T.is_contiguous())
        if self._npu_kernel is None or self._npu_kernel.graph != graph:
            self._npu_kernel = Kernel.of(graph, self._npu_simulated)
        reference = functools.partial(_matmul_on_cpu, matrix)
        outputs = self._npu_kernel(inputs.reshape(-1, columns), [weight], reference)
        return None if outputs is None else outputs.view(*inputs.shape[:-1], rows)


def _matmul_on_cpu(matrix: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    blocks = matrix.split(max(1, _BLOCK_ELEMENTS // len(matrix)), dim=1)
    return torch.cat([inputs @ block.float() for block in blocks], dim=1)


def _match_linear(func: Callable[..., Any], args: Any) -> tuple[Any, Any, Any] | None:
    """The inputs, the right-hand matrix and the bias of a call that is a linear map."""
    if func is F.linear and len(args) > 1:
        return args[0], args[1].t(), args[2] if len(args) > 2 else None
    if func is torch.addmm and len(args) == 3:
        return args[1], args[2], args[0]
    return (args[0], args[1], None) if func in _MATMULS and len(args) == 2 else None


class _MatmulMode(TorchFunctionMode):
    """Sends the matmuls with a layer's weight to the NPU. Other operators run normally."""

    def __init__(self, layer: _OnNpu):
        super().__init__()
        self._layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and (parts := _match_linear(func, args)):
            inputs, matrix, bias = parts
            if (outputs := self._layer._matmul(inputs, matrix)) is not None:
                outputs = forward_only(outputs, inputs, matrix)
                return (outputs if bias is None else outputs + bias).to(inputs.dtype)
        return func(*args, **(kwargs or {}))


@functools.cache
def _npu_class(dense: type[nn.Module]) -> type[_OnNpu]:
    return type(f"Npu{dense.__name__}", (_OnNpu, dense), {"_dense_class": dense})


def _blank(dense: Any) -> _OnNpu:
    return object.__new__(_npu_class(dense))
