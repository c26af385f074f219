"""Adapters on other layouts, sources and families, and those that are damaged."""

import copy
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from safetensors.torch import load_file

import loadstone
from loadstone import CheckpointError, Lora, OptionError, Quantization
from tests import llamas
from tests.builtin.loopback import files_of
from tests.builtin.test_hub import REPO, hub, models  # noqa: F401
from tests.lora.test_lora import ATTENTION, BIASED, FILE, TIED, assert_same, trained
from tests.models import edit_json, edit_weights, outputs, reference, saved
from tests.rounding import assert_close, dequantized

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CONFIG = "adapter_config.json"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def assert_all_ways(base, folder, expected):
    loadstone.convert(base, folder.parent / "converted", lora=folder)
    assert_same(reference(folder.parent / "converted"), expected)
    for merge in (True, False):
        assert_same(loadstone.load(base, lora=folder, merge_lora=merge), expected)


def without(text):
    return lambda tensors: {key: value for key, value in tensors.items() if text not in key}


@pytest.mark.filterwarnings("ignore:The config ties")
@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("target", ["shared", "embed_tokens", "lm_head"])
def test_a_delta_on_one_of_four_tied_modules(tmp_path, family, target):
    base = saved(tmp_path / "base", family)
    expected = trained(reference(base), tmp_path / "adapter", target_modules=[target])
    assert_all_ways(base, tmp_path / "adapter", expected)
    assert_same(loadstone.load(tmp_path / "converted"), expected)


@pytest.mark.parametrize(
    ("family", "size", "options"),
    [("bart", 131, {}), ("bart", 100, {}), ("llama", 131, {"trainable_token_indices": [14, 129]})],
)
def test_a_resized_tied_vocabulary(tmp_path, family, size, options):
    base = saved(tmp_path / "base", family, **TIED)
    resized = reference(base)
    resized.resize_token_embeddings(size)
    assert_all_ways(base, tmp_path / "adapter", trained(resized, tmp_path / "adapter", **options))


@pytest.mark.parametrize(
    ("indices", "merges"),
    [
        ({"lm_head": [14]}, False),
        ({"embed_tokens": [3], "lm_head": [14]}, False),
        ({"embed_tokens": [14], "lm_head": [14]}, True),
    ],
)
def test_tokens_trained_on_a_tied_head(tmp_path, indices, merges):
    base = saved(tmp_path / "base", **TIED)
    expected = trained(reference(base), tmp_path / "adapter", trainable_token_indices=indices)
    model = loadstone.load(base, lora=tmp_path / "adapter")
    assert_same(model, expected)
    assert isinstance(model, peft.PeftModel) != merges


@pytest.mark.parametrize("size", [128, 131])
def test_a_head_that_differs_from_the_embedding_it_is_tied_to(tmp_path, size):
    base = saved(tmp_path / "base")
    model = reference(base)
    model.resize_token_embeddings(size)
    model.config.tie_word_embeddings = True
    expected = trained(model, tmp_path / "adapter", trainable_token_indices=[14])
    edit_json(base / "config.json", **TIED)
    with pytest.warns(loadstone.LoadstoneWarning, match="Both are kept"):
        assert_same(loadstone.load(base, lora=tmp_path / "adapter"), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_merge_rounds_once(tmp_path, dtype):
    base, folder = saved(tmp_path / "base", dtype=dtype), tmp_path / "adapter"
    trained(reference(base), folder)
    edit_weights(folder, lambda tensors: {k: v.bfloat16() for k, v in tensors.items()}, FILE)
    wide = peft.PeftModel.from_pretrained(reference(base, dtype=torch.float32), folder)
    name = "model.layers.0.self_attn.q_proj.weight"
    expected = wide.merge_and_unload().get_parameter(name).to(dtype)
    merged = loadstone.load(folder).get_parameter(name)
    assert merged.dtype == dtype
    assert (merged == expected).float().mean() > 0.99


def test_two_adapters_cannot_train_one_token(llama, tmp_path):
    for seed in (1, 2):
        trained(reference(llama), tmp_path / str(seed), seed=seed, trainable_token_indices=[14])
    with pytest.raises(CheckpointError, match="Two adapters train the token 14"):
        loadstone.plan(llama, lora=[tmp_path / "1", tmp_path / "2"])


@pytest.mark.parametrize(
    ("options", "gone", "message"),
    [
        ({"bias": "all"}, "1.self_attn.k_proj.bias", "lacks model.layers.1.self_attn.k_proj.bias"),
        ({"bias": "lora_only"}, "q_proj.base_layer.bias", "lacks .*q_proj.bias"),
        ({"trainable_token_indices": [14]}, "tokens_delta", "lacks the rows of model.embed_tokens"),
    ],
)
def test_what_the_config_calls_for_must_be_there(tmp_path, options, gone, message):
    base = saved(tmp_path / "base", **BIASED)
    trained(reference(base), tmp_path / "adapter", **options)
    edit_weights(tmp_path / "adapter", without(gone), FILE)
    with pytest.raises(CheckpointError, match=message):
        loadstone.plan(base, lora=tmp_path / "adapter")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_rslora", "false"),
        ("lora_alpha", float("nan")),
        ("r", "4"),
        ("alpha_pattern", {"q_proj": "x"}),
        ("trainable_token_indices", 3),
    ],
)
def test_a_config_value_of_the_wrong_kind_is_named(llama, tmp_path, key, value):
    trained(reference(llama), tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / CONFIG, **{key: value})
    with pytest.raises(CheckpointError, match=f"not valid: {key} is"):
        loadstone.plan(llama, lora=tmp_path / "adapter")


def test_a_classifier_with_trained_biases_and_old_names(tmp_path):
    def old_names(tensors):
        return {
            key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
            for key, value in tensors.items()
        }

    base = saved(tmp_path / "base", "bert", model_class="BertForSequenceClassification")
    options = {"task_type": "SEQ_CLS", "target_modules": ["query"]}
    folder = tmp_path / "a" / "adapter"
    expected = trained(reference(base), folder, modules_to_save=["LayerNorm"], **options)
    edit_weights(folder, old_names, FILE)
    assert_all_ways(base, folder, expected)
    folder = tmp_path / "b" / "adapter"
    expected = trained(reference(base), folder, modules_to_save=["pooler"], bias="all", **options)
    assert_all_ways(base, folder, expected)


def test_adapters_attach_to_experts_that_are_kept_dense(tmp_path):
    base, folder = saved(tmp_path / "base", "mixtral"), tmp_path / "adapter"
    assert_same(trained(reference(base), folder, target_parameters=EXPERTS), loadstone.load(folder))
    quantize = Quantization("int4", skip="*.experts")
    model = loadstone.load(folder, quantize=quantize, merge_lora=False)
    rounded = dequantized(reference(base), loadstone.report(model))
    assert_close(outputs(model), outputs(peft.PeftModel.from_pretrained(rounded, folder)))


def test_an_adapter_with_a_delta_for_each_expert(tmp_path):
    base, folder = saved(tmp_path / "base", "mixtral"), tmp_path / "adapter"
    trained(reference(base), folder)
    merged, deltas = saved(tmp_path / "merged", "mixtral"), {}
    weights = load_file(base / "model.safetensors")
    for name, weight in weights.items():
        if ".experts." in name:
            down, up = torch.randn(4, weight.shape[1]) / 9, torch.randn(len(weight), 4) / 9
            key = "base_model.model." + name.removesuffix("weight")
            deltas |= {key + "lora_A.weight": down, key + "lora_B.weight": up}
            weights[name] = weight + 3 * up @ down
    edit_weights(merged, lambda _: {name: weight.clone() for name, weight in weights.items()})
    expected = peft.PeftModel.from_pretrained(reference(merged), folder)
    edit_weights(folder, lambda tensors: tensors | deltas, FILE)
    edit_json(folder / CONFIG, target_modules=[*ATTENTION, "w1", "w2", "w3"])
    assert_same(loadstone.load(folder), expected)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])),
        ("llama", peft.AdaLoraConfig(target_modules=ATTENTION, total_step=9)),
        ("llama", peft.LoraConfig(target_modules=ATTENTION, target_parameters=["up_proj.weight"])),
        ("gpt2", peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, use_dora=True)),
    ],
    ids=["ia3", "adalora", "parameters", "conv1d"],
)
def test_attaching_to_a_low_bit_base(tmp_path, family, config):
    base, folder = saved(tmp_path / "base", family), tmp_path / "adapter"
    trained(reference(base), folder, config)
    model = loadstone.load(folder, quantize="int4", merge_lora=False)
    assert model.is_loaded_in_8bit
    rounded = dequantized(reference(base), loadstone.report(model))
    expected = peft.PeftModel.from_pretrained(rounded, folder)
    assert_close(outputs(model), outputs(expected))
    assert_close(outputs(copy.deepcopy(model)), outputs(expected))


def test_a_prompt_brings_its_labels_and_no_stray_tensor(tmp_path):
    base = saved(tmp_path / "base", "bert", model_class="BertForSequenceClassification")
    model = reference(base, num_labels=3, ignore_mismatched_sizes=True)
    config = peft.PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=2)
    expected = trained(model, tmp_path / "adapter", config)
    assert_same(loadstone.load(tmp_path / "adapter"), expected)
    edit_weights(tmp_path / "adapter", lambda t: t | {"extra": torch.ones(1)}, FILE)
    with pytest.raises(CheckpointError, match="extra of the adapter"):
        loadstone.load(tmp_path / "adapter")


def test_a_weighted_adapter_is_saved_as_it_computes_under_any_name(llama, tmp_path):
    trained(reference(llama), tmp_path / "adapter", alpha_pattern={"v_proj": 3})
    lora = Lora(tmp_path / "adapter", weight=0.5, name="model")
    model = loadstone.load(llama, lora=lora, merge_lora=False)
    assert_same(model, loadstone.load(llama, lora=lora))
    loadstone.save(model, tmp_path / "out")
    assert_same(model, peft.PeftModel.from_pretrained(reference(llama), tmp_path / "out" / "model"))


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa", "use_rslora": True},
        {"init_lora_weights": "pissa", "use_dora": True, "alpha_pattern": {"v_proj": 3}},
        {"init_lora_weights": "olora", "rank_pattern": {"v_proj": 2}},
    ],
)
def test_an_adapter_that_rewrites_its_base_leaves_it_for_others(llama, tmp_path, options):
    expected = {
        "plain": trained(reference(llama), tmp_path / "plain"),
        "first": trained(reference(llama), tmp_path / "first", seed=2, **options),
        "second": trained(reference(llama), tmp_path / "second", seed=3, init_lora_weights="pissa"),
    }
    model = loadstone.load(llama, lora=[Lora(tmp_path / name, name=name) for name in expected])
    for name, alone in expected.items():
        model.set_adapter(name)
        assert_same(model, alone)
    loadstone.save(model, tmp_path / "out")
    again = peft.PeftModel.from_pretrained(reference(llama), tmp_path / "out" / "first")
    assert_same(again, expected["first"])


def test_pissa_takes_a_weight_and_trains_only_alone(llama, tmp_path):
    folder = tmp_path / "adapter"
    trained(reference(llama), folder, init_lora_weights="pissa")
    assert_same(loadstone.load(llama, lora=Lora(folder, weight=0)), reference(llama))
    new = peft.LoraConfig(target_modules=ATTENTION, init_lora_weights="pissa")
    for lora in ([Lora(folder, trainable=True), peft.LoraConfig()], [folder, new]):
        with pytest.raises(OptionError, match="rewrites the base.*Train it alone"):
            loadstone.plan(llama, lora=lora)


@pytest.mark.parametrize("layout", ["meta", "fms"])
def test_a_base_in_another_layout_split_over_ranks(tmp_path, layout):
    fms = llamas.fms_llama(fused_weights=layout == "fms")
    base, config = tmp_path / "base", llamas.hf_config()
    if layout == "meta":
        llamas.meta_folder(base, fms, ranks=2)
    for rank in range(2) if layout == "fms" else ():
        llamas.write(base / f"rank_{rank:02}.pth", llamas.rank_of(fms.state_dict(), rank, 2))
    plain = loadstone.load(base, config=config)
    llamas.assert_same_logits(plain, fms)
    plain.save_pretrained(tmp_path / "hf")
    options = {"target_modules": "all-linear", "use_dora": True}
    expected = trained(reference(tmp_path / "hf"), tmp_path / "adapter", **options)
    for merge in (True, False):
        model = loadstone.load(base, config=config, lora=tmp_path / "adapter", merge_lora=merge)
        assert_same(model, expected)


def test_an_adapter_on_the_hub_is_planned_without_a_download(hub, models, tmp_path):  # noqa: F811
    expected = trained(reference(models.one.folder), tmp_path / "adapter")
    edit_json(tmp_path / "adapter" / CONFIG, base_model_name_or_path=REPO)
    hub.publish("org/adapter", files_of(tmp_path / "adapter"))
    loadstone.plan("org/adapter")
    assert hub.downloads() == []
    assert_same(loadstone.load("org/adapter"), expected)
    assert_same(loadstone.load(REPO, lora="org/adapter", local_files_only=True), expected)
    assert hub.downloads() == [FILE, "model.safetensors"]


def test_the_convert_command_takes_an_adapter(llama, tmp_path):
    expected = trained(reference(llama), tmp_path / "adapter")
    arguments = ["convert", llama, tmp_path / "out", "--lora", tmp_path / "adapter"]
    subprocess.run([sys.executable, "-m", "loadstone", *arguments], check=True)
    assert_same(reference(tmp_path / "out"), expected)


def test_loads_in_threads_equal_loads_in_turn(llama, tmp_path):
    expected = trained(reference(llama), tmp_path / "adapter")
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        jobs = [
            pool.submit(loadstone.load, tmp_path / "adapter", merge_lora=merge)
            for merge in (True, False) * 2
        ]
    for job in jobs:
        assert_same(job.result(), expected)
    assert warnings.filters == filters


def test_planning_copies_no_buffer(tmp_path):
    class Uncopyable(torch.Tensor):
        def __deepcopy__(self, memo):
            raise AssertionError("A buffer was copied.")

    def network():
        return torch.nn.Sequential(torch.nn.Linear(3, 5))

    base, module, inputs = network(), network(), torch.randn(2, 3)
    llamas.write(tmp_path / "model.safetensors", base.state_dict())
    expected = trained(base, tmp_path / "adapter", target_modules=["0"])
    module.register_buffer("table", torch.ones(3).as_subclass(Uncopyable), persistent=False)
    merged = loadstone.load_into(module, tmp_path, lora=tmp_path / "adapter")
    torch.testing.assert_close(merged(inputs), expected(inputs))
