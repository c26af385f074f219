"""What is done to a model after it is split either equals one process, or is refused."""

import copy

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import loadstone
from loadstone import LoadstoneError, OptionError, RankError
from tests.models import TOKENS, randomised, reference, saved, tiny
from tests.tp.checks import assert_same_gradients, assert_same_pass, close, cut_names, generated

SMALL = {"num_hidden_layers": 1, "num_key_value_heads": 1}


def split(model):
    return loadstone.distribute(model, "tp")


def test_adapters_that_were_off_and_an_adapter_on_the_embedding_equal_peft(ranks):
    def adapted():
        first = peft.LoraConfig(r=2, target_modules=["embed_tokens", "q_proj"])
        model = peft.get_peft_model(tiny(**SMALL), first)
        model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj", "down_proj"]))
        model.base_model.disable_adapter_layers()
        return randomised(model)

    def check():
        models = split(adapted()), adapted()
        assert sum("base_layer" in name for name in cut_names(models[0])) >= 2
        for name in ("default", "other"):
            for model in models:
                model.zero_grad()
                model.base_model.enable_adapter_layers()
                model.set_adapter(name)
            assert_same_pass(*models)

    ranks(2).run(check)


def test_a_gradient_penalty_equals_one_process(ranks):
    def penalised(wrap):
        model = wrap(tiny(**SMALL, attn_implementation="eager"))
        embeddings = model.get_input_embeddings()(TOKENS).detach().requires_grad_()
        loss = model(inputs_embeds=embeddings, labels=TOKENS).loss
        (gradient,) = torch.autograd.grad(loss, embeddings, create_graph=True)
        gradient.square().sum().backward()
        return embeddings.grad

    for each in ranks(2).run(penalised, split):
        close(each, penalised(lambda model: model), "the second gradient")


def test_dropout_that_is_turned_on_later_keeps_the_ranks_equal(ranks):
    def gradient():
        model = split(tiny("gpt2", n_embd=48, n_head=3, n_layer=1, attn_pdrop=0.0)).train()
        model.transformer.h[0].attn.attn_dropout.p = 0.2
        model(TOKENS, labels=TOKENS).loss.backward()
        return model.transformer.wpe.weight.grad

    assert torch.equal(*ranks(2).run(gradient))


def test_changes_and_calls_that_would_be_silently_wrong_are_refused(ranks, tmp_path):
    saved(tmp_path, model_class="LlamaForSequenceClassification", **SMALL)

    def check():
        model, rank = loadstone.load(tmp_path, strategy="tp"), dist.get_rank()
        for part in (model, model.model.embed_tokens, model.model.layers[0].mlp):
            with pytest.raises(TypeError, match="cannot be copied"):
                copy.deepcopy(part)
        for part in (model, model.model):
            with pytest.raises(LoadstoneError, match="cannot be resized"):
                part.resize_token_embeddings(130)
        model.resize_token_embeddings(125, pad_to_multiple_of=8)
        close(model(TOKENS).logits, reference(tmp_path)(TOKENS).logits, "logits")
        with pytest.raises(RankError, match="different inputs"):
            model(TOKENS + rank)
        with pytest.raises(RankError, match="different inputs"):
            model(inputs_embeds=torch.ones(1, 2, 64) * (-1) ** rank)
        with pytest.raises(RankError, match="training mode"):
            model.train(bool(rank))(TOKENS)

        torch.manual_seed(rank)
        model.eval().score = torch.nn.Linear(64, 3)
        with pytest.raises(RankError, match="added after the split"):
            model(TOKENS)
        torch.manual_seed(0)
        model.score = torch.nn.Linear(64, 3)
        model(TOKENS)
        model.load_state_dict(model.state_dict(), assign=True)
        with torch.no_grad():
            model(TOKENS)
        with pytest.raises(LoadstoneError, match="assign=True"):
            model(TOKENS)

    ranks(2).run(check)


def test_a_gradient_goes_through_the_models_own_cache_and_a_late_prefix_is_refused(ranks):
    def check():
        models = split(tiny(**SMALL)), tiny(**SMALL)
        for model in models:
            cache = model(TOKENS).past_key_values
            model(TOKENS, past_key_values=cache, labels=TOKENS).loss.backward()
        assert_same_gradients(*models)
        prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        with pytest.raises(LoadstoneError, match="cache takes a gradient"):
            peft.get_peft_model(models[0], prefix)(TOKENS)

    ranks(2).run(check)


def test_generating_in_ways_that_would_part_the_ranks_is_refused(ranks):
    def check():
        model = split(tiny(**SMALL))
        with pytest.raises(RankError, match="same options"):
            generated(model, max_new_tokens=5 + dist.get_rank())
        with pytest.raises(OptionError, match="max_time"):
            generated(model, stopping_criteria=[transformers.MaxTimeCriteria(1.0)])
        with pytest.raises(OptionError, match="max_time"):
            model.generate(TOKENS, transformers.GenerationConfig(max_time=1.0))
        with pytest.raises(OptionError, match="all heads"):
            generated(model, return_token_timestamps=True)
        with torch.no_grad(), pytest.raises(RankError, match="different inputs"):
            cache = model(TOKENS).past_key_values
            model(TOKENS[:, :1] + dist.get_rank(), past_key_values=cache)

    ranks(2).run(check)
