"""Embeddings that a checkpoint stores low-bit, and heads that are tied to them."""

import copy
import pickle

import loadstone_tp
import peft
import pytest
import torch

import loadstone
from tests.fsdp.training import assert_same, batch, train
from tests.lowbit.encoded_models import EncodedSource

SOURCE = EncodedSource("q6_k", tied=True)
TOKENS = batch(0)["input_ids"]


def is_tied(model):
    return model.lm_head.weight_packed is model.model.embed_tokens.weight_packed


def test_a_tied_weight_is_held_once_and_stays_so():
    model, dense = SOURCE.load(), SOURCE.dense()
    held = sum(each.nbytes for each in [*model.parameters(), *model.buffers()])
    assert held == loadstone.report(model).weight_bytes
    model.tie_weights()
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.cpu()):
        assert is_tied(each)
        assert_same([each(TOKENS).logits], dense(TOKENS).logits)
    options = {"exclude_embeddings": True}
    assert model.num_parameters(**options) == dense.num_parameters(**options)


def test_rows_are_looked_up_exactly_and_a_wrong_id_is_an_error():
    embedding = SOURCE.load(dtype="bfloat16").get_input_embeddings()
    assert torch.equal(embedding(TOKENS), SOURCE.dense().bfloat16().get_input_embeddings()(TOKENS))
    assert embedding(TOKENS[:0]).shape == (0, 6, 192)
    for wrong in (-1, embedding.num_embeddings):
        with pytest.raises((IndexError, RuntimeError), match="index|INDICES"):
            embedding(torch.tensor([wrong]))


def test_dequantize_gives_plain_tied_parameters_and_the_plan_says_so():
    model = SOURCE.load(dequantize=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model.state_dict(), SOURCE.dense().state_dict(), rtol=0, atol=0)
    assert loadstone.report(model)["lm_head.weight"].dense_reason == "dequantized"


@pytest.mark.parametrize("targets", [["embed_tokens"], ["lm_head", "v_proj"]])
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:Setting `save_embedding")
def test_a_lora_on_them_trains_and_reloads(targets, tmp_path):
    def config():
        return peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=targets)

    model, dense = SOURCE.load(lora=config()), peft.get_peft_model(SOURCE.dense(), config())
    start = {name: each for name, each in model.state_dict().items() if "lora_" in name}
    dense.load_state_dict(start, strict=False)
    assert_same([train(model)], expected := train(dense))
    model.save_pretrained(tmp_path)
    assert_same([SOURCE.load(lora=tmp_path)(**batch(99))[1]], expected["logits"])


def test_globs_make_only_those_dense_so_that_the_vocabulary_can_grow():
    for model in (SOURCE.load(), SOURCE.load(dequantize="lm_head")):
        model.resize_token_embeddings(300, mean_resizing=False)
        assert_same([model(TOKENS).logits[..., :259]], SOURCE.dense()(TOKENS).logits)
    assert loadstone.report(model)["model.layers.0.mlp.up_proj.weight"].encoding == "q6_k/g16"
    with pytest.raises(loadstone.OptionError, match="'head', which matches no module"):
        SOURCE.load(dequantize=["head"])


def test_a_head_that_an_adapter_trains_is_dense():
    model = SOURCE.load(
        lora=peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"])
    )
    assert loadstone.report(model)["lm_head.weight"].dense_reason == "trained by the adapter"
    assert_same([model(TOKENS).logits], SOURCE.dense()(TOKENS).logits)


def test_a_move_keeps_the_tie():
    model = SOURCE.load().to("meta")
    assert is_tied(model) and is_tied(model.to_empty(device="cpu"))


def test_it_compiles_into_one_graph():
    model = SOURCE.load()
    with torch.no_grad():
        embed = torch.compile(model.get_input_embeddings(), fullgraph=True, backend="eager")
        assert torch.equal(embed(TOKENS), SOURCE.dense().get_input_embeddings()(TOKENS))


def _copy_adapter(dense, model):
    with torch.no_grad():
        for name, weight in dense.named_parameters():
            if weight.requires_grad:
                model.get_parameter(name).copy_(weight.normal_(0, 0.1))
    return dense(TOKENS).logits


@pytest.mark.parametrize(
    ("kind", "options", "by_peft"),
    [
        ("LoraConfig", {"target_modules": ["q_proj"], "trainable_token_indices": [5, 9]}, False),
        ("LoraConfig", {"target_modules": ["q_proj"], "trainable_token_indices": [5, 9]}, True),
        ("PromptTuningConfig", {"num_virtual_tokens": 3}, False),
    ],
)
def test_adapters_that_read_the_embedding_equal_those_on_the_dense_model(kind, options, by_peft):
    def config():
        return getattr(peft, kind)(task_type="CAUSAL_LM", **options)

    model = peft.get_peft_model(SOURCE.load(), config()) if by_peft else SOURCE.load(lora=config())
    expected = _copy_adapter(peft.get_peft_model(SOURCE.dense(), config()).eval(), model)
    assert_same([model.eval()(TOKENS).logits], expected)


@pytest.mark.parametrize("dequantize", [True, ["embed_tokens"]])
def test_an_adapter_restores_what_was_dequantized(dequantize, tmp_path):
    loadstone.save(SOURCE.load(), tmp_path / "base")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])
    model = loadstone.load(tmp_path / "base", dequantize=dequantize, lora=config)
    model.save_pretrained(tmp_path / "adapter")
    reports = [loadstone.report(each) for each in (model, loadstone.load(tmp_path / "adapter"))]
    for name in ("lm_head.weight", "model.layers.0.mlp.up_proj.weight"):
        assert reports[0][name].encoding == reports[1][name].encoding


def _sharded(how):
    strategy = loadstone_tp.TensorParallel(split_head=True)
    if how == "load":
        model = SOURCE.load(strategy=strategy)
    else:
        model = loadstone.distribute(SOURCE.load(), strategy)
    assert is_tied(model)
    with torch.no_grad():
        return model(TOKENS).logits, model.lm_head.weight.shape[0]


@pytest.mark.parametrize("how", ["load", "distribute"])
def test_ranks_share_the_vocabulary(ranks, how):
    found, dense = ranks(3).run(_sharded, how), SOURCE.dense()
    assert_same([each[0] for each in found], dense(TOKENS).logits)
    assert sum(each[1] for each in found) == dense.config.vocab_size
