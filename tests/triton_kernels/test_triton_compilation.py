"""The Triton kernels, compiled for real cards with the arguments that their launches give."""

import pytest
import torch

from loadstone import triton_packing
from loadstone.triton_kernels.description import bind
from loadstone.triton_kernels.packing import _in_order
from tests.triton_kernels.encodings import ENCODINGS, random_stack, random_weight

triton = pytest.importorskip("triton")


def compile_launches(monkeypatch, capability):
    """Make each launch compile its kernel instead, and return the list of those binaries."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    target, binaries = GPUTarget("cuda", capability, 32), []
    backend = make_backend(target)

    def run(kernel, *arguments, grid, warmup, **given):
        binder = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, given, *binder(*arguments, **given))
        binaries.append(triton.compile(ASTSource(kernel, *source), target, vars(options)))

    monkeypatch.setattr(JITFunction, "run", run)
    return binaries


@pytest.mark.parametrize(
    ("capability", "name", "dtype", "batch", "kernel"),
    [
        (75, "int4", torch.bfloat16, 4, "matvec"),
        (75, "nvfp4", torch.bfloat16, 5, "dequantize"),
        (75, "act-order, cut", torch.float16, 1, "matvec"),
        (80, "int4", torch.bfloat16, 2, "matmul"),
        (80, "q5_k, cut", torch.float16, 64, "matmul"),
        (80, "int8", torch.float32, 5, "dequantize"),
        (90, "nf4", torch.bfloat16, 19, "matmul"),
        (90, "fp8", torch.bfloat16, 1, "matvec"),
        (90, "mxfp4", torch.bfloat16, 65, "dequantize"),
    ],
)
def test_a_kernel_compiles(tmp_path, monkeypatch, capability, name, dtype, batch, kernel):
    from loadstone.triton_kernels import matmul

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    binaries = compile_launches(monkeypatch, capability)
    packing = triton_packing(ENCODINGS[name], 64, 256, tensor_cores=capability >= 80)
    arguments = bind(packing._description, _in_order(random_weight(packing)[0].stored))
    matmul.linear(torch.ones(batch, 256, dtype=dtype), *arguments, packing.tensor_cores)
    (binary,) = binaries
    assert binary.name == f"{kernel}_kernel"
    assert binary.asm["cubin"]
    assert binary.metadata.shared <= 64 << 10
    assert ("mma.sync" in binary.asm["ptx"]) == (kernel == "matmul")


@pytest.mark.parametrize(
    ("capability", "name", "dtype", "batch", "kernel"),
    [
        (75, "int4", torch.bfloat16, 9, "experts"),
        (75, "int8", torch.float16, 9, "experts_backward"),
        (80, "int4", torch.bfloat16, 2, "experts"),
        (80, "nf4", torch.float16, 9, "experts_backward"),
        (90, "mxfp4", torch.bfloat16, 9, "experts"),
        (90, "int4", torch.bfloat16, 2, "experts_backward"),
    ],
)
def test_a_kernel_for_experts_compiles(
    tmp_path, monkeypatch, capability, name, dtype, batch, kernel
):
    from loadstone.triton_kernels import experts

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    binaries = compile_launches(monkeypatch, capability)
    cores, is_forward = capability >= 80, kernel == "experts"
    packing = triton_packing(ENCODINGS[name], 64, 256, tensor_cores=cores)
    arguments = bind(packing._description, _in_order(random_stack(packing, 4)[0].stored))
    inputs = torch.ones(batch, 256 if is_forward else 64, dtype=dtype)
    experts.grouped_linear(inputs, torch.ones(4, dtype=torch.int32), *arguments, is_forward, cores)
    (binary,) = binaries
    assert binary.name == f"{kernel}_kernel"
    assert binary.asm["cubin"]
    assert binary.metadata.shared <= 64 << 10
    is_matvec = is_forward and batch <= 4
    assert ("mma." in binary.asm["ptx"]) == (cores and not is_matvec)
