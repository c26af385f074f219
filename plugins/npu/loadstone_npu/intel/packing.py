"""int4 and int8 weights as the NPU's graphs read them."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from loadstone import Encoding, Packing, SymmetricInt
from loadstone_npu import nibbles
from loadstone_npu.intel.graph import Graph
from loadstone_npu.intel.kernel import Kernel

Fields = Mapping[str, torch.Tensor]

_MIN_EXPONENT = -100
_BLOCK_ELEMENTS = 1 << 20

# These encodings have run once. The first run is the core's kernel check, which needs an error.
_has_run: set[tuple[SymmetricInt, bool]] = set()


def pack(simulated: bool, encoding: Encoding, rows: int, columns: int) -> Packing | None:
    if not isinstance(encoding, SymmetricInt):
        return None
    groups = encoding.groups(columns)
    width = columns if groups == 1 else encoding.column_unit
    graph = Graph(rows, groups * (width + width % 2), f"i{encoding.bits}", groups)
    return Integers(encoding, rows, columns, Kernel.of(graph, simulated))


@dataclass(frozen=True)
class Integers(Packing):
    """Codes group by group, each group padded with zeros to one even width.

    The NPU has only float16, in which small scales would vanish. So it gets each row's scales
    divided by a power of two, which the CPU multiplies back, and the exact ones are kept aside.
    """

    encoding: SymmetricInt
    product: Kernel = field(compare=False, repr=False)

    compute_dtype = torch.float16
    portable = True

    @property
    def kernel(self) -> str:
        return "OpenVINO NPU (simulated on the CPU)" if self.product.simulated else "OpenVINO NPU"

    @property
    def _groups(self) -> int:
        return self.product.graph.groups

    @property
    def _width(self) -> int:
        """The columns of a group, before any padding."""
        return self.columns if self._groups == 1 else self.encoding.column_unit

    def specs(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        size = self.product.graph.columns // self._groups * self.encoding.bits // 8
        return {
            "packed": ((self._groups, self.rows, size), torch.int8),
            # These bytes are float16, which a cast of the model must not touch.
            "scale": ((self._groups, 2 * self.rows), torch.uint8),
            "row_scale": ((self.rows,), torch.int32),
            "exact_scale": self.encoding.canonical(self.rows, self.columns).specs()["scale"],
        }

    def _pad_groups(self, matrix: torch.Tensor) -> torch.Tensor:
        """Codes or inputs, with the graph's columns."""
        matrix = self.pad(matrix, matrix.shape[0], self._groups * self._width)
        if self._width % 2:
            matrix = F.pad(matrix.unflatten(1, (self._groups, -1)), (0, 1)).flatten(1)
        return matrix

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        scales, rows = fields["scales"], slice(start, start + len(fields["codes"]))
        codes = self._pad_groups(fields["codes"]).unflatten(1, (self._groups, -1)).transpose(0, 1)
        stored["packed"][:, rows] = nibbles.pack(codes) if self.encoding.bits == 4 else codes
        # Code times scale then stays within 1.
        exponents = torch.frexp(scales.float().abs().amax(1)).exponent.clamp_(min=_MIN_EXPONENT)
        factors = torch.exp2(exponents.float() + (self.encoding.bits - 1))
        stored["scale"].view(torch.float16)[:, rows] = scales.float().T / factors
        stored["row_scale"].view(torch.float32)[rows] = factors
        stored["exact_scale"].view(self.encoding.scale_dtype)[rows] = scales

    def _unpack_codes(self, packed: torch.Tensor) -> torch.Tensor:
        codes = nibbles.unpack(packed) if self.encoding.bits == 4 else packed
        return codes.transpose(0, 1)

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        codes = self._unpack_codes(stored["packed"][:, start:stop])[:, :, : self._width].flatten(1)
        scales = stored["exact_scale"][start:stop].view(self.encoding.scale_dtype)
        return {"codes": codes[:, : self.columns], "scales": scales}

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        weights = stored["packed"], stored["scale"]
        kind = self.encoding, self.product.simulated
        reference = functools.partial(self._matmul_on_cpu, stored)
        outputs: torch.Tensor | None = self.product(
            self._pad_groups(inputs), weights, reference, strict=kind not in _has_run
        )
        _has_run.add(kind)
        return None if outputs is None else outputs.mul_(stored["row_scale"].view(torch.float32))

    def _matmul_on_cpu(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor:
        """What the graph should give, a block of rows at a time."""
        step = max(1, _BLOCK_ELEMENTS // self.columns)
        scales = stored["scale"].view(torch.float16).T.unsqueeze(-1)
        blocks = zip(stored["packed"].split(step, 1), scales.split(step), strict=True)
        weights = (
            (self._unpack_codes(packed) * scale.float()).flatten(1) for packed, scale in blocks
        )
        return torch.cat([inputs @ weight.T for weight in weights], dim=1)
