"""The kernel for the dense head of a low-bit model."""

import copy
import pickle

import pytest
import torch
from torch import nn

import loadstone
from loadstone.builtin.cpu import dense
from loadstone.testing import tiny_checkpoint
from tests.lowbit import test_native
from tests.lowbit.test_grouped_kernel import beside_a_guard_page
from tests.models import TOKENS

pytestmark = test_native.pytestmark

TOKEN = TOKENS[:1, :1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("head"))


def load(folder, **options):
    return loadstone.load(folder, **{"quantize": "int4", "dtype": "bfloat16"} | options)


def uses_the_kernel(model, tokens=TOKEN):
    with torch.profiler.profile() as profile:
        model(tokens)
    return any(event.name == "loadstone::dense_linear" for event in profile.events())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 2, 5, 7, 64, 2051])
@pytest.mark.parametrize("leading", [(), (1, 1), (3,), (2, 2)])
def test_each_output_is_the_exact_sum_rounded_once(dtype, rows, leading):
    generator = torch.Generator().manual_seed(rows)
    weight = torch.randint(-99, 99, (rows, 96), generator=generator).to(dtype) / 64
    inputs = torch.randint(-99, 99, (*leading, 192), generator=generator).to(dtype)[..., ::2]
    expected = (inputs.double() @ weight.double().T).to(dtype)
    assert torch.equal(dense.linear(beside_a_guard_page(weight, "end"), inputs), expected)


@pytest.mark.parametrize(
    ("weight", "inputs"),
    [
        (torch.ones(8, 64), torch.ones(1, 64)),
        (torch.ones(8, 48).half(), torch.ones(1, 48).half()),
        (torch.ones(8, 64).half(), torch.ones(1, 32).half()),
        (torch.ones(8, 64).half(), torch.ones(1, 64).bfloat16()),
        (torch.ones(8, 64).half(), torch.ones(5, 64).half()),
        (torch.ones(8, 64).half(), torch.ones(0, 64).half()),
        (torch.ones(64, 8).half().T, torch.ones(1, 64).half()),
        (torch.ones(8, 64, device="meta").half(), torch.ones(1, 64).half()),
    ],
)
def test_other_products_are_left_to_torch(weight, inputs):
    assert dense.linear(weight, inputs) is None


def test_a_weight_whose_memory_was_freed_is_an_error():
    weight = torch.ones(8, 64).half()
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="does not take"):
        dense.linear(weight, torch.ones(1, 64).half())


def test_only_inference_with_a_low_bit_model_uses_it(folder):
    model = load(folder)
    assert not uses_the_kernel(model)
    with torch.no_grad():
        assert uses_the_kernel(model)
        assert not uses_the_kernel(model.train())
        assert not uses_the_kernel(load(folder, round_activations=False))
    assert type(load(folder, quantize=None).lm_head) is nn.Linear


@torch.no_grad()
def test_the_head_follows_its_weight_and_survives_copies(folder):
    model = load(folder)
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight))
    logits, hidden = model(TOKEN).logits, model.model(TOKEN).last_hidden_state
    expected = hidden.float() @ model.lm_head.weight.float().T
    torch.testing.assert_close(logits, expected.bfloat16())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert uses_the_kernel(twin)
        assert torch.equal(twin(TOKEN).logits, logits)


@torch.no_grad()
def test_the_head_can_be_traced_and_rebuilt_from_its_class(folder):
    head = load(folder).lm_head
    inputs = torch.randn(1, head.in_features).bfloat16()
    expected = nn.functional.linear(inputs, head.weight)
    rebuilt = type(head)(head.in_features, head.out_features, bias=False).eval()
    rebuilt.weight = head.weight
    assert torch.equal(rebuilt(inputs), expected)
    assert torch.equal(torch.fx.symbolic_trace(head)(inputs), expected)
