"""Merging into the weights that training saw, and adapters that are more than one delta each."""

import copy

import peft
import pytest
import torch

import loadstone
from loadstone import Lora, OptionError, Quantization
from loadstone.testing.comparisons import with_weights_of
from tests.lora.test_experts import moved
from tests.lora.test_lora import ATTENTION, TIED, assert_same, trained
from tests.models import outputs, reference, saved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def assert_same_weights(model, expected):
    assert type(model) is type(expected)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-6)


def qlora(source, original, folder, quantize, **targets):
    """Save a QLoRA adapter. Returns its model, and peft's merge into the dequantized base."""
    config = peft.LoraConfig(r=4, lora_alpha=12, **{"target_modules": ATTENTION} | targets)
    model = moved(loadstone.load(source, quantize=quantize, lora=config))
    loadstone.save(model, folder)
    dense = with_weights_of(loadstone.load(source, quantize=quantize), reference(original))
    return model, peft.PeftModel.from_pretrained(dense, folder).merge_and_unload()


@pytest.mark.parametrize(
    ("family", "stored", "quantize", "targets"),
    [
        ("mixtral", None, "int4", {"target_modules": "all-linear"}),
        ("llama", None, Quantization("nvfp4", skip="down_proj"), {"use_dora": True}),
        ("gpt2", None, Quantization("int8", embeddings=True), {"target_modules": ["c_attn"]}),
        ("mixtral", None, "bnb_nf4_double", {"target_modules": "all-linear"}),
        ("gpt2", None, "bnb_int8", {"target_modules": ["c_attn"]}),
        ("mixtral", "int4", None, {"target_modules": "all-linear"}),
        ("llama", Quantization("int4", group_size=16), "int4", {}),
    ],
)
def test_merging_into_the_weights_that_training_saw(tmp_path, family, stored, quantize, targets):
    source = original = saved(tmp_path / "base", family)
    if stored is not None:
        loadstone.convert(original, source := tmp_path / "low", quantize=stored)
    folder = tmp_path / "adapter"
    model, expected = qlora(source, original, folder, quantize, **targets)
    assert_same_weights(loadstone.load(source, lora=folder, dequantize=True), expected)
    loadstone.convert(folder, tmp_path / "merged", dequantize=True)
    assert_same_weights(reference(tmp_path / "merged"), expected)

    unloaded = copy.deepcopy(model).merge_and_unload()
    assert_same_weights(unloaded, expected)
    unloaded.save_pretrained(tmp_path / "unloaded")
    assert_same_weights(reference(tmp_path / "unloaded"), expected)


def test_the_original_weights_stay_the_default_of_a_merge(llama, tmp_path):
    qlora(llama, llama, tmp_path, "int4")
    expected = peft.PeftModel.from_pretrained(reference(llama), tmp_path).merge_and_unload()
    assert_same_weights(loadstone.load(tmp_path, merge_lora=True), expected)
    found = loadstone.compare(tmp_path, llama, text=[[5, 6, 7, 8]], tokens=4)
    expected.save_pretrained(tmp_path / "merged")
    same = loadstone.compare(tmp_path / "merged", llama, text=[[5, 6, 7, 8]], tokens=4)
    assert found.kl == pytest.approx(same.kl, rel=1e-3)


@pytest.mark.parametrize("live", [False, True])
def test_an_adapter_that_is_trained_on_such_a_merge_finds_it_again(llama, tmp_path, live):
    model, _ = qlora(llama, llama, tmp_path / "first", "int4")
    base = model.merge_and_unload() if live else loadstone.load(tmp_path / "first", dequantize=True)
    second = trained(base, tmp_path / "second", target_modules=["k_proj"])
    assert_same(loadstone.load(tmp_path / "second"), second)


def test_a_calibrated_base_must_be_given(llama, tmp_path):
    data = torch.randint(3, 128, (2, 32), generator=torch.Generator().manual_seed(0)).tolist()
    quantize = Quantization("int4", calibration=data, effort="quick", calibration_tokens=64)
    _, expected = qlora(llama, llama, tmp_path / "adapter", quantize)
    with pytest.raises(OptionError, match="calibrated base.*give its folder"):
        loadstone.plan(tmp_path / "adapter", dequantize=True)
    loadstone.convert(llama, tmp_path / "low", quantize=quantize)
    merged = loadstone.load(tmp_path / "low", lora=tmp_path / "adapter", dequantize=True)
    assert_same_weights(merged, expected)


@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["embed_tokens"]}, {"target_modules": ["embed_tokens"]}]
)
def test_ensure_weight_tying_merges_and_stays_tied(tmp_path, options):
    base, folder = saved(tmp_path / "base", **TIED), tmp_path / "adapter"
    expected = trained(reference(base), folder, ensure_weight_tying=True, **options)
    loadstone.convert(base, tmp_path / "merged", lora=folder)
    for model in (reference(tmp_path / "merged"), loadstone.load(folder)):
        assert_same(model, expected)
        assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"init_lora_weights": "pissa", "use_dora": True, "use_rslora": True}),
        ("llama", {"init_lora_weights": "olora", "rank_pattern": {"v_proj": 2}}),
        ("gpt2", {"init_lora_weights": "pissa", "target_modules": ["c_attn"]}),
        ("gpt2", {"init_lora_weights": "olora", "target_modules": ["c_attn"]}),
    ],
)
def test_an_adapter_that_rewrites_its_base_merges(tmp_path, family, options):
    base, folder = saved(tmp_path / "base", family), tmp_path / "adapter"
    expected = trained(reference(base), folder, **options)
    loadstone.convert(base, tmp_path / "merged", lora=folder)
    assert_same(reference(tmp_path / "merged"), expected)
    half = Lora(folder, weight=0.5)
    merged, attached = (loadstone.load(base, lora=half, merge_lora=each) for each in (True, False))
    assert_same(merged, attached)
    assert not torch.allclose(outputs(merged), outputs(expected), atol=1e-3)


def test_convert_refuses_an_initial_delta_that_was_random(llama, tmp_path):
    trained(reference(llama), tmp_path / "adapter", init_lora_weights="pissa_niter_2")
    with pytest.raises(OptionError, match="pissa_niter_2.*load can only attach it") as refusal:
        loadstone.convert(llama, tmp_path / "merged", lora=tmp_path / "adapter")
    assert "merge_lora" not in str(refusal.value)


def test_load_into_merges_into_the_same_weights_as_load(llama, tmp_path):
    _, expected = qlora(llama, llama, tmp_path, "int4")
    assert_same_weights(loadstone.load_into(reference(llama), tmp_path, dequantize=True), expected)


def test_a_matrix_that_was_low_bit_under_target_parameters_is_so_again(llama, tmp_path):
    base = loadstone.load(llama, quantize="nf4")
    expected = trained(base, tmp_path, target_modules=[], target_parameters=["up_proj.weight"])
    assert_same(loadstone.load(tmp_path), expected)
    assert_same(loadstone.load(tmp_path, dequantize=True), expected)


def test_a_merge_in_another_dtype_has_the_codes_of_training(llama, tmp_path):
    config = peft.LoraConfig(target_modules=ATTENTION)
    model = loadstone.load(llama, quantize="int4", dtype="bfloat16", lora=config)
    loadstone.save(model, tmp_path)
    merged = loadstone.load(tmp_path, dequantize=True, dtype="float32")
    name = "model.layers.0.mlp.up_proj"
    seen = model.get_base_model().get_submodule(name).weight.clone()
    assert torch.equal(merged.get_submodule(name).weight.bfloat16(), seen)
