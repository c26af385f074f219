"""The search for scales and GPTQ, on single matrices."""

import pytest
import torch

from loadstone import GroupedEncoding, SymmetricInt
from loadstone.calibration.gptq import Hessian, mean_squares, round_with_feedback
from loadstone.calibration.grid import Grid
from tests.lowbit.encodings import ENCODINGS

ROWS, COLUMNS = 24, 300
CASES = {
    "int4": SymmetricInt(4, 32),
    "int8_row": SymmetricInt(8),
    "asym_int3": GroupedEncoding.integer(3, 32, symmetric=False),
    **{name: ENCODINGS[name](COLUMNS) for name in ("int2", "nf4", "fp8_row", "mxfp4", "nvfp4")},
    **{name: ENCODINGS[name](COLUMNS) for name in ("minimum", "q4_k", "q6_k")},
}


def layer():
    """A weight, and two samples of inputs that are correlated and have outliers."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    mixing = normal(COLUMNS, COLUMNS) * torch.logspace(0, -2, COLUMNS)[:, None]
    seen, unseen = normal(2, 2000, COLUMNS) @ (mixing * normal(COLUMNS).exp())
    return normal(ROWS, COLUMNS) / 20, seen, unseen


@pytest.mark.parametrize("name", CASES)
def test_each_method_beats_the_one_before_on_unseen_inputs(name):
    encoding, (weight, seen, unseen) = CASES[name], layer()
    grid, peak = Grid(encoding, COLUMNS, weight.device), weight.abs().max()
    plain = encoding.encode(weight)
    searched = grid.search(weight, mean_squares([seen]), peak)
    full = round_with_feedback(
        grid, weight, Hessian.of(seen.split(700), mean_squares([seen])), peak
    )
    errors = [
        ((encoding.decode(f) - weight) @ unseen.T).square().mean() for f in (plain, searched, full)
    ]
    assert errors[1] <= errors[0] and errors[2] < 0.5 * errors[1]
    for fields in (searched, full):
        assert {k: (v.shape, v.dtype) for k, v in fields.items()} == {
            k: (v.shape, v.dtype) for k, v in plain.items()
        }


def test_the_codes_are_those_of_gptq_as_its_paper_states_it():
    encoding, (weight, seen, _) = CASES["int4"], layer()
    hessian = Hessian.of([seen], mean_squares([seen]))
    found = round_with_feedback(Grid(encoding, COLUMNS, weight.device), weight, hessian, None)

    factor = (hessian.feedback * hessian.importance[hessian.order].sqrt()).double()
    moments, undamped = (
        factor @ factor.T,
        (seen.T @ seen / len(seen))[hessian.order][:, hessian.order],
    )
    torch.testing.assert_close(moments.float().tril(-1), undamped.tril(-1), rtol=1e-3, atol=0.05)
    order, inverse = hessian.order.flip(0), torch.linalg.inv(moments.flip(0, 1))
    values, codes = weight.double()[:, order], torch.empty(ROWS, COLUMNS)
    for index, column in enumerate(order.tolist()):
        scale = found["scales"][:, column // 32].double()
        codes[:, column] = (values[:, index] / scale).round().clamp(-8, 7)
        errors = (values[:, index] - codes[:, column] * scale) / inverse[index, index]
        values -= torch.outer(errors, inverse[index])
        inverse = inverse - torch.outer(inverse[:, index], inverse[index]) / inverse[index, index]
    # A value that is nearly halfway may round the other way in float32, and change its whole row.
    assert (codes == found["codes"]).all(1).sum() >= ROWS - 1


@pytest.mark.parametrize("name", CASES)
def test_zero_weights_and_dead_inputs_stay_finite(name):
    encoding, (weight, seen, _) = CASES[name], layer()
    weight[0], weight[1, :64], seen[:, :200] = 0, 0, 0
    grid = Grid(encoding, COLUMNS, weight.device)
    for inputs in (seen, torch.zeros_like(seen)):
        values = encoding.decode(
            round_with_feedback(
                grid, weight, Hessian.of([inputs], mean_squares([inputs])), weight.abs().max()
            )
        )
        assert values.isfinite().all() and not values[0].any()
        # Other data may use the inputs that this never did, so their weights are not given up.
        found, plain = (
            each - weight for each in (values, encoding.decode(encoding.encode(weight)))
        )
        assert found[:, :200].norm() < 2 * plain[:, :200].norm()
