"""Code outside a split model that computes a loss, as TRL and fused losses do."""

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from loadstone_tp import TensorParallel
from torch.utils.flop_counter import FlopCounterMode

import loadstone
from tests.models import TOKENS, outputs, reference, saved, tiny
from tests.tp.checks import assert_same_gradients, close, cut_names


class InTiles(torch.autograd.Function):
    """Like a fused kernel, it sizes its work by the weight, and makes that one's gradient."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.save_for_backward(hidden, weight)
        return torch.cat([hidden @ weight[at : at + 50].T for at in range(0, len(weight), 50)], -1)

    @staticmethod
    def backward(ctx, gradient):
        hidden, weight = ctx.saved_tensors
        return gradient @ weight, gradient.flatten(0, 1).T @ hidden.flatten(0, 1)


def hidden(model):
    return model.base_model(TOKENS).last_hidden_state


WAYS = {
    "the model's logits": lambda model: model(TOKENS, labels=TOKENS).logits,
    "a call of the head": lambda model: model.lm_head(hidden(model)),
    "the head's weight": lambda model: F.linear(hidden(model), model.lm_head.weight),
    "a fused kernel": lambda model: InTiles.apply(hidden(model), model.lm_head.weight),
}


def assert_same_loss(way, *models):
    losses = []
    for model in models:
        model.zero_grad()
        losses.append(F.cross_entropy(way(model)[0, :-1], TOKENS[0, 1:]))
        losses[-1].backward()
    close(*losses, "loss")


@pytest.mark.parametrize(
    ("family", "tied", "size"), [("llama", False, 2), ("llama", True, 3), ("gpt2", True, 2)]
)
def test_the_loss_and_every_gradient_equal_one_process(ranks, tmp_path, family, tied, size):
    saved(tmp_path, family, tie_word_embeddings=tied, vocab_size=127)

    def check():
        models = loadstone.load(tmp_path, strategy="tp"), reference(tmp_path)
        for way in WAYS.values():
            assert_same_loss(way, *models)
            assert_same_gradients(*models)
            with torch.no_grad():
                close(*map(way, models), "logits")
        return cut_names(models[0]), " ".join(loadstone.report(models[0]).notes)

    cut, notes = ranks(size).run(check)[0]
    assert any("embed_tokens" in name or "wte" in name for name in cut) != tied
    assert "split_head=" in notes


def test_a_head_that_peft_trains_is_whole_too(ranks):
    def adapted():
        config = peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["lm_head"])
        return peft.get_peft_model(tiny(), config)

    def check():
        models = loadstone.distribute(adapted(), "tp"), adapted()
        assert_same_loss(WAYS["a fused kernel"], *(each.get_base_model() for each in models))
        assert_same_gradients(*models)

    ranks(2).run(check)


def test_a_call_of_the_backbone_keeps_the_ranks_in_step(ranks, tmp_path):
    saved(tmp_path, "gpt2")

    def gradient():
        model = loadstone.load(tmp_path, strategy="tp").train()
        with pytest.raises(loadstone.RankError, match="different inputs"):
            model.base_model(TOKENS + dist.get_rank())
        torch.manual_seed(dist.get_rank())
        WAYS["the head's weight"](model).square().mean().backward()
        return model.lm_head.weight.grad

    assert torch.equal(*ranks(2).run(gradient))


def test_without_gradients_each_rank_computes_only_its_own_logits(ranks, llama):
    def logits():
        model = loadstone.load(llama, strategy="tp", mmap=False)
        model.lm_head.weight.data.chunk(2)[1 - dist.get_rank()].fill_(torch.nan)
        return outputs(model)

    for each in ranks(2).run(logits):
        close(each, outputs(reference(llama)), "logits")


def test_a_split_head_still_gives_whole_logits_to_whoever_calls_it(ranks, llama):
    def check():
        models = loadstone.load(llama, strategy=TensorParallel(split_head=True)), reference(llama)
        assert len(models[0].lm_head.weight) == 64
        for name in ("the model's logits", "a call of the head"):
            assert_same_loss(WAYS[name], *models)
            assert_same_gradients(*models)

    ranks(2).run(check)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_without_gradients_each_rank_computes_a_part_of_the_logits(ranks, llama, quantize):
    @torch.no_grad()
    def count_operations():
        head = loadstone.load(llama, strategy="tp", quantize=quantize).lm_head
        inputs = torch.ones(8, head.in_features, dtype=head.weight.dtype)
        with FlopCounterMode(display=False) as counter:
            logits = head(inputs)
        torch.testing.assert_close(logits, F.linear(inputs, head.weight))
        return counter.get_total_flops() / (2 * len(inputs) * head.weight.numel())

    assert sum(ranks(2).run(count_operations)) == pytest.approx(1)
