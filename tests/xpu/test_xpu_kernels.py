"""The XPU packings, with no GPU: against the documented layout, and under fake tensors."""

import contextlib

import pytest
import torch
from loadstone_xpu.kernels import pack

import loadstone
from loadstone import Backend, SymmetricInt
from loadstone.lowbit.packed import Packed
from tests.devices.machines import offering, on_fakes, packed_in_blocks
from tests.models import outputs, reference, saved
from tests.rounding import assert_close, dequantized, rounded


def int4_weight(packed, group_size, scales, zeros):
    """As oneDNN reads it: rows of u4, lowest nibble first, and [groups, rows] of the rest."""
    assert (packed.dtype, zeros.dtype, scales.dtype) == (torch.int32, torch.int8, torch.bfloat16)
    assert all(each.is_contiguous() for each in (packed, scales, zeros))
    assert group_size % 32 == 0 and packed.shape[1] * 8 % group_size == 0
    assert scales.shape == zeros.shape == (packed.shape[1] * 8 // group_size, len(packed))
    codes = ((packed[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(1)
    scales, zeros = (each.float().repeat_interleave(group_size, 0).T for each in (scales, zeros))
    return (codes - zeros) * scales


def int8_weight(codes, scales):
    assert (codes.dtype, codes.is_contiguous(), scales.shape) == (torch.int8, True, codes.shape[:1])
    return codes * scales.float()[:, None]


@pytest.fixture
def current(monkeypatch):
    """The devices that are made current, innermost last."""
    stack = []

    @contextlib.contextmanager
    def device(device):
        stack.append(device)
        yield
        stack.pop()

    monkeypatch.setattr(torch.xpu, "device", device)
    return stack


@pytest.fixture
def emulated(monkeypatch, current):
    """Options for a load whose XPU packings live on the CPU."""

    def kernel(weight_of):
        def product(inputs, *weight):
            assert (inputs.dtype, inputs.is_contiguous()) == (torch.bfloat16, True)
            assert current == [inputs.device] and not inputs.storage_offset()
            return (inputs.float() @ weight_of(*weight).T).bfloat16()

        return product

    monkeypatch.setattr(torch, "_weight_int4pack_mm_with_scales_and_zeros", kernel(int4_weight))
    monkeypatch.setattr(torch, "_weight_int8pack_mm", kernel(int8_weight))
    return {"device": "toy", "plugins": [offering(Backend("toy", torch.device("cpu"), pack=pack))]}


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize("shape", [(64, 128), (1, 1), (150, 301)])
@pytest.mark.parametrize("kind", [(4, 32), (4, 96), (4, 128), (8, None)])
def test_weights_lie_as_the_kernels_read_them(emulated, shape, kind):
    weight, packing = random(*shape), pack(SymmetricInt(*kind), *shape)
    stored, expected = packed_in_blocks(packing, weight, 64), rounded(weight, *kind)
    if kind[0] == 4:
        scales = stored["scale"].view(torch.bfloat16)
        seen = int4_weight(stored["packed"], kind[1], scales, stored["zero"])
    else:
        seen = int8_weight(stored["packed"], stored["scale"].view(torch.float32))
    assert torch.equal(seen[: shape[0], : shape[1]], expected)
    assert seen.count_nonzero() == expected.count_nonzero()
    packed = Packed(packing, stored)
    assert torch.equal(packed.dequantize(torch.float32), expected)
    at_an_odd_address = random(3 * shape[1] + 1).bfloat16()[1:].view(3, -1)
    assert_close(packed.linear(at_an_odd_address).float(), at_an_odd_address.float() @ expected.T)


@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", [(4, 64), (8, None)])
def test_any_scale_reads_back_exactly(kind, scale_dtype):
    weight, packing = random(70, 200), pack(SymmetricInt(*kind, scale_dtype), 70, 200)
    read = packing.read(packed_in_blocks(packing, weight, 64), 64, 70)
    torch.testing.assert_close(read, packing.encoding.encode(weight[64:]), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [(4, 48), (4, None), (8, 32)])
def test_other_encodings_dequantize(kind):
    assert pack(SymmetricInt(*kind), 64, 96) is None


@pytest.mark.parametrize(("family", "scheme"), [("gpt2", "int8"), ("mixtral", "int4")])
def test_a_model_computes_on_the_kernels_and_keeps_the_cpus_state(
    tmp_path, emulated, family, scheme
):
    model = loadstone.load(saved(tmp_path, family), quantize=scheme, **emulated)
    report = loadstone.report(model)
    assert all(scheme in entry.kernel for entry in report.entries if entry.encoding)
    assert_close(outputs(model), outputs(dequantized(reference(tmp_path), report)))
    on_cpu = loadstone.load(tmp_path, quantize=scheme, device="cpu")
    torch.testing.assert_close(model.state_dict(), on_cpu.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", [(4, 32), (8, None)])
def test_operator_calls_under_fake_tensors(current, kind, dtype):
    packing = pack(SymmetricInt(*kind), 100, 570)
    with on_fakes(packing) as (stored, calls):
        packing.write(stored, 0, packing.read(stored, 0, 100))
        result = Packed(packing, stored).linear(stored["packed"].new_empty(3, 570, dtype=dtype))
        assert (result.shape, result.dtype) == ((3, 100), dtype)
        assert calls[packing.kernel][0].dtype == torch.bfloat16
