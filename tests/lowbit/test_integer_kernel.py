"""The kernel that rounds its inputs to int8, and when a model uses it."""

import copy
import itertools
import pickle

import peft
import pytest
import torch

import loadstone
from loadstone import GroupedEncoding, Scales, SymmetricInt
from loadstone.builtin.cpu import grouped, native
from loadstone.lowbit.packed import Packed
from loadstone.testing import tiny_checkpoint
from tests.lowbit import test_native
from tests.lowbit.encodings import ENCODINGS, IQ4, random_fields, reference_values
from tests.lowbit.test_grouped_kernel import beside_a_guard_page, random_inputs
from tests.models import TOKENS

pytestmark = test_native.pytestmark

F16 = torch.float16


def table(values, group, **options):
    return GroupedEncoding("x", 4, group, Scales(), codebook=tuple(map(float, values)), **options)


KINDS = {
    "int4": SymmetricInt(4, 32),
    "int4_128": SymmetricInt(4, 128, torch.float32),
    "int8_row": SymmetricInt(8),
    "q8_0": SymmetricInt(8, 32, F16),
    "groups_of_96": GroupedEncoding.integer(4, 96, symmetric=False),
    "q4_1": GroupedEncoding("q4_1", 4, 32, Scales(F16), minimums=Scales(F16)),
    "mlx_8": GroupedEncoding("mlx", 8, 64, Scales(), minimums=Scales()),
    "zero_point_3": GroupedEncoding("x", 4, 64, Scales(), zero_point=3),
    **{name: ENCODINGS[name](0) for name in ("asym_int4", "asym_int8_row", "q4_k")},
    **{name: ENCODINGS[name](0) for name in ("int2", "int3", "minimum", "q2_k", "q6_k")},
    **{name: ENCODINGS[name](0) for name in ("mxfp4", "nvfp4", "iq4_xs")},
    "int5": GroupedEncoding.integer(5, 32),
    "asym_int6": GroupedEncoding.integer(6, 32, symmetric=False),
    **{f"int{n}_48": GroupedEncoding.integer(n, 48, symmetric=False) for n in (4, 8)},
    "int8_16": GroupedEncoding("x", 8, 16, Scales(), zero_point=128),
    "table_and_points": table([value / 4 for value in IQ4], 16, zero_point="stored"),
    "table_and_a_point": table([value / 2 for value in range(-16, 16, 2)], 64, zero_point=3),
}


def packed_from(encoding, fields):
    pack = native.pack if isinstance(encoding, SymmetricInt) else grouped.pack
    packed = Packed.empty(pack(encoding, *fields["codes"].shape), "cpu")
    packed.packing.write(packed.stored, 0, fields)
    return packed


def random_weight(name, rows, columns):
    if isinstance(encoding := KINDS[name], GroupedEncoding):
        fields = random_fields(encoding, rows, columns)
        return packed_from(encoding, fields), reference_values(encoding, fields)
    limit, generator = 1 << (encoding.bits - 1), torch.Generator().manual_seed(0)
    codes = torch.randint(-limit, limit, (rows, columns), generator=generator, dtype=torch.int8)
    scales = torch.randn(rows, encoding.groups(columns), generator=generator) / limit
    scales = scales.to(encoding.scale_dtype)
    steps = scales.float().repeat_interleave(encoding.group_size or columns, 1)[:, :columns]
    return packed_from(encoding, {"codes": codes, "scales": scales}), codes * steps


def whole_steps(tokens, columns):
    """Inputs that int8 holds exactly, with another scale for each 32 of them."""
    generator = torch.Generator().manual_seed(tokens)
    runs = -(-columns // 32)
    codes = torch.randint(-127, 128, (tokens, runs, 32), generator=generator)
    codes[..., 7] = 127
    steps = 2.0 ** torch.randint(-8, -6, (tokens, runs, 1), generator=generator)
    return (codes * steps).flatten(1)[:, :columns].contiguous()


def assert_exact(packed, weight, inputs):
    assert packed.packing.inference_dtype == torch.int8
    expected, result = inputs.double() @ weight.double().T, packed.linear(inputs, may_round=True)
    bound = 2**-20 * inputs.double().abs().sum(1, keepdim=True) * weight.abs().max()
    assert (result.dtype, result.shape) == (inputs.dtype, expected.shape)
    assert (
        (result - expected).abs() <= bound + torch.finfo(inputs.dtype).eps * expected.abs()
    ).all()


@pytest.mark.parametrize("name", KINDS)
def test_inputs_that_int8_holds_give_the_exact_product_from_its_own_memory(name):
    for rows, columns in [(1, 32), (70, 112), (13, 576), (33, 1312)]:
        packed, weight = random_weight(name, rows, columns)
        for side, tokens in itertools.product(("start", "end"), (1, 2, 3, 9)):
            stored = {key: beside_a_guard_page(part, side) for key, part in packed.stored.items()}
            inputs = beside_a_guard_page(whole_steps(tokens, columns), side)
            assert_exact(Packed(packed.packing, stored), weight, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, F16, torch.float64])
def test_any_dtype_and_any_number_of_tokens(dtype):
    packed, weight = random_weight("q4_k", 50, 512)
    for tokens in (0, 1, 4, 128, 131, 257):
        assert_exact(packed, weight, whole_steps(tokens, 512).to(dtype))


EXTREMES = [
    *(GroupedEncoding("x", n, 32, Scales(), zero_point=1 << (n - 1)) for n in (4, 5, 6, 8)),
    *(table([low, *[0] * 14, high], 32) for low, high in [(-16, 16), (-17, 17), (-128, 127)]),
]


def extreme_weight(encoding):
    """A row of the lowest code, and one of the highest."""
    codes = torch.tensor([0, (1 << encoding.bits) - 1], dtype=torch.uint8)[:, None].repeat(1, 256)
    fields = {"codes": codes, "scales": torch.ones(2, 8, dtype=torch.bfloat16)}
    return packed_from(encoding, fields), reference_values(encoding, fields)


@pytest.mark.parametrize("encoding", EXTREMES)
@pytest.mark.parametrize("tokens", [1, 4])
def test_the_largest_sums_do_not_overflow(encoding, tokens):
    packed, weight = extreme_weight(encoding)
    for sign in (1.0, -1.0):
        inputs = torch.full((tokens, 256), 127 * sign)
        assert torch.equal(packed.linear(inputs, may_round=True), inputs @ weight.T)


@pytest.mark.parametrize(
    "encoding",
    [
        GroupedEncoding.nf4(),
        GroupedEncoding.fp8(32),
        GroupedEncoding.integer(7, 32),
        table([*range(15), 128], 32),
        table([0.5, *range(14), 64], 32),
    ],
)
def test_values_that_the_kernel_cannot_hold_are_not_rounded(encoding):
    packed = packed_from(encoding, random_fields(encoding, 8, 64))
    inputs = random_inputs(3, 64)
    assert packed.packing.inference_dtype is None
    assert torch.equal(packed.linear(inputs, may_round=True), packed.linear(inputs))


@pytest.mark.parametrize("name", ["act_order", "asym_act_order"])
@pytest.mark.parametrize(("start", "stop"), [(0, 1024), (0, 352), (352, 1024), (7, 40)])
def test_act_order_weights_and_their_shards(name, start, stop):
    fields = random_fields(encoding := ENCODINGS[name](1024), 37, 1024)
    weight = reference_values(encoding, fields)[:, start:stop]
    packed = packed_from(encoding.starting_at(start), encoding.cut(fields, start, stop))
    for tokens in (1, 5):
        # In any order, int8 holds inputs of one size exactly.
        inputs = random_inputs(tokens, stop - start).sign() * 127
        assert_exact(packed, weight, inputs)
        inputs[:, 20] = 54321.0
        assert_exact(packed, weight, inputs)


@pytest.mark.parametrize("name", ["asym_int4", "q4_k", "asym_int8_row", "q6_k", "nvfp4"])
def test_shards_that_are_cut_within_groups(name):
    fields = random_fields(encoding := KINDS[name], 14, 1024)
    weight = reference_values(encoding, fields)
    for start, stop in itertools.pairwise([0, 32, 352, 400, 1024]):
        packed = packed_from(encoding.starting_at(start), encoding.cut(fields, start, stop))
        for tokens in (1, 5):
            assert_exact(packed, weight[:, start:stop], whole_steps(tokens, stop - start))


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("tokens", [1, 6])
def test_huge_inputs_do_not_drown_their_neighbours(name, tokens):
    packed, weight = random_weight(name, 40, 1312)
    inputs = whole_steps(tokens, 1312)
    inputs[:, [0, 33, 511, 512, 598, 1311]] = torch.tensor([3e3, -901.7, 555, 777, 640, -1234.5])
    assert_exact(packed, weight, inputs)


@pytest.mark.parametrize("tokens", [1, 6])
def test_other_inputs_are_rounded_to_the_nearest_of_255_steps(tokens):
    packed, weight = random_weight("int4", 64, 1024)
    inputs = random_inputs(tokens, 1024)
    runs = inputs.unflatten(1, (-1, 32))
    peaks = runs.abs().amax(-1, keepdim=True)
    rounded = ((runs * (127 / peaks)).round() * peaks / 127).flatten(1)
    result = packed.linear(inputs, may_round=True)
    assert (result - rounded @ weight.T).norm() < 0.05 * (result - inputs @ weight.T).norm()


@pytest.mark.parametrize("tokens", [2, 7])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_spoils_its_outputs_and_no_others(tokens, value):
    inputs = random_inputs(tokens, 96, torch.bfloat16)
    inputs[1, 40], inputs[0] = value, 0
    result = random_weight("int4", 37, 96)[0].linear(inputs, may_round=True)
    assert torch.equal(result.isnan(), (torch.arange(tokens) == 1)[:, None].expand(-1, 37))
    assert not result[0].any()


@pytest.mark.parametrize("tokens", [1, 10])
def test_results_do_not_depend_on_threads(tokens):
    packed, inputs = random_weight("q4_k", 700, 1024)[0], random_inputs(tokens, 1024)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(packed.linear(inputs, may_round=True))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("source"))


def kernels_of(model, grad=False):
    with torch.set_grad_enabled(grad), torch.profiler.profile() as profile:
        model(TOKENS)
    return {each.name for each in profile.events() if each.name.startswith("loadstone::")}


INTEGER, FLOAT = {"loadstone::integer_linear"}, {"loadstone::symmetric_linear"}


@pytest.mark.parametrize(
    ("dtype", "option", "expected"),
    [
        ("bf16", None, INTEGER),
        ("fp32", None, FLOAT),
        ("bf16", False, FLOAT),
        ("fp32", True, INTEGER),
    ],
)
def test_the_option_chooses_the_kernel_and_the_plan_says_so(source, dtype, option, expected):
    model = loadstone.load(source, quantize="int4", dtype=dtype, round_activations=option)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert kernels_of(each) == expected
    entry = loadstone.report(model)["model.layers.0.mlp.up_proj.weight"]
    assert entry.inference_dtype == ("int8" if expected == INTEGER else None)


def test_training_never_rounds_its_activations(source):
    model = loadstone.load(source, quantize="int4", dtype="bf16", lora=peft.LoraConfig())
    assert kernels_of(model) == INTEGER
    assert kernels_of(model, grad=True) == kernels_of(model.train()) == FLOAT


def test_weights_that_fsdp_shards_keep_their_kernels(source):
    plan = loadstone.plan(source, quantize="int4", dtype="bf16", strategy="fsdp", world_size=2)
    entry = plan["model.layers.0.mlp.up_proj.weight"]
    assert (entry.kernel, entry.inference_dtype) == ("loadstone.symmetric_linear", "int8")
