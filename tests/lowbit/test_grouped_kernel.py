"""The compiled matrix product of the general encoding, against the manual's formula."""

import ctypes
import dataclasses
import importlib
import itertools
import mmap
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import loadstone
from loadstone import GroupedEncoding, Scales
from loadstone.builtin.cpu import backward, grouped
from loadstone.lowbit.packed import Packed
from tests.lowbit import test_native
from tests.lowbit.encodings import ENCODINGS, random_fields, reference_values
from tests.models import outputs

pytestmark = test_native.pytestmark

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
NF4 = GroupedEncoding.nf4()
# These take both routes, with whole tiles and short ones.
TOKENS = (1, 2, 3, 4, 9)


def _levels(bits, group, outer_size, scales, minimums=None, **options):
    options |= {"minimums": minimums, "outer_size": outer_size}
    return GroupedEncoding("x", bits, group, scales, **options)


OTHERS = {
    **{f"{bits}_bits": GroupedEncoding.integer(bits, 48, symmetric=False) for bits in range(2, 9)},
    **{
        f"{bits}_bit_scales": _levels(4, 16, 80, Scales(torch.uint8, outer=BF16, bits=bits))
        for bits in range(4, 8)
    },
    "e5m2": GroupedEncoding.fp8(32, F16, E5M2),
    "e5m2_scales": _levels(7, 16, 320, Scales(E5M2, outer=F32), zero_point=3),
    "one_group_an_outer": _levels(3, 32, 32, Scales(torch.int8, outer=F32, divides=True)),
    "outer_minimums": _levels(5, 16, 64, Scales(), Scales(torch.int8, outer=F16)),
    "minimums_and_points": _levels(6, 80, None, Scales(), Scales(F32), zero_point="stored"),
    "table_and_points": dataclasses.replace(NF4, zero_point="stored", minimums=Scales()),
    "numpy_table": dataclasses.replace(NF4, codebook=tuple(np.float32(NF4.codebook) ** 3)),
    "fp8_and_a_point": dataclasses.replace(GroupedEncoding.fp8(16), zero_point=2),
}
KINDS = {**ENCODINGS, **{name: lambda _, each=each: each for name, each in OTHERS.items()}}


@pytest.fixture(params=["_grouped", "_grouped512"])
def each_width(request, monkeypatch):
    if request.param == "_grouped512" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        pytest.skip("this processor lacks AVX-512")
    module = importlib.import_module(f"loadstone.builtin.cpu.{request.param}")
    monkeypatch.setattr(grouped, "_module", lambda: module)
    monkeypatch.setattr(backward, "_module", lambda: module)


def packed_from(encoding, fields):
    packed = Packed.empty(grouped.pack(encoding, *fields["codes"].shape), "cpu")
    packed.packing.write(packed.stored, 0, fields)
    return packed


def random_weight(name, rows, columns):
    encoding = KINDS[name](columns)
    fields = random_fields(encoding, rows, columns)
    return packed_from(encoding, fields), reference_values(encoding, fields)


def random_inputs(tokens, columns, dtype=F32):
    values = torch.randn(tokens, columns + 1, generator=torch.Generator().manual_seed(tokens))
    return values.to(dtype)[:, 1:]


def check_product(packed, weight, inputs):
    expected, limits = inputs.double() @ weight.double().T, torch.finfo(inputs.dtype)
    # Summing costs a few last places of the largest terms, and the output its own rounding.
    bound = 2**-20 * inputs.double().abs().sum(1, keepdim=True) * weight.abs().max()
    bound = bound + limits.eps * (expected.abs() + limits.tiny)
    result = packed.linear(inputs)
    assert (result.dtype, result.shape) == (inputs.dtype, expected.shape)
    assert ((result - expected).abs() <= bound).all()


def beside_a_guard_page(tensor, side):
    """A copy that begins or ends where the process may not read."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for page in (0, mmap.PAGESIZE + size):
        address = ctypes.c_void_p(memory.data_ptr() + page)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (size - tensor.nbytes if side == "end" else 0)
    return memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("name", KINDS)
def test_the_product_is_exact_to_float32_and_reads_only_its_tensors(name):
    for rows, columns in [(1, 70), (150, 17), (13, 301), (28, 1024), (5, 1101)]:
        if columns < 64 and "act_order" in name:
            continue  # One group is in order.
        packed, weight = random_weight(name, rows, columns)
        for side in ("start", "end"):
            stored = {key: beside_a_guard_page(part, side) for key, part in packed.stored.items()}
            for tokens in TOKENS:
                inputs = beside_a_guard_page(random_inputs(tokens, columns), side)
                check_product(Packed(packed.packing, stored), weight, inputs)


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("name", KINDS)
def test_shards_that_are_cut_within_groups_multiply_and_read_back(name):
    encoding = KINDS[name](700)
    fields = random_fields(encoding, 14, 700)
    weight = reference_values(encoding, fields)
    for start, stop in itertools.pairwise([0, 16, 48, 240, 592, 700]):
        kept = encoding.cut(fields, start, stop)
        packed = packed_from(encoding.starting_at(start), kept)
        torch.testing.assert_close(packed.fields(0, 14), kept, rtol=0, atol=0)
        for tokens in (1, 5):
            check_product(packed, weight[:, start:stop], random_inputs(tokens, stop - start))


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("name", ["q4_k", "act_order"])
@pytest.mark.parametrize("dtype", [F32, BF16, F16, torch.float64])
def test_any_dtype_and_any_number_of_tokens(name, dtype):
    packed, weight = random_weight(name, 25, 200)
    for tokens in (0, *TOKENS, 128, 131, 257):
        check_product(packed, weight, random_inputs(tokens, 200, dtype))


@pytest.mark.usefixtures("each_width")
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(
    ("field", "encoding"),
    [
        *(("codes", GroupedEncoding.fp8(None, F32, dtype)) for dtype in (E4M3, E5M2)),
        *(("scales", _levels(4, 16, None, Scales(dtype))) for dtype in (E4M3, E5M2, E8M0)),
        ("minimums", _levels(4, 16, None, Scales(F32), Scales(E4M3))),
    ],
)
def test_every_byte_float_has_its_value_and_nan_stays_in_its_row(field, encoding, tokens):
    specs = encoding.canonical(256, 1).fields
    fields = {each.name: torch.ones(256, 1, dtype=each.dtype) for each in specs}
    fields[field] = torch.arange(256, dtype=torch.uint8)[:, None]
    expected = reference_values(encoding, fields).T.expand(tokens, -1)
    result = packed_from(encoding, fields).linear(torch.ones(tokens, 1))
    assert torch.equal(result.isfinite(), expected.isfinite())
    assert torch.equal(result[expected.isfinite()], expected[expected.isfinite()])


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("bits", [1, 2, 3])
def test_the_narrowest_scales(bits):
    encoding = _levels(4, 16, None, Scales(torch.uint8, bits=bits), zero_point=8)
    fields = random_fields(encoding, 9, 333)
    fields["scales"] = torch.randint_like(fields["scales"], 1 << bits)
    weight = reference_values(encoding, fields)
    check_product(packed_from(encoding, fields), weight, random_inputs(1, 333))


@pytest.mark.usefixtures("each_width")
def test_an_outer_scale_of_zero_divides_as_one():
    encoding = GroupedEncoding.nvfp4()
    fields = random_fields(encoding, 6, 64)
    weight = reference_values(encoding, {**fields, "outer_scales": torch.ones(6, 1)})
    packed = packed_from(encoding, {**fields, "outer_scales": torch.zeros(6, 1)})
    check_product(packed, weight, random_inputs(1, 64))


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("name", ["q4_k", "nf4", "asym_act_order"])
@pytest.mark.parametrize("tokens", [2, 7])
def test_nan_in_one_token_reaches_its_outputs_and_no_others(name, tokens):
    inputs = random_inputs(tokens, 70, BF16)
    inputs[1, 0] = torch.nan
    result = random_weight(name, 13, 70)[0].linear(inputs)
    assert torch.equal(result.isnan(), (torch.arange(tokens) == 1)[:, None].expand(-1, 13))


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("tokens", [1, 2, 10])
def test_results_do_not_depend_on_threads(tokens):
    packed, inputs = random_weight("q4_k", 700, 1024)[0], random_inputs(tokens, 1024)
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


@pytest.mark.usefixtures("each_width")
def test_act_order_takes_unequal_and_missing_groups_in_a_stack_written_in_blocks():
    index = np.random.default_rng(0).choice([1, 1, 1, 8, 9, 15], 256)
    encoding = GroupedEncoding.integer(4, 16, symmetric=False, group_index=index)
    packed = Packed.empty(grouped.pack(encoding, 10, 256), "cpu", (2,))
    assert pickle.loads(pickle.dumps(packed.packing)) == packed.packing
    for expert in range(2):
        fields, matrix = random_fields(encoding, 10, 256, expert), packed.matrix((expert,))
        for start in (5, 0):
            block = {key: part[start : start + 5] for key, part in fields.items()}
            matrix.packing.write(matrix.stored, start, block)
        weight = reference_values(encoding, fields)
        assert torch.equal(packed.canonical().dequantize(F32)[expert], weight)
        check_product(matrix, weight, random_inputs(1, 256))


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("garbage", [-(1 << 31), -1, 1 << 30])
def test_act_order_tables_that_were_never_written_lead_to_no_other_memory(garbage):
    packed, _ = random_weight("act_order", 8, 128)
    packed.stored["order"].fill_(garbage)
    packed.stored["unit_groups"].fill_(garbage)
    assert not packed.linear(random_inputs(1, 128)).any()


def test_what_the_kernel_cannot_take_is_left_to_be_dequantized():
    class Doubled(GroupedEncoding):
        def decode(self, fields):
            return 2 * super().decode(fields)

    for encoding in (
        GroupedEncoding.nf4(24),
        NF4.starting_at(8),
        GroupedEncoding("x", 2, 32, Scales(), codebook=(-1.0, 0.0, 0.5, 1.0)),
        Doubled.nf4(),
        loadstone.SymmetricInt(4),
    ):
        assert grouped.pack(encoding, 8, 96) is None


@pytest.mark.parametrize("name", ["q4_k", "asym_act_order"])
def test_tensors_that_do_not_hold_the_weight_are_refused(name):
    packed, inputs = random_weight(name, 8, 256)[0], random_inputs(1, 256)
    for key, part in packed.stored.items():
        freed = part.clone()
        freed.untyped_storage().resize_(0)
        for wrong in (freed, part[:4]):
            with pytest.raises(RuntimeError, match=r"do not hold a weight in .* with 256 inputs"):
                packed.packing.linear({**packed.stored, key: wrong}, inputs)
        with pytest.raises(RuntimeError, match="on the meta device"):
            packed.packing.linear({**packed.stored, key: part.to("meta")}, inputs)
    with pytest.raises(RuntimeError, match="with 255 inputs"):
        packed.packing.linear(packed.stored, inputs[:, 1:])


@pytest.mark.parametrize("name", ["nf4", "asym_act_order"])
def test_a_layer_compiles_to_one_graph_and_takes_fake_tensors(name):
    packed, inputs = random_weight(name, 8, 128)[0], random_inputs(3, 128)
    layer = test_native.layer_of(packed)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(inputs), packed.linear(inputs))
    with FakeTensorMode():
        result = Packed.empty(packed.packing, "cpu").linear(torch.empty(5, 128, dtype=BF16))
    assert (result.shape, result.dtype) == ((5, 8), BF16)


def test_a_saved_model_is_multiplied_where_it_is_mapped(llama, tmp_path):
    model = loadstone.load(llama, quantize="nf4")
    loadstone.save(model, tmp_path / "saved")
    mapped = loadstone.load(tmp_path / "saved", mmap=True)
    entries = [entry for entry in loadstone.report(mapped).entries if entry.encoding]
    assert {(e.kernel, e.mapped) for e in entries} == {("loadstone.grouped_linear", True)}
    assert torch.equal(outputs(mapped), outputs(model))


@pytest.mark.parametrize("scheme", ["nf4", "asym_int4"])
def test_a_model_is_the_same_without_native_code(llama, monkeypatch, scheme):
    def kernels(model):
        return {entry.kernel for entry in loadstone.report(model).entries if entry.encoding}

    model = loadstone.load(llama, quantize=scheme)
    assert kernels(model) == {"loadstone.grouped_linear"}
    layer = model.model.layers[0].mlp.up_proj
    assert layer.state_dict()["weight_packed"].data_ptr() == layer.weight_packed.data_ptr()
    monkeypatch.setenv("LOADSTONE_NATIVE", "0")
    plain = loadstone.load(llama, quantize=scheme)
    assert kernels(plain) == {"dequantize"}
    torch.testing.assert_close(plain.state_dict(), model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(outputs(plain), outputs(model))


@pytest.mark.usefixtures("each_width")
@pytest.mark.parametrize("name", [name for name in KINDS if "act_order" not in name])
def test_the_backward_product_is_that_of_the_reference_values(name, monkeypatch):
    monkeypatch.setattr(backward, "_BLOCK_ELEMENTS", 5000)
    for rows, columns in [(1, 70), (150, 17), (13, 301), (28, 1024)]:
        packed, weight = random_weight(name, rows, columns)
        stored = {key: beside_a_guard_page(part, "end") for key, part in packed.stored.items()}
        result = packed.packing.transposed_linear(stored, torch.eye(rows))
        torch.testing.assert_close(result, weight.float(), rtol=0, atol=2**-21 * weight.abs().max())
