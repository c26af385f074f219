"""Twenty of the types that ``make sweep`` covers, and checks that the sweep can fail."""

import pytest
import torch
import transformers

import loadstone
from tests.models import edit_weights, reference
from tests.sweep.compare import Outcome, Verdict, classes_by_type, compare, differences
from tests.sweep.shrink import tiny_model

REPRESENTATIVE = {
    "llama": "computed rotary frequencies",
    "gemma3": "a composite model, renamed, with a scaled embedding",
    "gpt2": "Conv1D and a tied head",
    "gpt_neox": "a renamed head",
    "gptj": "computed position tables",
    "xglm": "computed sinusoids",
    "mixtral": "experts renamed, stacked and fused",
    "qwen3_moe": "experts stacked and fused",
    "deepseek_v3": "dense and sparse layers, and a router bias kept in float32",
    "gpt_oss": "experts stored stacked, and norms kept in float32",
    "jamba": "state-space layers beside experts",
    "mamba2": "a state-space model whose initialiser writes to its parameters",
    "zamba2": "whole blocks tied",
    "qwen3_next": "linear attention",
    "bert": "a tied bias, and the old names of layer norms",
    "nomic_bert": "a fused projection that is split",
    "deberta-v2": "relative positions",
    "t5": "one embedding under four names, and a projection kept in float32",
    "bart": "a saved buffer, and a class that is half of another",
    "marian": "position tables that are not saved",
}


@pytest.mark.parametrize("model_type", REPRESENTATIVE)
def test_loads_exactly_as_transformers_does(model_type, tmp_path):
    for name in classes_by_type()[model_type]:
        assert compare(name, tmp_path / name) == Outcome(Verdict.IDENTICAL), name


@pytest.mark.skipif("qwen4_moe_text" not in classes_by_type(), reason="needs a newer transformers")
def test_an_embedding_in_numbered_pieces_is_joined_and_a_gap_is_named(tmp_path):
    assert compare("Qwen4MoeForCausalLM", tmp_path) == Outcome(Verdict.IDENTICAL)
    piece = "model.layers.1.ple.ple_embedding.ngram_embedding.shard_{}.weight"
    edit_weights(tmp_path, lambda t: t.update({piece.format(16): t.pop(piece.format(3))}))
    with pytest.raises(loadstone.CheckpointError, match=f"lacks {piece.format(3)}"):
        loadstone.plan(tmp_path)


def test_a_fused_tensor_stored_with_and_without_the_prefix_is_refused(tmp_path):
    def repeat(tensors):
        name = next(name for name in tensors if "Wqkv" in name)
        tensors[name.partition(".")[2]] = tensors[name] + 1

    tiny_model(transformers.NomicBertForMaskedLM).save_pretrained(tmp_path)
    edit_weights(tmp_path, repeat)
    with pytest.raises(loadstone.CheckpointError, match="more than one tensor.*Wqkv"):
        loadstone.plan(tmp_path)


def _change_a_value(model):
    model.lm_head.weight.data[0, 0] += 1


def _change_a_computed_dtype(model):
    model.model.rotary_emb.double()


def _tie(model):
    model.lm_head.weight = model.model.embed_tokens.weight


def _add_a_buffer(model):
    model.register_buffer("extra", torch.ones(1))


@pytest.mark.parametrize("damage", [_change_a_value, _change_a_computed_dtype, _tie, _add_a_buffer])
def test_the_sweep_notices_a_wrong_load(damage, tmp_path, monkeypatch):
    load = loadstone.load

    def damaged(*args, **options):
        model = load(*args, **options)
        damage(model)
        return model

    monkeypatch.setattr(loadstone, "load", damaged)
    assert compare("LlamaForCausalLM", tmp_path).verdict is Verdict.DIFFERENT


def test_the_sweep_notices_equal_weights_that_are_not_tied(llama):
    def repeat(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()

    edit_weights(llama, repeat)
    tied = reference(llama, tie_word_embeddings=True)
    assert "is tied to" in differences(reference(llama), tied)["model.embed_tokens.weight"]
