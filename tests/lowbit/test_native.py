"""The compiled quantizer and matrix product, against torch and the plain rounding rules."""

import importlib
import platform
import shutil
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

import loadstone
from loadstone import LazyTensor, SymmetricInt
from loadstone.builtin.cpu import kernels, native
from loadstone.lazy.encoded import Encoded
from loadstone.lazy.tensor import node_of
from loadstone.lowbit import native as native_rounding
from loadstone.lowbit.module import Held, make_low_bit
from loadstone.lowbit.packed import Packed
from tests.models import outputs
from tests.rounding import assert_close, rounded

# Not whether it was built: a build that fails where it should work must fail these tests.
pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64")
    or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512")
    or not shutil.which(sysconfig.get_config_var("CC").split()[0]),
    reason="native code needs AVX2 and a C compiler",
)

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
KINDS = [(4, 32), (4, 64), (4, 256), (4, None), (8, None), (8, 32), (8, 128)]


def bits(fields):
    return {key: field.contiguous().view(torch.uint8).tolist() for key, field in fields.items()}


def canonical(encoding, shape):
    return Packed.empty(encoding.canonical(*shape), "cpu")


def assert_same_bits(encoding, weight):
    assert native_rounding.can_read(weight)
    expected = encoding._encode_in_torch(weight)
    assert bits(encoding.encode(weight)) == bits(expected)
    fused, plain = canonical(encoding, weight.shape), canonical(encoding, weight.shape)
    encoding.encode_canonical(weight, fused.stored)
    plain.packing.write(plain.stored, 0, expected)
    assert bits(fused.stored) == bits(plain.stored)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", [(4, 32), (4, 96), (8, 32), (8, None)])
def test_every_finite_value_is_rounded_to_the_same_bits(kind, dtype):
    generator = torch.Generator().manual_seed(0)
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype == torch.float32:
        patterns = patterns * 2**16 + torch.randint_like(patterns, 2**16, generator=generator)
    values = patterns.to(torch.int32 if dtype == torch.float32 else torch.int16).view(dtype)
    values = values.nan_to_num(0, 0, 0)
    signs = torch.randint(2, values.shape, generator=generator).to(dtype) * 2 - 1
    # Neighbours give subnormal and huge scales, and pairs of opposites a tie for the largest.
    opposed = torch.stack([values, -values], 1).flatten()[: 2**16]
    mixed = values[torch.randperm(2**16, generator=generator)]
    for each in (values, values * signs, opposed, mixed):
        assert_same_bits(SymmetricInt(*kind), each.view(-1, 256))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 20),
    st.integers(1, 300) | st.sampled_from([32, 96, 320]),
    st.sampled_from(KINDS),
    st.sampled_from(FLOATS),
    st.sampled_from(["whole", "cut", "turned", "repeated"]),
)
def test_any_shape_and_strides_are_rounded_to_the_same_bits(rows, columns, kind, dtype, view):
    wide = torch.randn(rows, columns + 3, generator=torch.Generator().manual_seed(rows)).to(dtype)
    cut = wide[:, 3:]
    views = {"whole": cut.contiguous(), "cut": cut, "turned": cut.T.contiguous().T}
    assert_same_bits(SymmetricInt(*kind), views.get(view, cut[:1].expand(rows, -1)))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("value", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_nan_or_infinity_is_found_in_every_column(dtype, value):
    for encoding in (SymmetricInt(4, 32), SymmetricInt(8)):
        for column in range(64):
            weight = torch.randn(2, 64).to(dtype)
            weight[1, column] = value
            with pytest.raises(ValueError, match="it holds NaN or infinity"):
                encoding.encode(weight)
            with pytest.raises(ValueError, match="it holds NaN or infinity"):
                encoding.encode_canonical(weight, canonical(encoding, (2, 64)).stored)


def test_a_subclass_that_rounds_in_its_own_way_is_not_bypassed():
    @dataclass(frozen=True)
    class Halved(SymmetricInt):
        def encode(self, rows):
            return super().encode(rows / 2)

    weight, packed = torch.randn(4, 64), canonical(Halved(4, 32), (4, 64))
    Halved(4, 32).encode_canonical(weight, packed.stored)
    assert torch.equal(packed.dequantize(torch.float32), rounded(weight / 2, 4, 32))


def packed_natively(weight, *kind):
    packed = Packed.empty(native.pack(SymmetricInt(*kind), *weight.shape), "cpu")
    packed.packing.encoding.encode_canonical(weight, packed.stored)
    return packed


@pytest.fixture(params=["_matmul", "_matmul512"])
def each_width(request, monkeypatch):
    if request.param == "_matmul512" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this processor lacks AVX-512")
    module = importlib.import_module(f"loadstone.builtin.cpu.{request.param}")
    monkeypatch.setattr(native, "_module", lambda: module)


@pytest.mark.usefixtures("each_width")
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 130),
    st.integers(1, 200) | st.sampled_from([512, 1024, 1031, 2112]),
    st.sampled_from(KINDS),
    st.sampled_from(FLOATS),
    st.sampled_from([*FLOATS, torch.float64]),
    st.integers(1, 9) | st.sampled_from([1, 16, 17, 33, 128, 131]),
)
def test_the_product_is_exact_to_float32(rows, columns, kind, scale_dtype, dtype, tokens):
    generator = torch.Generator().manual_seed(rows * columns)
    packed = packed_natively(torch.randn(rows, columns, generator=generator), *kind, scale_dtype)
    weight = packed.dequantize(torch.float64)
    inputs = torch.randn(tokens, columns + 1, generator=generator).to(dtype)[:, 1:]
    expected = inputs.double() @ weight.T
    # Summing costs a few last places of the largest terms, and the output its own rounding.
    bound = 2**-20 * inputs.double().abs().sum(1, keepdim=True) * weight.abs().amax(1)
    bound += torch.finfo(dtype).eps * (expected.abs() + torch.finfo(dtype).tiny)
    result = packed.linear(inputs)
    assert result.dtype == dtype
    assert ((result - expected).abs() <= bound).all()


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [2, 3, 19])
def test_nan_in_one_token_reaches_its_outputs_and_no_others(dtype, tokens):
    inputs = torch.randn(tokens, 70).to(dtype)
    inputs[1, 0] = torch.nan
    result = packed_natively(torch.randn(13, 70), 4, 32).linear(inputs)
    assert torch.equal(result.isnan(), (torch.arange(tokens) == 1)[:, None].expand(-1, 13))


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("tokens", [1, 4, 40])
def test_results_do_not_depend_on_threads(tokens):
    packed, inputs = packed_natively(torch.randn(700, 1024), 4, 32), torch.randn(tokens, 1024)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = packed.linear(inputs)
        torch.set_num_threads(3)
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(packed.linear, [inputs] * 4))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.parametrize(("capability", "name"), [("AVX2", "_matmul"), ("AVX512", "_matmul512")])
def test_the_kernel_is_as_wide_as_torchs(monkeypatch, capability, name):
    if torch.backends.cpu.get_cpu_capability() not in (capability, "AVX512"):
        pytest.skip("this processor lacks AVX-512")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert native._module.__wrapped__().__spec__.name == f"loadstone.builtin.cpu.{name}"


def test_tensors_that_do_not_hold_the_weight_are_refused():
    packed = packed_natively(torch.randn(8, 64), 4, 32)
    freed = packed.stored["packed"].clone()
    freed.untyped_storage().resize_(0)
    for wrong in ({"packed": freed}, {"scale": packed.stored["scale"][:4]}):
        with pytest.raises(RuntimeError, match="do not hold an int4 weight with 64 inputs"):
            packed.packing.linear({**packed.stored, **wrong}, torch.randn(1, 64))


@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_a_model_has_the_same_weights_without_native_code(llama, monkeypatch, scheme):
    def kernels(model):
        return {entry.kernel for entry in loadstone.report(model).entries if entry.encoding}

    model = loadstone.load(llama, quantize=scheme)
    with torch.profiler.profile() as profile:
        logits = outputs(model)
    assert any(event.name == "loadstone::symmetric_linear" for event in profile.events())
    assert kernels(model) == {"loadstone.symmetric_linear"}
    monkeypatch.setattr(native, "_module", lambda: None)
    monkeypatch.setattr(native_rounding, "_load_extension", lambda: None)
    plain = loadstone.load(llama, quantize=scheme)
    assert all(kernel.startswith("aten.") for kernel in kernels(plain))
    torch.testing.assert_close(plain.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(outputs(plain), logits)


def test_a_saved_model_is_loaded_without_being_unpacked(llama, tmp_path, monkeypatch):
    model = loadstone.load(llama, quantize="int4")
    loadstone.save(model, tmp_path / "saved")
    monkeypatch.setattr(type(SymmetricInt(4).canonical(1, 8)), "write", None)
    assert torch.equal(outputs(loadstone.load(tmp_path / "saved", mmap=False)), outputs(model))


@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_a_saved_model_is_mapped_and_its_file_never_changes(llama, tmp_path, scheme):
    folder, model = tmp_path / "saved", loadstone.load(llama, quantize=scheme)
    loadstone.save(model, folder)
    mapped, saved = loadstone.load(folder, mmap=True), (folder / "model.safetensors").read_bytes()
    assert {entry.mapped for entry in loadstone.report(mapped).entries if entry.encoding} == {True}
    address = mapped.model.layers[0].mlp.up_proj.weight_packed.data_ptr()
    areas = [area for area in psutil.Process().memory_maps(False) if str(folder) in area.path]
    assert any(address in range(*(int(end, 16) for end in a.addr.split("-"))) for a in areas)
    assert torch.equal(outputs(mapped), outputs(model))
    other = loadstone.load(llama, quantize=scheme, weights=False)
    mapped.load_state_dict(other.state_dict())
    assert torch.equal(outputs(mapped), outputs(other))
    assert (folder / "model.safetensors").read_bytes() == saved
    loadstone.save(mapped, folder)
    assert torch.equal(outputs(loadstone.load(folder)), outputs(other))


def test_a_lazy_tensor_from_canonical_tensors_reads_as_the_weight():
    weight = torch.randn(6, 40)
    packed = packed_natively(weight, 4, 32)
    encoding = packed.packing.encoding
    tensor = LazyTensor.from_canonical(encoding, packed.stored, (6, 40), torch.float32)
    assert torch.equal(tensor.T[3:, 1:].read(), rounded(weight, 4, 32).T[3:, 1:])
    with pytest.raises(ValueError, match="is stored as"):
        LazyTensor.from_canonical(encoding, packed.stored, (6, 48), torch.float32)


def layer_of(packed):
    layer = torch.nn.Linear(*reversed(packed.shape), bias=False)
    make_low_bit(layer, "weight", Held(packed.packing, torch.float32, False, ()))
    layer.hold("weight", packed)
    return layer


def test_derivatives_reach_inputs_that_do_not_show_requires_grad():
    packed = packed_natively(torch.randn(8, 64), 4, 32)
    layer, weight = layer_of(packed), packed.dequantize(torch.float32)
    inputs, tangent = torch.randn(2, 3, 64)
    torch.testing.assert_close(torch.func.jvp(layer, (inputs,), (tangent,))[1], tangent @ weight.T)
    with forward_ad.dual_level():
        dual = layer(forward_ad.make_dual(inputs, tangent))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, tangent @ weight.T)
    gradient = torch.func.grad(lambda rows: torch.vmap(layer)(rows).sum())(inputs)
    torch.testing.assert_close(gradient, weight.sum(0).expand(3, -1))


@pytest.mark.parametrize("encoding", [SymmetricInt(4, 32), SymmetricInt(8)])
@pytest.mark.parametrize("pack", [native.pack, kernels.pack, SymmetricInt.canonical])
def test_a_weight_on_the_meta_device_does_not_give_uninitialised_outputs(pack, encoding):
    layer = layer_of(Packed.empty(pack(encoding, 8, 64), "meta"))
    assert layer(torch.empty(3, 64, device="meta")).shape == (3, 8)
    with pytest.raises(RuntimeError, match="on the meta device"):
        layer(torch.randn(3, 64))


def test_a_canonical_packing_with_flat_tensors_is_written_in_blocks():
    @dataclass(frozen=True)
    class Flat(loadstone.Packing):
        def specs(self):
            return {"codes": ((self.rows * self.columns,), torch.int8)}

        def write(self, stored, start, fields):
            codes = fields["codes"]
            stored["codes"].view(-1, self.columns)[start : start + len(codes)] = codes

        def read(self, stored, start, stop):
            return {"codes": stored["codes"].view(-1, self.columns)[start:stop]}

    @dataclass(frozen=True)
    class Flattened(SymmetricInt):
        def canonical(self, rows, columns):
            return Flat(self, rows, columns)

    weight, encoding = torch.randn(4, 32), Flattened(8)
    source, packed = (
        Encoded.of_dense(encoding, node_of(weight)),
        canonical(encoding, (4, 32)),
    )
    for start in (0, 2):
        source.store([weight[start : start + 2]], packed.packing, packed.stored, start)
    assert torch.equal(packed.fields(0, 4)["codes"], encoding.encode(weight)["codes"])
