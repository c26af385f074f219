"""The integer kernel for all the experts of a layer at once."""

import itertools

import pytest
import torch

from loadstone.lowbit.packed import Packed
from tests.lowbit import test_native
from tests.lowbit.encodings import ENCODINGS, random_fields, reference_values
from tests.lowbit.test_grouped_kernel import beside_a_guard_page, random_inputs
from tests.lowbit.test_integer_kernel import packed_from, random_weight, whole_steps

pytestmark = test_native.pytestmark

COUNT, ROWS, COLUMNS = 6, 70, 288


def random_stack(name, side="end"):
    whole, weight = random_weight(name, COUNT * ROWS, COLUMNS)
    stored = {
        key: beside_a_guard_page(part, side).unflatten(0, (COUNT, ROWS))
        for key, part in whole.stored.items()
    }
    packing = random_weight(name, ROWS, COLUMNS)[0].packing
    return Packed(packing, stored, (COUNT,)), weight.unflatten(0, (COUNT, ROWS))


def by_matrix(inputs, ends, product):
    outputs = inputs.new_zeros(len(inputs), ROWS)
    for index, (start, stop) in enumerate(itertools.pairwise([0, *ends])):
        outputs[start:stop] = product(index, inputs[start:stop])
    return outputs


@pytest.mark.parametrize("name", ["int4", "int8_row", "q4_k", "q6_k", "mxfp4", "asym_int4"])
@pytest.mark.parametrize(
    "ends", [[1, 1, 3, 10, 11, 142], [0, 0, 0, 0, 0, 145], [5, 6, 6, 6, 6, 6], [0] * 6]
)
def test_each_token_meets_its_own_matrix_in_one_call(name, ends):
    (packed, weight), inputs = random_stack(name), whole_steps(145, COLUMNS)
    with torch.profiler.profile() as profile:
        result = packed.grouped_matmul(inputs, torch.tensor(ends, dtype=torch.int32), True, True)
    assert [each.name for each in profile.events()].count("loadstone::integer_linear") == 1
    expected = by_matrix(inputs.double(), ends, lambda at, x: x @ weight[at].double().T)
    bound = 2**-20 * inputs.abs().sum(1, keepdim=True) * weight.abs().max()
    assert ((result - expected).abs() <= bound).all()
    assert not result[ends[-1] :].any()


@pytest.mark.parametrize("threads", [1, 3])
def test_a_stack_gives_the_bits_of_its_matrices(threads):
    packed, ends = random_stack("q4_k", "start")[0], [1, 2, 20, 22, 22, 23]
    inputs, before = random_inputs(23, COLUMNS, torch.bfloat16) ** 5, torch.get_num_threads()
    expected = by_matrix(inputs, ends, lambda at, x: packed.matrix((at,)).linear(x, True))
    try:
        torch.set_num_threads(threads)
        assert torch.equal(packed.grouped_matmul(inputs, torch.tensor(ends), True, True), expected)
    finally:
        torch.set_num_threads(before)


def test_ends_that_are_out_of_order_or_range_are_clamped():
    packed, inputs = random_stack("int4")[0], random_inputs(9, COLUMNS)
    wild, clamped = (
        packed.grouped_matmul(inputs, torch.tensor(ends), True, True)
        for ends in ([-5, 4, 2, 7, 1 << 40, 3], [0, 4, 4, 7, 9, 9])
    )
    assert torch.equal(wild, clamped)


def test_tensors_that_do_not_hold_the_stack_are_refused():
    packed, ends = random_stack("int4")[0], torch.arange(COUNT)
    short = {**packed.stored, "scale": packed.stored["scale"][1:]}
    for stored, each in [(short, ends), (packed.stored, ends[1:])]:
        with pytest.raises(RuntimeError, match="do not hold .* in int4"):
            packed.packing.grouped_linear(stored, random_inputs(5, COLUMNS), each, True, True)


def test_experts_that_share_an_act_order_run_one_by_one():
    fields = random_fields(encoding := ENCODINGS["act_order"](COLUMNS), ROWS, COLUMNS)
    one = packed_from(encoding, fields)
    stored = {key: torch.stack([part, part]) for key, part in one.stored.items()}
    inputs = random_inputs(5, COLUMNS).sign()
    result = Packed(one.packing, stored, (2,)).grouped_matmul(
        inputs, torch.tensor([1, 5]), True, True
    )
    torch.testing.assert_close(result, inputs @ reference_values(encoding, fields).T)
