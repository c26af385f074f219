"""Configs that are far larger than their files."""

import pytest
import transformers

import loadstone
from loadstone import CheckpointError
from tests.models import edit_json, edit_weights, saved
from tests.sweep.shrink import tiny_model

TOO_LARGE = "far larger than its files"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is 1,000,000,000,000"),
        ({"num_hidden_layers": 15_000}, "more than 484 tensors"),
        ({"num_labels": 10**10}, "num_labels is"),
        ({"head_dim": 2**31}, "Linear of shape"),
        ({"vocab_size": 10**12}, "Embedding of shape"),
    ],
)
def test_a_size_that_the_files_cannot_fill_is_refused(llama, change, cause, monkeypatch):
    monkeypatch.setattr("loadstone.model.size_limit._SPARE_PARAMETERS", 400)
    monkeypatch.setattr("loadstone.model.size_limit._ELEMENTS_PER_BYTE", 2)
    with pytest.raises(CheckpointError, match=f"{TOO_LARGE}.*{cause}"):
        loadstone.plan(llama, config=change)
    edit_json(llama / "config.json", **change, remove=["architectures"])
    with pytest.raises(CheckpointError, match=TOO_LARGE):
        loadstone.load(llama)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("GPTJForCausalLM", {"n_positions": 2**40}),
        ("GPTJForCausalLM", {"n_positions": 2**22, "rotary_dim": 2**16}),
        ("XGLMForCausalLM", {"max_position_embeddings": 2**40}),
        ("LlavaForConditionalGeneration", {"vision_config": {"num_hidden_layers": 10**9}}),
        ("LlavaForConditionalGeneration", {"vision_config": {"image_size": 2**30}}),
    ],
)
def test_computed_tensors_and_inner_configs_count_too(tmp_path, name, change):
    tiny_model(getattr(transformers, name)).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=TOO_LARGE):
        loadstone.plan(tmp_path, config=change, allow_missing="lm_head")


def test_what_the_files_need_not_fill_is_not_refused(tmp_path):
    saved(tmp_path)
    wide = {"vocab_size": 2**24}
    assert loadstone.plan(tmp_path, config=wide, weights=False).weight_bytes > 2**32
    assert loadstone.plan(tmp_path, config=wide, allow_missing=["embed_tokens", "lm_head"])
    with pytest.raises(CheckpointError, match="embed_tokens.weight has shape"):
        loadstone.plan(tmp_path, config=wide, check_memory=False)
    edit_weights(tmp_path, lambda tensors: {"lm_head.weight": tensors["lm_head.weight"]})
    assert loadstone.plan(tmp_path, config={"num_hidden_layers": 80}, allow_missing="model")
