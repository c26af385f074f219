"""Adapters, merged and attached, against peft's own outputs."""

import json
import re
import runpy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import loadstone
from loadstone import CheckpointError, LoadstoneError, LoadstoneWarning, Lora, OptionError
from tests.models import TOKENS, edit_json, edit_weights, outputs, reference, saved
from tests.rounding import assert_close, dequantized

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

FILE = "adapter_model.safetensors"
ATTENTION = ["q_proj", "v_proj"]
TIED = {"tie_word_embeddings": True}
BIASED = {"attention_bias": True}
EMBEDDINGS = ["embed_tokens", "lm_head"]
CASES = {
    "plain": ("llama", {}, {"target_modules": "all-linear"}),
    "rslora": ("llama", {}, {"use_rslora": True}),
    "dora": ("llama", BIASED, {"use_dora": True}),
    "patterns": (
        "llama",
        {},
        {"rank_pattern": {"layers.1.self_attn.q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
    ),
    "one layer": ("llama", {}, {"layers_to_transform": [1]}),
    "conv1d": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "conv1d dora": ("gpt2", {}, {"target_modules": ["c_proj"], "use_dora": True}),
    "embedding": ("llama", {}, {"target_modules": EMBEDDINGS}),
    "embedding dora": ("llama", {}, {"target_modules": ["embed_tokens"], "use_dora": True}),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "all biases": ("llama", BIASED, {"bias": "all"}),
    "target biases": ("llama", BIASED, {"bias": "lora_only"}),
    "lora bias": ("llama", BIASED, {"lora_bias": True}),
    "tied head saved": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "tied both saved": ("llama", TIED, {"modules_to_save": [*EMBEDDINGS, "model.norm"]}),
    "linear saved": ("llama", {}, {"modules_to_save": ["down_proj"]}),
    "tokens": ("llama", TIED, {"trainable_token_indices": [14, 92]}),
    "t5": ("t5", {}, {"target_modules": ["q", "wo"]}),
    "whisper": ("whisper", {}, {}),
}


def trained(base, folder, config=None, seed=1, **options):
    """Save an adapter whose every value has moved, and return it on its base."""
    options = {"r": 4, "lora_alpha": 12, "target_modules": ATTENTION} | options
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, config or peft.LoraConfig(**options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.05)
    model.save_pretrained(folder)
    return model.eval()


def assert_same(model, expected):
    torch.testing.assert_close(outputs(model), outputs(expected), rtol=1e-4, atol=1e-4)


@pytest.fixture
def adapter(llama, tmp_path):
    return tmp_path / "adapter", trained(reference(llama), tmp_path / "adapter")


@pytest.mark.parametrize("case", CASES)
def test_merged_attached_and_converted_equal_peft(tmp_path, case):
    family, settings, options = CASES[case]
    base, folder = saved(tmp_path / "base", family, **settings), tmp_path / "adapter"
    expected = trained(reference(base), folder, **options)
    assert (outputs(expected) - outputs(reference(base))).abs().max() > 0.01

    merged = loadstone.load(base, lora=folder)
    assert type(merged) is type(expected.get_base_model())
    attached = loadstone.load(base, lora=folder, merge_lora=False)
    assert isinstance(attached, peft.PeftModel)
    loadstone.convert(base, tmp_path / "converted", lora=folder)
    loadstone.save(merged, tmp_path / "saved")
    merged.tie_weights()
    for model in (
        merged,
        attached,
        reference(tmp_path / "converted"),
        loadstone.load(tmp_path / "saved"),
    ):
        assert_same(model, expected)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": EMBEDDINGS}, {"target_modules": EMBEDDINGS}]
)
def test_added_tokens_also_after_save_and_reload(tmp_path, tied, options):
    base = saved(tmp_path / "base", tie_word_embeddings=tied)
    grown = reference(base)
    grown.resize_token_embeddings(131)
    expected = trained(grown, tmp_path / "adapter", **options)
    for merge in (True, False):
        model = loadstone.load(base, lora=tmp_path / "adapter", merge_lora=merge)
        assert_same(model, expected)
        loadstone.save(model, tmp_path / str(merge))
        assert_same(loadstone.load(tmp_path / str(merge)), expected)


@pytest.mark.parametrize("merge", [True, False])
def test_a_classifier_adapter_brings_its_class_and_its_labels(llama, tmp_path, merge):
    base = reference(llama, transformers.LlamaForSequenceClassification, num_labels=5)
    expected = trained(base, tmp_path / "adapter", task_type="SEQ_CLS")
    with pytest.warns(LoadstoneWarning, match="does not use.*lm_head"):
        assert_same(loadstone.load(tmp_path / "adapter", merge_lora=merge), expected)


@pytest.mark.parametrize("merge", [True, False])
@pytest.mark.parametrize("dora", [True, False])
def test_several_adapters_each_with_a_weight(llama, tmp_path, merge, dora):
    trained(reference(llama), tmp_path / "a")
    trained(
        reference(llama),
        tmp_path / "b",
        seed=2,
        target_modules=["q_proj", "up_proj"],
        use_dora=dora,
    )
    loras = [Lora(tmp_path / "a", weight=0.5), Lora(tmp_path / "b", weight=-2)]
    model = loadstone.load(llama, lora=loras, merge_lora=merge)
    edit_json(tmp_path / "a" / "adapter_config.json", lora_alpha=6)
    edit_json(tmp_path / "b" / "adapter_config.json", lora_alpha=-24)
    expected = peft.PeftModel.from_pretrained(reference(llama), tmp_path / "a", "a")
    expected.load_adapter(tmp_path / "b", "b")
    expected.base_model.set_adapter(["a", "b"])
    assert_same(model, expected.eval())
    assert not merge or not any("lora" in name for name, _ in model.named_parameters())


def test_an_adapter_as_the_source_in_a_subfolder_and_as_a_bin(llama, adapter):
    folder, expected = adapter
    assert_same(loadstone.load(folder), expected)
    torch.save(load_file(folder / FILE), folder / "adapter_model.bin")
    (folder / FILE).unlink()
    assert_same(loadstone.load(folder.parent, subfolder="adapter"), expected)
    assert_same(loadstone.load(llama, lora=Lora(folder.parent, subfolder="adapter")), expected)
    edit_json(folder / "adapter_config.json", base_model_name_or_path="./gone")
    with pytest.raises(CheckpointError, match="base of the adapter.*gone.*lora="):
        loadstone.load(folder)


def test_configs_from_other_peft_versions(llama, adapter):
    folder, expected = adapter
    path = folder / "adapter_config.json"
    old = {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "target_modules": ATTENTION}
    path.write_text(json.dumps(old | {"enable_lora": None, "merge_weights": True}), "utf-8-sig")
    assert_same(loadstone.load(llama, lora=folder), expected)
    path.write_text(json.dumps(old | {"novel_config": {}, "use_novel": False}))
    assert_same(loadstone.load(llama, lora=folder), expected)
    edit_json(path, use_novel=True)
    with pytest.warns(LoadstoneWarning, match="sets use_novel,"):
        loadstone.plan(llama, lora=folder)
    edit_json(path, peft_type="NOVEL")
    with pytest.raises(CheckpointError, match="peft_type 'NOVEL'"):
        loadstone.plan(llama, lora=folder)


A = "base_model.model.model.layers.1.self_attn.v_proj.lora_A.weight"


@pytest.mark.parametrize("merge", [None, False])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: {k.replace(".layers.", ".blocks."): v for k, v in t.items()},
            "match no.*blocks",
        ),
        (lambda t: t.update({A.replace("v_proj", "k_proj"): t[A] + 1}), "match no.*k_proj"),
        (lambda t: t.update({"extra": torch.ones(1)}), "match no.*extra"),
        (lambda t: t.pop(A), "lacks model.layers.1.self_attn.v_proj.lora_A"),
        (lambda t: {k: v for k, v in t.items() if ".1." not in k}, "lacks model.layers.1"),
        (lambda t: t.update({A: t[A][:2]}), r"v_proj.lora_A of shape \[2, 64\]"),
    ],
)
def test_every_tensor_is_used_or_named_before_reading(llama, adapter, merge, change, message):
    edit_weights(adapter[0], change, FILE)
    with pytest.raises(CheckpointError, match=message):
        loadstone.plan(llama, lora=adapter[0], merge_lora=merge)


def test_an_adapter_trained_without_the_head_finds_its_modules(llama, tmp_path):
    inner = trained(reference(llama, transformers.LlamaModel), tmp_path / "adapter")
    for merge in (True, False):
        model = loadstone.load(llama, lora=tmp_path / "adapter", merge_lora=merge)
        with torch.no_grad():
            torch.testing.assert_close(
                outputs(model), model.lm_head(outputs(inner)), rtol=1e-4, atol=1e-4
            )


def test_a_delta_is_merged_before_quantizing_and_shown_in_the_plan(llama, adapter):
    folder, expected = adapter
    model = loadstone.load(llama, lora=folder, quantize="int4")
    report, name = loadstone.report(model), "model.layers.0.self_attn.q_proj"
    assert {e.name for e in report.entries if "lora" in e.steps} == {
        f"model.layers.{i}.self_attn.{each}.weight" for i in (0, 1) for each in ATTENTION
    }
    rounded = dequantized(expected.merge_and_unload(), report).get_submodule(name).weight
    assert (model.get_submodule(name).weight == rounded).float().mean() > 0.99


def test_on_a_low_bit_base_an_adapter_stays_attached(llama, adapter, tmp_path):
    report = loadstone.convert(llama, tmp_path / "int4", quantize="int4")
    model = loadstone.load(tmp_path / "int4", lora=adapter[0])
    base = dequantized(reference(llama), report)
    with model.disable_adapter():
        assert_close(outputs(model), outputs(base))
    assert_close(outputs(model), outputs(peft.PeftModel.from_pretrained(base, adapter[0])))
    with pytest.raises(LoadstoneError, match="convert ADAPTER FOLDER --dequantize"):
        model.merge_adapter()
    with pytest.raises(OptionError, match="low-bit already"):
        loadstone.load(tmp_path / "int4", lora=adapter[0], merge_lora=True)


@pytest.mark.parametrize("dora", [True, False])
def test_a_convolution_in_a_plain_module(tmp_path, dora):
    def network():
        return torch.nn.Sequential(torch.nn.Conv2d(3, 5, 3))

    base, inputs = network(), torch.randn(1, 3, 6, 6)
    save_file(base.state_dict(), tmp_path / "model.safetensors")
    expected = trained(base, tmp_path / "adapter", target_modules=["0"], use_dora=dora)
    merged = loadstone.load_into(network(), tmp_path, lora=tmp_path / "adapter")
    torch.testing.assert_close(merged(inputs), expected(inputs))


@pytest.mark.hub
def test_the_example_teaches_an_int4_model_a_sentence(tmp_path, capsys):
    example = Path(__file__).parents[2] / "examples" / "qlora.py"
    runpy.run_path(str(example))["main"](str(tmp_path))
    output = capsys.readouterr().out
    losses = [float(loss) for loss in re.findall(r"'loss': '?([\d.]+)", output)]
    print(losses, output.splitlines()[-1])
    assert losses[-1] < losses[0] / 4
    assert "seven green" in output.splitlines()[-1]


def test_switching_adapters(llama, adapter, tmp_path):
    second = trained(reference(llama), tmp_path / "b", seed=2)
    model = loadstone.load(
        llama, lora=[adapter[0], Lora(tmp_path / "b", name="b")], merge_lora=False
    )
    assert not any(parameter.requires_grad for parameter in model.parameters())
    for name, expected in (("b", second), ("default", adapter[1])):
        model.set_adapter(name)
        assert_same(model, expected)


@pytest.mark.parametrize(
    "config",
    [
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
        peft.LoHaConfig(target_modules=ATTENTION),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["ia3", "loha", "prompt"],
)
def test_what_cannot_stream_attaches_and_refuses_to_merge(llama, tmp_path, config):
    expected = trained(reference(llama), tmp_path / "adapter", config)
    assert_same(loadstone.load(llama, lora=tmp_path / "adapter"), expected)
    with pytest.raises(OptionError, match="Cannot merge.*attach it"):
        loadstone.convert(llama, tmp_path / "merged", lora=tmp_path / "adapter")


def test_initialisers_that_read_the_base_give_pefts_values_or_are_refused(llama):
    dora = peft.LoraConfig(target_modules=ATTENTION, use_dora=True)
    state = torch.get_rng_state()
    model = loadstone.load(llama, lora=dora, quantize="int4", seed=0)
    assert torch.equal(state, torch.get_rng_state())
    expected = peft.get_peft_model(dequantized(reference(llama), loadstone.report(model)), dora)
    magnitudes = {n: p for n, p in model.named_parameters() if "magnitude" in n}
    assert len(magnitudes) == 4
    for name, parameter in magnitudes.items():
        torch.testing.assert_close(parameter, expected.get_parameter(name))
    pissa = peft.LoraConfig(target_modules=ATTENTION, init_lora_weights="pissa")
    with pytest.raises(OptionError, match="'pissa'.*dense"):
        loadstone.plan(llama, lora=pissa, quantize="int4")
    with pytest.raises(OptionError, match="cannot take the new adapter"):
        loadstone.plan(llama, lora=peft.LoraConfig(target_modules=["nothing"]))


@pytest.mark.parametrize("checkpointing", [True, False])
@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_qlora_gradients_equal_pefts_on_the_rounded_base(llama, tmp_path, scheme, checkpointing):
    trained(reference(llama), tmp_path / "adapter", modules_to_save=["layers.1.mlp.down_proj"])
    model = loadstone.load(llama, lora=Lora(tmp_path / "adapter", trainable=True), quantize=scheme)
    base = dequantized(reference(llama), loadstone.report(model))
    expected = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True)
    if checkpointing:
        model.gradient_checkpointing_enable()
    gradients = []
    for each in (model, expected):
        each.train()(TOKENS, labels=TOKENS).loss.backward()
        named = sorted((n, p) for n, p in each.named_parameters() if p.requires_grad)
        gradients.append(torch.cat([p.grad.flatten() for _, p in named]))
    assert_close(*gradients)


@pytest.mark.parametrize("prepared", [True, False])
def test_trainer_lowers_the_loss_and_plain_peft_loads_the_adapter(tmp_path, prepared):
    base = saved(tmp_path / "base", dtype=torch.bfloat16)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    if prepared:
        model = peft.prepare_model_for_kbit_training(loadstone.load(base, quantize="int4"))
        assert model.is_gradient_checkpointing
        model = peft.get_peft_model(model, config)
    else:
        model = loadstone.load(base, quantize="int4", lora=config)
    settings = {"max_steps": 8, "learning_rate": 1e-2, "logging_steps": 1, "save_steps": 4}
    arguments = transformers.TrainingArguments(tmp_path / "run", use_cpu=True, **settings)
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 8
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    assert losses[-1] < losses[0] - 0.5

    loadstone.save(model, tmp_path / "adapter")
    dense = dequantized(reference(base, dtype=torch.float32), loadstone.report(model))
    expected = peft.PeftModel.from_pretrained(dense, tmp_path / "adapter")
    assert_close(outputs(model.eval()).float(), outputs(expected))
    again = loadstone.load(tmp_path / "run" / "checkpoint-8", quantize="int4", merge_lora=False)
    assert_close(outputs(again).float(), outputs(expected))


def test_the_adapters_tokenizer_is_the_one_that_is_saved(llama, adapter, tmp_path):
    (llama / "tokenizer.json").write_text('{"of": "base"}')
    (adapter[0] / "tokenizer.json").write_text('{"of": "adapter"}')
    loadstone.convert(adapter[0], tmp_path / "merged")
    assert (tmp_path / "merged" / "tokenizer.json").read_text() == '{"of": "adapter"}'


def test_a_bad_adapter_option_is_refused(llama):
    with pytest.raises(OptionError, match="name must be"):
        Lora(llama, name="../up")
    with pytest.raises(OptionError, match="lora must be"):
        loadstone.plan(llama, lora=peft.LoraConfig)
