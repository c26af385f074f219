"""Forms that older tools wrote, made by editing the checkpoints of the present ones."""

import json

import pytest
import torch
from safetensors.torch import load_file

import loadstone
from loadstone import CheckpointError, LoadstoneWarning
from tests.models import assert_identical, edit_json, reference
from tests.quantized.editing import assert_decodes_as, edited
from tests.quantized.expected import CHECKPOINTS, as_mixtral_was_published

pytestmark = pytest.mark.filterwarnings("error::loadstone.LoadstoneWarning")

DOWN = "model.layers.0.mlp.down_proj"


def load(folder, **options):
    return loadstone.load(folder, dtype="float32", device="cpu", **options)


def add_zero_biases(tensors):
    for name in [name for name in tensors if name.endswith(".scales")]:
        tensors[name.replace(".scales", ".bias")] = torch.zeros_like(tensors[name][0])


@pytest.mark.parametrize(
    ("name", "file", "contents"),
    [
        ("gptq-4-act-order", "quantize_config.json", {"bits": 4, "group_size": 32}),
        ("awq-gemm", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
        ("awq-gemm", "quantize_config.json", {"bits": 4, "group_size": 32, "quant_method": "awq"}),
    ],
)
def test_a_config_in_a_file_of_its_own(tmp_path, name, file, contents):
    folder = edited(name, tmp_path)
    edit_json(folder / "config.json", remove=["quantization_config"])
    (folder / file).write_text(json.dumps(contents))
    assert_decodes_as(load(folder), name)


def test_configs_that_were_left_beside_dense_weights_are_ignored(llama):
    for file in ("quantize_config.json", "quant_config.json"):
        (llama / file).write_text(json.dumps({"bits": 4, "group_size": 32}))
    edit_json(llama / "config.json", quantization={"bits": 4, "group_size": 32})
    assert_identical(load(llama), reference(llama))


@pytest.mark.parametrize("name", ["bnb-nf4", "bnb-int8"])
def test_a_bitsandbytes_config_that_names_no_method(tmp_path, name):
    assert_decodes_as(load(edited(name, tmp_path, quant_method=None)), name)


def test_dynamic_keeps_its_order_after_transformers_has_sorted_the_config(tmp_path):
    path = edited("gptq-dynamic", tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert_decodes_as(load(path.parent), "gptq-dynamic")


def test_the_checkpoints_have_zero_points_that_borrow():
    """Without them, adding one to each field would pass for adding to the word."""
    stored = load_file(CHECKPOINTS / "gptq-4-asym-v2" / "model.safetensors")
    assert (stored["model.layers.0.self_attn.v_proj.qzeros"] & 15 == 0).any()


@pytest.mark.parametrize("change", [lambda t, k: t.pop(k), lambda t, k: t[k].zero_()])
def test_an_absent_or_zero_g_idx_means_groups_in_order(tmp_path, change):
    folder = edited("gptq-4", tmp_path, lambda tensors: change(tensors, f"{DOWN}.g_idx"))
    assert_decodes_as(load(folder), "gptq-4")


def test_g_idx_counts_although_the_config_denies_act_order(tmp_path):
    folder = edited("gptq-4-act-order", tmp_path, desc_act=False)
    assert_decodes_as(load(folder), "gptq-4-act-order")


def test_zero_points_count_although_the_config_says_symmetric(tmp_path):
    assert_decodes_as(load(edited("gptq-4-asym", tmp_path, sym=True)), "gptq-4-asym")


@pytest.mark.parametrize("dequantize", [False, True])
def test_one_zero_point_that_is_not_symmetric_stops_the_load(tmp_path, dequantize):
    name = "model.layers.0.self_attn.v_proj.qzeros"
    folder = edited("gptq-4", tmp_path, lambda tensors: tensors[name][-1, -1].sub_(1))
    with pytest.raises(CheckpointError, match=f"{name} holds zero points other than 8"):
        load(folder, dequantize=dequantize)


def test_zero_biases_of_layers_that_have_none_are_dropped(tmp_path):
    assert_decodes_as(load(edited("gptq-4", tmp_path, add_zero_biases)), "gptq-4")


def test_a_spare_bias_that_is_not_zero_is_reported(tmp_path):
    def change(tensors):
        add_zero_biases(tensors)
        tensors[f"{DOWN}.bias"][5] = 1

    with pytest.warns(LoadstoneWarning, match=rf"does not use these .*: {DOWN}.bias\.$"):
        load(edited("gptq-4", tmp_path, change))


def test_experts_under_mixtrals_own_names_stay_packed(tmp_path):
    def change(tensors):
        add_zero_biases(tensors)
        return {as_mixtral_was_published(name): tensor for name, tensor in tensors.items()}

    model = load(edited("gptq-experts", tmp_path, change))
    assert_decodes_as(model, "gptq-experts")
    experts = [entry for entry in loadstone.report(model).entries if ".experts." in entry.name]
    assert [entry.encoding for entry in experts] == ["int4/g32"] * 2


def test_gpt2_without_the_prefix_in_its_names(tmp_path):
    def change(tensors):
        return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}

    assert_decodes_as(load(edited("gptq-gpt2", tmp_path, change)), "gptq-gpt2")


def test_auto_round_patterns_apply_to_layers_that_are_not_listed(tmp_path):
    extra = {"self_attn.q_proj": {"bits": 8}, ".*mlp.*": {"bits": 2, "group_size": 64}}
    folder = edited("auto-round-layers", tmp_path, extra_config=extra)
    assert_decodes_as(load(folder), "auto-round-layers")


def test_activation_scales_of_one_are_dropped(tmp_path):
    ones = {"model.layers.0.mlp.act.scales": torch.ones(128)}
    assert_decodes_as(load(edited("awq-gemm", tmp_path, lambda t: t | ones)), "awq-gemm")


def test_gptq_and_mlx_plans_say_that_activations_stay_in_higher_precision(tmp_path):
    mlx = edited("mlx-modes", tmp_path)
    edit_json(mlx / "config.json", quantize_activations=True)
    for folder in (mlx, edited("gptq-4", tmp_path, activation={"format": "fp8"})):
        assert "higher precision" in loadstone.plan(folder).notes[0]
