"""Runs the int8 kernel on the CPU under TRITON_INTERPRET=1. The interpreter has no bfloat16."""

import torch
from loadstone_cuda.int8_kernel import int8_matmul

SHAPES = [(1, 64, 512), (1, 1, 1), (16, 33, 300), (17, 70, 129), (130, 130, 64)]

if __name__ == "__main__":
    torch.manual_seed(0)
    for dtype in (torch.float16, torch.float32):
        for batch, rows, columns in SHAPES:
            # Transposed, and large enough that sums of unscaled codes would overflow float16.
            inputs = (torch.randn(columns, batch) * 100).to(dtype).T
            codes = torch.randint(-128, 128, (rows, columns), dtype=torch.int8)
            scales = torch.rand(rows) / 1000
            weight = codes.double() * scales[:, None]
            expected, result = inputs.double() @ weight.T, int8_matmul(inputs, codes, scales)
            assert (result.shape, result.dtype) == (expected.shape, dtype)
            # One rounding to the dtype, and those of a sum in float32.
            bound = torch.finfo(dtype).eps * expected.abs()
            bound += 2**-20 * (inputs.double().abs() @ weight.abs().T)
            assert ((result - expected).abs() <= bound).all(), (dtype, batch, rows, columns)
