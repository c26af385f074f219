"""Adapters under other names, of other releases and on partly tied models, against peft."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import loadstone
from loadstone import CheckpointError
from tests.lora.cases import BASES, CONFIG, FILE, OLD_NAMES, assert_logits, respell, run, ways
from tests.lora.test_lora import assert_same, trained
from tests.models import edit_json, edit_weights, reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore:The config ties")

LAYERS = "model.language_model.layers"


def made(tmp_path, name):
    BASES[name].make(tmp_path / "base")
    return tmp_path / "base", tmp_path / "adapter"


@pytest.mark.parametrize(
    "case",
    [
        ("flan-t5", "on the head"),
        ("flan-t5", "tokens"),
        ("tied only in the config", "on the embedding"),
        ("vit", "full names"),
    ],
    ids=", ".join,
)
def test_some_cases_of_the_sweep(tmp_path, case):
    for _, step, expected in ways(*case, tmp_path):
        assert_logits(step(), expected)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(
            target_modules=f"{LAYERS}.*(q|v)_proj",
            exclude_modules=[f"{LAYERS}.0.self_attn.v_proj"],
            alpha_pattern={f"{LAYERS}.1.*": 3},
            modules_to_save=[f"{LAYERS}.0.mlp"],
            trainable_token_indices={"model.language_model.embed_tokens": [14]},
        ),
        peft.LoraConfig(target_modules=["q_proj"], layers_pattern=LAYERS, layers_to_transform=[0]),
        peft.LoraConfig(target_modules=[], target_parameters=[f"{LAYERS}.1.mlp.up_proj.weight"]),
        peft.IA3Config(
            target_modules=f"{LAYERS}.*(k|down)_proj", feedforward_modules=f"{LAYERS}.*down_proj"
        ),
    ],
    ids=["patterns", "layers", "parameters", "ia3"],
)
def test_old_names_in_every_field(tmp_path, config):
    base, folder = made(tmp_path, "llava")
    expected = run(trained(reference(base), folder, config)).detach()
    respell(folder, OLD_NAMES["llava"])
    assert_logits(loadstone.load(folder), expected)
    loadstone.save(loadstone.load(folder, merge_lora=False), tmp_path / "out")
    assert_logits(peft.PeftModel.from_pretrained(reference(base), tmp_path / "out"), expected)


def test_a_layer_that_is_missing_under_old_names_is_noticed(tmp_path):
    base, folder = made(tmp_path, "llava")
    trained(reference(base), folder, target_modules=f"{LAYERS}.*q_proj")
    respell(folder, OLD_NAMES["llava"])
    edit_weights(folder, lambda all: {k: v for k, v in all.items() if ".1." not in k}, FILE)
    with pytest.raises(CheckpointError, match=f"lacks {LAYERS}.1.self_attn.q_proj"):
        loadstone.plan(folder)


@pytest.mark.parametrize("merge", [True, False])
def test_an_adapter_of_the_text_model_leaves_the_tower_alone(tmp_path, merge):
    base, folder = made(tmp_path, "llava")
    whole = reference(base)
    text = transformers.LlamaForCausalLM(whole.config.text_config)
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    options = {"modules_to_save": ["norm", "lm_head"], "rank_pattern": {"^model.layers.0.*": 2}}
    expected = trained(text, folder, **options)
    assert_same(loadstone.load(base, lora=folder, merge_lora=merge), expected)


@pytest.mark.parametrize("merge", [True, False])
def test_wrappers_in_the_keys_and_in_the_config(llama, tmp_path, merge):
    folder, names = tmp_path / "adapter", ["model.layers.1.self_attn.q_proj"]
    options = {"alpha_pattern": {names[0]: 3}, "modules_to_save": ["model.layers.0.mlp"]}
    expected = trained(reference(llama), folder, target_modules=names, **options)
    respell(
        folder, {r"model\.layers\.(\d)": r"_orig_mod.model.layers.\1._checkpoint_wrapped_module"}
    )
    edit_weights(folder, lambda all: {f"module._orig_mod.{k}": v for k, v in all.items()}, FILE)
    assert_same(loadstone.load(folder, merge_lora=merge), expected)


@pytest.mark.parametrize("file", ["non_lora_trainables.bin", "non_lora_state_dict.safetensors"])
def test_other_trained_weights_beside_the_adapter(tmp_path, file):
    base, folder = made(tmp_path, "llava")
    model = trained(reference(base), folder, target_modules=["q_proj", "linear_1"])
    values = {
        name.replace(".model.multi", ".multi").replace(".base_layer", ""): parameter.data.mul_(2)
        for name, parameter in model.named_parameters()
        if "projector" in name and "lora" not in name
    }
    (torch.save if file.endswith(".bin") else save_file)(values, folder / file)
    torch.save({}, folder / "trainable_params.bin")
    attached, expected = loadstone.load(folder, merge_lora=False), run(model).detach()
    loadstone.save(attached, tmp_path / "out")
    in_peft = peft.PeftModel.from_pretrained(reference(base), tmp_path / "out")
    for each in (attached, loadstone.load(folder / FILE), in_peft):
        assert_logits(each, expected)
    torch.save({"mm_projector.0.weight": torch.ones(1)}, folder / "mm_projector.bin")
    with pytest.raises(CheckpointError, match="match no.*mm_projector.0.weight"):
        loadstone.plan(folder)


@pytest.mark.skipif(not hasattr(peft.LoraConfig(), "astra_config"), reason="an older peft")
def test_a_config_with_no_version_gets_pefts_correction(tmp_path):
    def network():
        torch.manual_seed(0)
        return torch.nn.TransformerEncoderLayer(8, 2, 8).eval()

    folder, inputs = tmp_path / "adapter", torch.randn(3, 8)
    save_file(network().state_dict(), tmp_path / "model.safetensors")
    trained(network(), folder, target_modules=["self_attn"])
    edit_json(folder / CONFIG, remove=["peft_version"])
    with pytest.warns(UserWarning, match="doubled"):
        model = loadstone.load_into(network(), tmp_path, lora=folder).eval()
    expected = peft.PeftModel.from_pretrained(network(), folder)(inputs)
    torch.testing.assert_close(model(inputs), expected)
    loadstone.save(model, tmp_path / "out")
    again = loadstone.load_into(network(), tmp_path, lora=tmp_path / "out").eval()
    torch.testing.assert_close(again(inputs), expected)


def test_an_oft_config_that_peft_refuses_is_refused(llama, tmp_path):
    trained(reference(llama), tmp_path / "a", peft.OFTConfig(target_modules=["q_proj"]))
    edit_json(tmp_path / "a" / CONFIG, remove=["oft_block_size"])
    with pytest.raises(CheckpointError, match="OFT has been updated"):
        loadstone.plan(tmp_path / "a")
