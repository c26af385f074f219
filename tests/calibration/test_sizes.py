"""Schemes for some modules, quantized embeddings, and a limit on the size."""

import pytest
import torch

import loadstone
from loadstone import OptionError, Quantization
from tests.calibration.models import calibrated, divergence, ids, structured


def encodings(plan):
    return {entry.name.split(".")[-2]: entry.encoding for entry in plan.entries if entry.encoding}


def test_globs_choose_schemes_and_fused_layers_share_one(tmp_path):
    schemes = {"k_proj": "int8", "self_attn": "nf4", "lm_head": "int6"}
    plan = loadstone.plan(structured(tmp_path), quantize=Quantization("int4", schemes=schemes))
    assert encodings(plan) == {
        **dict.fromkeys(["q_proj", "k_proj", "v_proj"], "int8/row"),
        **dict.fromkeys(["gate_proj", "up_proj", "down_proj"], "int4/g32"),
        "o_proj": "nf4/g64",
        "lm_head": "int6/g32",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schemes": {"absent": "int8"}}, "'absent', which matches no module"),
        ({"schemes": {"o_proj": "int9"}}, "'int9' is unknown"),
        ({"schemes": ["o_proj"]}, "schemes must be a dict"),
        ({"max_bytes": 1000}, "even with 3 bits"),
        ({"scheme": "nf4", "max_bytes": 10**9}, "integers' widths"),
    ],
)
def test_a_wrong_choice_is_refused_by_the_plan(tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        loadstone.plan(structured(tmp_path), quantize=Quantization(**options))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "t5"])
@pytest.mark.parametrize("tied", [True, False])
def test_the_embedding_and_the_head_can_be_quantized(tmp_path, model_type, tied):
    folder = structured(tmp_path / "dense", model_type, tie_word_embeddings=tied)
    dense = loadstone.load(folder)
    loadstone.convert(folder, tmp_path / "int8", quantize=calibrated("int8", embeddings=True))
    model = loadstone.load(tmp_path / "int8")
    getters = "get_input_embeddings", "get_output_embeddings"
    (embedding, head), originals = ([getattr(m, g)() for g in getters] for m in (model, dense))
    is_tied = originals[0].weight is originals[1].weight
    assert (embedding.weight_packed is head.weight_packed) == is_tied
    for layer, original in zip((embedding, head), originals, strict=True):
        assert (layer.weight - original.weight).norm() < 0.03 * original.weight.norm()


def test_a_tied_embedding_is_calibrated_on_the_inputs_of_the_head(tmp_path):
    dense = loadstone.load(structured(tmp_path, tie_word_embeddings=True))
    dense.model.norm.weight.data[:4] *= 10  # The head's inputs get a few large channels.
    dense.save_pretrained(tmp_path)
    options = {"embeddings": True, "skip": "layers"}
    plain = loadstone.load(tmp_path, quantize=Quantization("int4", **options))
    model = loadstone.load(tmp_path, quantize=calibrated(**options))
    with torch.no_grad():
        hidden = dense.model(ids(1)).last_hidden_state
        own, rounded = ((m.lm_head(hidden) - dense.lm_head(hidden)).norm() for m in (model, plain))
    assert own < 0.7 * rounded


def test_max_bytes_is_kept_and_spent_on_what_is_sensitive(tmp_path):
    dense = loadstone.load(structured(tmp_path))
    with torch.no_grad():  # The second layer now adds next to nothing.
        for layer in (dense.model.layers[1].mlp.down_proj, dense.model.layers[1].self_attn.o_proj):
            layer.weight.mul_(0.01)
    dense.save_pretrained(tmp_path)
    even = loadstone.load(tmp_path, quantize=calibrated(embeddings=True))
    limit = loadstone.report(even).weight_bytes
    model = loadstone.load(tmp_path, quantize=calibrated(max_bytes=limit))
    report = loadstone.report(model)
    assert 0.97 * limit < report.weight_bytes <= limit
    assert divergence(model, dense) < 0.8 * divergence(even, dense)
    assert report["model.layers.1.mlp.up_proj.weight"].encoding.startswith("int3")
    for layer in range(2):
        fused = {report[f"model.layers.{layer}.self_attn.{x}_proj.weight"].encoding for x in "qkv"}
        assert len(fused) == 1
