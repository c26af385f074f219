"""The canonical packing of the general encoding, with Triton kernels as torch operators.

As operators they can be traced and compiled, and Triton is imported only when one first runs.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from loadstone.lowbit.encoding import Encoding, Fields, Packing
from loadstone.triton_kernels.description import KEYS, as_grouped, bind, describe

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def triton_packing(
    encoding: Encoding, rows: int, columns: int, *, tensor_cores: bool
) -> Packing | None:
    """The canonical packing with Triton kernels, for the ``pack`` of a CUDA or an XPU backend.

    It is None if Triton is not installed, or if the encoding is not a built-in one.

    Args:
        tensor_cores: whether ``tl.dot`` runs on matrix units in half precision on the device.
    """
    if not has_triton() or as_grouped(encoding) is None or not rows or not columns:
        return None
    return TritonPacking(encoding, rows, columns, tensor_cores)


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@dataclass(frozen=True)
class TritonPacking(Packing):
    tensor_cores: bool
    _description: str = field(init=False, compare=False, repr=False)

    kernel = "loadstone.triton_linear"
    is_canonical = True

    def __post_init__(self) -> None:
        if (encoding := as_grouped(self.encoding)) is None:
            raise ValueError(f"The Triton kernels cannot read {self.encoding.name}.")
        object.__setattr__(self, "_description", describe(encoding, self.columns))

    @property
    def _canonical(self) -> Packing:
        return self.encoding.canonical(self.rows, self.columns)

    def specs(self) -> Mapping[str, tuple[tuple[int, ...], torch.dtype]]:
        return self._canonical.specs()

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        self._canonical.write(stored, start, fields)

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        return self._canonical.read(stored, start, stop)

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        if inputs.dtype not in _DTYPES:
            return None
        outputs: torch.Tensor = torch.ops.loadstone.triton_linear.default(
            inputs, _in_order(stored), self._description, self.tensor_cores
        )
        return outputs

    def transposed_linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        # The operator has no derivative, and torch's own operators, which then run, have one.
        if inputs.dtype not in _DTYPES or (inputs.requires_grad and torch.is_grad_enabled()):
            return None
        outputs: torch.Tensor = torch.ops.loadstone.triton_transposed_linear.default(
            inputs, _in_order(stored), self._description, self.columns
        )
        return outputs

    def grouped_linear(
        self,
        stored: Fields,
        inputs: torch.Tensor,
        ends: torch.Tensor,
        transposed: bool,
        may_round: bool,
    ) -> torch.Tensor | None:
        if inputs.dtype not in _DTYPES:
            return None
        outputs: torch.Tensor = torch.ops.loadstone.triton_grouped_linear.default(
            inputs,
            _in_order(stored),
            self._description,
            ends.to(inputs.device, torch.int32),
            self.rows if transposed else self.columns,
            transposed,
            self.tensor_cores,
        )
        return outputs


def _in_order(stored: Fields) -> list[torch.Tensor]:
    return [stored[key] for key in KEYS if key in stored]


def _check(inputs: torch.Tensor, packed: torch.Tensor, width: int) -> None:
    """A kernel takes bare addresses, and would read whatever lies there."""
    if inputs.device != packed.device:
        raise RuntimeError(
            f"The inputs are on {inputs.device}, but this low-bit weight is on {packed.device}."
        )
    if inputs.shape[1:] != (width,):
        raise RuntimeError(f"A product with {width} inputs was given {list(inputs.shape)}.")


def _linear(
    inputs: torch.Tensor, stored: list[torch.Tensor], description: str, tensor_cores: bool
) -> torch.Tensor:
    from loadstone.triton_kernels import matmul

    weight, constants = bind(description, stored)
    _check(inputs, weight.packed, weight.columns)
    # Triton launches on the current device, wherever the tensors are.
    with torch.accelerator.device_index(inputs.device.index):
        return matmul.linear(inputs, weight, constants, tensor_cores)


def _transposed_linear(
    inputs: torch.Tensor, stored: list[torch.Tensor], description: str, columns: int
) -> torch.Tensor:
    from loadstone.triton_kernels import matmul

    weight, constants = bind(description, stored)
    _check(inputs, weight.packed, weight.rows)
    with torch.accelerator.device_index(inputs.device.index):
        return matmul.transposed_linear(inputs, weight, constants)


def _grouped_linear(
    inputs: torch.Tensor,
    stored: list[torch.Tensor],
    description: str,
    ends: torch.Tensor,
    width: int,
    transposed: bool,
    tensor_cores: bool,
) -> torch.Tensor:
    from loadstone.triton_kernels import experts

    weight, constants = bind(description, stored)
    _check(inputs, weight.packed, weight.columns if transposed else weight.packed.shape[-2])
    if ends.shape != weight.packed.shape[:-2]:
        raise RuntimeError(f"{len(weight.packed)} matrices were given {ends.numel()} offsets.")
    with torch.accelerator.device_index(inputs.device.index):
        return experts.grouped_linear(inputs, ends, weight, constants, transposed, tensor_cores)


def implement(library: torch.library.Library, dispatch_key: str) -> None:
    """Run the operators on a kind of device. Triton's interpreter runs them on the CPU."""
    library.impl("triton_linear", _linear, dispatch_key)
    library.impl("triton_transposed_linear", _transposed_linear, dispatch_key)
    library.impl("triton_grouped_linear", _grouped_linear, dispatch_key)


_LIBRARY = torch.library.Library("loadstone", "FRAGMENT")
_ARGUMENTS = "Tensor inputs, Tensor[] stored, str description"
_LIBRARY.define(f"triton_linear({_ARGUMENTS}, bool tensor_cores) -> Tensor")
_LIBRARY.define(f"triton_transposed_linear({_ARGUMENTS}, int columns) -> Tensor")
_LIBRARY.define(
    f"triton_grouped_linear({_ARGUMENTS}, Tensor ends, int width, bool transposed, "
    "bool tensor_cores) -> Tensor"
)
implement(_LIBRARY, "CUDA")
implement(_LIBRARY, "XPU")

torch.library.register_fake(
    "loadstone::triton_linear",
    lambda inputs, stored, *_: inputs.new_empty(inputs.shape[0], stored[0].shape[0]),
)
torch.library.register_fake(
    "loadstone::triton_transposed_linear",
    lambda inputs, stored, description, columns: inputs.new_empty(inputs.shape[0], columns),
)
torch.library.register_fake(
    "loadstone::triton_grouped_linear",
    lambda inputs, stored, description, ends, width, *_: inputs.new_empty(inputs.shape[0], width),
)
