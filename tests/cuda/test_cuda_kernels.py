"""The int4 packing that serves without Triton: against the documented layout, and on fakes."""

import functools

import pytest
import torch
from loadstone_cuda import devices, int4

import loadstone
from loadstone import Backend, SymmetricInt
from loadstone.lowbit.packed import Packed
from tests.cuda import tinygemm
from tests.devices.machines import offering, on_fakes, packed_in_blocks, traced
from tests.models import outputs, reference, saved
from tests.rounding import assert_close, dequantized, rounded

pack = functools.partial(devices.pack, (8, 0), False)


@pytest.fixture(autouse=True)
def without_triton(monkeypatch):
    monkeypatch.setattr("loadstone.triton_kernels.packing.has_triton", lambda: False)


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
def test_any_scale_reads_back_exactly(emulated, scale_dtype):
    weight, packing = random(21, 200), pack(SymmetricInt(4, 64, scale_dtype), 21, 200)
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


@pytest.mark.parametrize(
    ("capability", "rocm", "kind", "expected"),
    [
        ((9, 0), False, (4, 128), int4.Int4),
        ((8, 6), False, (8, None), None),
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
def test_operator_calls_under_fake_tensors(dtype):
    packing = pack(SymmetricInt(4, 32), 100, 576)
    with on_fakes(packing) as (stored, calls):
        packing.write(stored, 0, packing.read(stored, 0, 100))
        for batch, on_kernel in ((257, False), (256, True), (1, True)):
            result = Packed(packing, stored).linear(
                stored["packed"].new_empty(batch, 576, dtype=dtype)
            )
            assert (result.shape, result.dtype) == ((batch, 100), dtype)
            assert (packing.kernel in calls) == on_kernel
        assert calls[packing.kernel][0].dtype == torch.bfloat16


def test_a_product_compiles_whole():
    packing = pack(SymmetricInt(4, 32), 100, 512)
    assert packing.kernel.partition(".")[2] in traced(packing, random(3, 512).bfloat16())
