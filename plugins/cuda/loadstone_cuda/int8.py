"""int8 with a scale for each row, on a Triton kernel. PyTorch's own for CUDA is a plain loop."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from loadstone import Packing, SymmetricInt

Fields = Mapping[str, torch.Tensor]

#: With more inputs than this, dequantizing costs less than what cuBLAS gains on the product.
MAX_BATCH = 256

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_OPERATOR = "loadstone_cuda::int8_matmul"

# As an operator it can be traced and compiled, and Triton is imported only when it first runs.
torch.library.define(_OPERATOR, "(Tensor inputs, Tensor codes, Tensor scales) -> Tensor")


def _matmul_cuda(inputs: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    from loadstone_cuda.int8_kernel import int8_matmul

    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(inputs.device):
        return int8_matmul(inputs, codes, scales)


def _matmul_fake(inputs: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return inputs.new_empty(inputs.shape[0], codes.shape[0])


torch.library.impl(_OPERATOR, "cuda", _matmul_cuda)
torch.library.register_fake(_OPERATOR, _matmul_fake)


@dataclass(frozen=True)
class Int8(Packing):
    encoding: SymmetricInt

    kernel = "loadstone_cuda.int8_matmul"

    def specs(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return {
            "packed": ((self.rows, self.columns), torch.int8),
            # The bits are float32, which holds any scale exactly.
            "scale": ((self.rows,), torch.int32),
        }

    def write(self, stored: Fields, start: int, fields: Fields) -> None:
        rows = slice(start, start + len(fields["codes"]))
        stored["packed"][rows].copy_(fields["codes"])
        stored["scale"][rows].view(torch.float32).copy_(fields["scales"][:, 0])

    def read(self, stored: Fields, start: int, stop: int) -> Fields:
        scales = stored["scale"][start:stop, None].view(torch.float32)
        return {
            "codes": stored["packed"][start:stop],
            "scales": scales.to(self.encoding.scale_dtype),
        }

    def linear(self, stored: Fields, inputs: torch.Tensor) -> torch.Tensor | None:
        if inputs.shape[0] > MAX_BATCH or inputs.dtype not in _DTYPES:
            return None
        outputs: torch.Tensor = torch.ops.loadstone_cuda.int8_matmul(
            inputs, stored["packed"], stored["scale"].view(torch.float32)
        )
        return outputs
