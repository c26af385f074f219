"""The CUDA packings, with no GPU: against the documented layout, and under fake tensors."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loadstone_cuda import devices, int4, int8

import loadstone
from loadstone import Backend, LoadstoneWarning, SymmetricInt
from loadstone.lowbit.packed import Packed
from tests.cuda import tinygemm
from tests.devices.machines import offering, on_fakes, packed_in_blocks, traced
from tests.models import outputs, reference, saved
from tests.rounding import assert_close, dequantized, rounded

pack = functools.partial(devices.pack, (8, 0), False)


@pytest.fixture
def emulated(monkeypatch):
    """Options for a load whose CUDA packings live on the CPU."""
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", tinygemm.convert)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", tinygemm.matmul)
    return {"device": "toy", "plugins": [offering(Backend("toy", torch.device("cpu"), pack=pack))]}


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("shape", [(8, 128), (1, 1), (21, 576), (40, 301)])
@pytest.mark.parametrize("group", int4.GROUP_SIZES)
def test_int4_lies_as_the_kernel_reads_it(emulated, shape, group):
    weight, packing = random(*shape), pack(SymmetricInt(4, group), *shape)
    stored, expected = packed_in_blocks(packing, weight, 16), rounded(weight, 4, group)
    seen = tinygemm.weight_of(stored["packed"], group, stored["scale"].view(torch.bfloat16))
    assert torch.equal(seen[: shape[0], : shape[1]], expected)
    assert seen.count_nonzero() == expected.count_nonzero()
    packed = Packed(packing, stored)
    assert torch.equal(packed.dequantize(torch.float32), expected)
    assert torch.equal(
        packing.encoding.decode(packed.fields(shape[0] - 1, shape[0])), expected[-1:]
    )
    at_an_odd_address = random(3 * shape[1] + 1).bfloat16()[1:].view(3, -1)
    assert_close(packed.linear(at_an_odd_address).float(), at_an_odd_address.float() @ expected.T)


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", [(4, 64), (8, None)])
def test_any_scale_reads_back_exactly(emulated, kind, scale_dtype):
    weight, packing = random(21, 200), pack(SymmetricInt(*kind, scale_dtype), 21, 200)
    read = packing.read(packed_in_blocks(packing, weight, 8), 8, 21)
    torch.testing.assert_close(read, packing.encoding.encode(weight[8:]), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_model_computes_on_int4_and_keeps_the_cpus_state(tmp_path, emulated, family):
    model = loadstone.load(saved(tmp_path, family), quantize="int4", **emulated)
    report = loadstone.report(model)
    assert {entry.kernel for entry in report.entries if entry.encoding} == {int4.Int4.kernel}
    assert_close(outputs(model), outputs(dequantized(reference(tmp_path), report)))
    on_cpu = loadstone.load(tmp_path, quantize="int4", device="cpu")
    torch.testing.assert_close(model.state_dict(), on_cpu.state_dict(), rtol=0, atol=0)


def test_a_kernel_that_cannot_run_is_replaced_with_a_warning(llama, emulated):
    with pytest.warns(LoadstoneWarning, match="loadstone_cuda.int8_matmul failed its check"):
        model = loadstone.load(llama, quantize="int8", **emulated)
    expected = dequantized(reference(llama), loadstone.report(model))
    torch.testing.assert_close(outputs(model), outputs(expected))


@pytest.mark.parametrize(
    ("capability", "rocm", "kind", "expected"),
    [
        ((9, 0), False, (4, 128), int4.Int4),
        ((8, 6), False, (8, None), int8.Int8),
        ((7, 5), False, (4, 32), None),
        ((7, 5), False, (8, None), None),
        ((9, 4), True, (4, 32), None),
        ((9, 0), False, (4, 48), None),
        ((9, 0), False, (4, None), None),
        ((9, 0), False, (8, 32), None),
    ],
)
def test_older_cards_and_other_encodings_dequantize(capability, rocm, kind, expected):
    packing = devices.pack(capability, rocm, SymmetricInt(*kind), 64, 64)
    assert (packing and type(packing)) is expected


def test_int4_takes_no_more_rows_than_a_launch_grid_holds():
    assert pack(SymmetricInt(4, 32), 8 * 65535, 64)
    assert pack(SymmetricInt(4, 32), 8 * 65535 + 1, 64) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", [(4, 32), (8, None)])
def test_operator_calls_under_fake_tensors(kind, dtype):
    packing = pack(SymmetricInt(*kind), 100, 576)
    with on_fakes(packing) as (stored, calls):
        packing.write(stored, 0, packing.read(stored, 0, 100))
        for batch, on_kernel in ((257, False), (256, True), (1, True)):
            result = Packed(packing, stored).linear(
                stored["packed"].new_empty(batch, 576, dtype=dtype)
            )
            assert (result.shape, result.dtype) == ((batch, 100), dtype)
            assert (packing.kernel in calls) == on_kernel
        assert calls[packing.kernel][0].dtype == (packing.compute_dtype or dtype)


@pytest.mark.parametrize("kind", [(4, 32), (8, None)])
def test_a_product_compiles_whole(kind):
    packing = pack(SymmetricInt(*kind), 100, 512)
    assert packing.kernel.partition(".")[2] in traced(packing, random(3, 512).bfloat16())


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
def test_the_triton_kernel():
    # Triton decides whether to interpret as it is imported, so that needs a process of its own.
    command = [sys.executable, "-m", "tests.cuda.interpreted"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    root = Path(__file__).parents[2]
    result = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize(("dtype", "itemsize"), [("bf16", 2), ("fp16", 2), ("fp32", 4)])
def test_the_triton_kernel_compiles_for_ampere(tmp_path, monkeypatch, dtype, itemsize, batch):
    import triton
    from loadstone_cuda.int8_kernel import _kernel, choose_tile
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kinds = [f"*{dtype}", "*i8", "*fp32", f"*{dtype}", *["i32"] * 3, *["constexpr"] * 3]
    source = triton.compiler.ASTSource(
        _kernel,
        dict(zip(_kernel.arg_names, kinds, strict=True)),
        dict(zip(_kernel.arg_names[-3:], choose_tile(batch, itemsize), strict=True)),
        {(index,): [["tt.divisibility", 16]] for index in (0, 1, 2, 3, 5, 6)},
    )
    binary = triton.compile(source, GPUTarget("cuda", 80, 32), {"num_warps": 4, "num_stages": 3})
    assert binary.metadata.shared <= 64 << 10
    assert ("mma.sync" in binary.asm["ptx"]) == (itemsize == 2)
