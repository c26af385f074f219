"""What is split and what stays whole, for code that no table could know."""

import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from loadstone_tp import TensorParallel
from loadstone_tp.tracing.example_inputs import make_examples
from loadstone_tp.tracing.trace import record
from safetensors.torch import save_file
from torch import nn

import loadstone
from loadstone import OptionError
from tests.models import randomised, reference, saved
from tests.sweep.shrink import tiny_model
from tests.tp.checks import assert_same_gradients, assert_same_pass, close, cut_names, generated

INPUTS = torch.randn(2, 5, 24, generator=torch.Generator().manual_seed(0))


class Mixer(nn.Module):
    """Attention with its own names, keys and values first, and a learned scale for each head."""

    def __init__(self):
        super().__init__()
        self.lanes, self.depth = 6, 4
        self.spread, self.collect = nn.Linear(24, 72), nn.Linear(24, 24)
        self.heat, self.shape = nn.Parameter(torch.ones(6, 1, 1)), nn.LayerNorm(4)

    def scores(self, q, k):
        return self.shape(q) @ k.mT * self.heat

    def forward(self, x):
        parts = self.spread(x).view(*x.shape[:2], 3, self.lanes, self.depth)
        k, v, q = parts.permute(2, 0, 3, 1, 4)
        return self.collect((self.scores(q, k).softmax(-1) @ v).transpose(1, 2).flatten(2))


class SlopedMixer(Mixer):
    """On one rank, the code would run and give each head another head's slope."""

    def scores(self, q, k):
        return super().scores(q, k) * (1 + torch.arange(self.lanes))[:, None, None]


class RescaledMixer(Mixer):
    """The count of heads is in the arithmetic as well as in the shapes."""

    def scores(self, q, k):
        return super().scores(q, k) / self.lanes


class TalkingMixer(Mixer):
    def scores(self, q, k):
        scores = super().scores(q, k)
        return scores + scores.mean(1, keepdim=True)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (
            nn.Parameter(torch.randn(24, 50) / 5),
            nn.Parameter(torch.randn(50, 24) / 5),
        )
        self.shift = nn.Parameter(torch.zeros(24))

    def forward(self, x):
        return F.gelu(x @ self.a) @ self.b + self.shift


class SquashedWide(Wide):
    def forward(self, x):
        return super().forward(x).relu()


class Net(nn.Module):
    def __init__(self, mixer=Mixer, wide=Wide):
        super().__init__()
        self.mixer, self.wide, self.norm = mixer(), wide(), nn.LayerNorm(24)

    def forward(self, x):
        x = self.norm(x + self.mixer(x))
        return x + self.wide(x)


def check_net(file, **parts):
    whole, strategy = Net(**parts), TensorParallel(example_inputs=INPUTS)
    loadstone.load_into(whole, file)
    with torch.device("meta"):
        model = Net(**parts)
    loadstone.load_into(model, file, strategy=strategy)
    inputs = [INPUTS.clone().requires_grad_() for _ in range(2)]
    results = [each(x) for each, x in zip((model, whole), inputs, strict=True)]
    for result in results:
        result.sin().sum().backward()
    close(*results, "the result")
    close(*(x.grad for x in inputs), "the gradient of the inputs")
    assert_same_gradients(model, whole)
    return cut_names(model), " ".join(loadstone.report(model).notes)


@pytest.fixture
def file(tmp_path):
    save_file(randomised(Net()).state_dict(), tmp_path / "net.safetensors")
    return tmp_path / "net.safetensors"


MIXER = {f"mixer.{n}" for n in ("spread.weight", "spread.bias", "collect.weight", "heat")}
WIDE = {"wide.a", "wide.b"}


@pytest.mark.parametrize("size", [2, 4])
def test_a_plain_module_is_split_from_example_inputs(ranks, file, size):
    assert ranks(size).run(check_net, file)[0][0] == MIXER | WIDE


@pytest.mark.parametrize("mixer", [SlopedMixer, RescaledMixer, TalkingMixer])
def test_a_block_that_one_rank_would_get_wrong_stays_whole(ranks, file, mixer):
    cut, notes = ranks(2).run(check_net, file, mixer=mixer)[0]
    assert cut == WIDE
    assert "Whole, because" in notes
    assert "mixer.{spread, collect}" in notes


def test_a_result_that_is_not_returned_linearly_stays_whole(ranks, file):
    assert ranks(2).run(check_net, file, wide=SquashedWide)[0][0] == MIXER


def test_a_plain_module_needs_example_inputs(file):
    with pytest.raises(OptionError, match="example_inputs"):
        loadstone.plan(file, model_class=Net, strategy="tp", world_size=2)


def test_a_users_plan_splits_only_what_it_names(ranks, llama):
    plan = {
        "layers.0.mlp.gate_proj": "colwise",
        "layers.0.mlp.up_proj": "colwise",
        "layers.0.mlp.down_proj": "rowwise",
        "layers.1.self_attn.q_proj": "colwise_gather_output",
        "layers.1.self_attn.o_proj": "rowwise_split_input",
        "embed_tokens": "embedding_rowwise",
    }

    def check():
        model = loadstone.load(llama, strategy=TensorParallel(plan=plan))
        assert_same_pass(model, reference(llama))
        return cut_names(model)

    assert ranks(3).run(check)[0] == {f"model.{name}.weight" for name in plan}


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"up_proj": "colwise", "down_proj": "rowwise"}, "gate_proj.*must be colwise together"),
        ({"down_proj": "colwise"}, "cannot split model.layers.0.mlp.down_proj"),
        ({"c_fc": "colwise"}, "'c_fc', which matches no module"),
        ({"up_proj": "sideways"}, "The styles: colwise"),
        ({}, "nothing in LlamaForCausalLM to split"),
    ],
)
def test_a_wrong_plan_is_refused(llama, plan, message):
    with pytest.raises(OptionError, match=message):
        loadstone.plan(llama, strategy=TensorParallel(plan=plan), world_size=2)


def test_each_rank_reads_only_its_part_and_planning_leaves_no_trace(tmp_path):
    whole = loadstone.plan(saved(tmp_path, "gpt2"))
    state = torch.get_rng_state()
    tp = TensorParallel(split_head=True)
    plans = [loadstone.plan(tmp_path, strategy=tp, world_size=4, rank=rank) for rank in range(4)]
    assert torch.equal(state, torch.get_rng_state())
    for name in ("transformer.wte.weight", "transformer.h.0.attn.c_attn.weight"):
        assert [plan[name].read_bytes for plan in plans] == [whole[name].read_bytes // 4] * 4
    assert "64x48 in spans of 64x192" in str(plans[1])
    assert not torch.distributed.is_initialized()


def test_a_trace_neither_draws_from_nor_rewinds_the_processs_generator():
    drawn = []

    class Noisy(torch.nn.Sequential):
        def forward(self, inputs):
            drawn.append(torch.get_rng_state())
            torch.randn(3), torch.rand_like(inputs), torch.randint(5, (2,)), torch.randperm(4)
            torch.multinomial(torch.ones(3), 1), torch.bernoulli(torch.ones(2) / 2)
            torch.poisson(torch.ones(2)), torch.native_dropout(inputs, 0.5, True)
            drawn.append(torch.get_rng_state())
            return super().forward(inputs)

    model, inputs = Noisy(torch.nn.Linear(4, 4)), torch.ones(1, 4)
    with mock.patch.object(torch, "set_rng_state", side_effect=AssertionError):
        assert record(model, make_examples(model, inputs), eager=False).examples
    assert all(torch.equal(state, drawn[0]) for state in drawn)


def test_a_trace_is_freed():
    model = Net()
    trace = weakref.ref(record(model, make_examples(model, INPUTS), eager=False))
    gc.collect()
    assert trace() is None


def test_one_process_gets_the_whole_model_and_a_size_that_does_not_fit_is_refused(llama):
    assert not cut_names(loadstone.load(llama, strategy="tp"))
    with pytest.raises(OptionError, match="torchrun --nproc-per-node 2"):
        loadstone.load(llama, strategy=TensorParallel(size=2))


@pytest.mark.parametrize("name", ["Dbrx", "JetMoe", "RecurrentGemma", "Bloom", "Inkling"])
def test_looped_experts_recurrent_states_and_biases_for_each_head(ranks, tmp_path, name):
    if not hasattr(transformers, f"{name}ForCausalLM"):
        pytest.skip("needs a newer transformers")
    loadstone.save(tiny_model(getattr(transformers, f"{name}ForCausalLM")), tmp_path)

    def check():
        model, whole = loadstone.load(tmp_path, strategy="tp"), loadstone.load(tmp_path)
        assert_same_pass(model, whole)
        assert torch.equal(generated(model), generated(whole))
        return " ".join(cut_names(model))

    cut = ranks(2).run(check)[0]
    assert "mlp" in cut
    assert name == "JetMoe" or any(word in cut for word in ("attn", "attention", "q_proj"))
