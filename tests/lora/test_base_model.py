"""A saved adapter reopens on the base that it was trained on, however it was saved."""

import copy
import gc
import json
import pickle
import shutil
import weakref

import peft
import pytest
import torch
import transformers

import loadstone
from loadstone import CheckpointError, LoadstoneWarning, Lora, OptionError
from tests.builtin.loopback import Reply, Server, bypass_proxies, file_reply, files_of
from tests.builtin.test_hub import REPO, hub, models  # noqa: F401
from tests.lora.cases import CONFIG, FILE
from tests.lora.test_lora import ATTENTION, assert_same, trained
from tests.models import edit_json, edit_weights, outputs, reference, saved
from tests.rounding import assert_close
from tests.sweep.shrink import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

EPSILON = {"rms_norm_eps": 0.1}
CLASSIFIER = "AutoModelForSequenceClassification"


def new(**options):
    return peft.LoraConfig(**{"target_modules": ATTENTION, "init_lora_weights": False} | options)


def by_peft(model, folder):
    model.save_pretrained(folder)


def edit_record(folder, **fields):
    mapping = json.loads((folder / CONFIG).read_text())["auto_mapping"]
    mapping["loadstone"]["base"] |= fields
    edit_json(folder / CONFIG, auto_mapping=mapping)


@pytest.mark.parametrize(("save", "whole"), [(loadstone.save, True), (by_peft, False)])
def test_a_config_of_its_own_is_recorded_and_peft_warns_of_it(llama, tmp_path, save, whole):
    config = transformers.AutoConfig.from_pretrained(llama, **EPSILON) if whole else EPSILON
    model = peft.get_peft_model(loadstone.load(llama, config=config), new())
    save(model, tmp_path / "out")
    with pytest.warns(UserWarning, match="only_loadstone_rebuilds_the_base"):
        expected = peft.PeftModel.from_pretrained(reference(llama, **EPSILON), tmp_path / "out")
    assert_same(loadstone.load(tmp_path / "out"), expected)
    assert_same(loadstone.load(llama, lora=tmp_path / "out"), expected)
    with pytest.warns(LoadstoneWarning, match="was trained on .* with .*config"):
        loadstone.plan(shutil.copytree(llama, tmp_path / "copy"), lora=tmp_path / "out")


@pytest.mark.filterwarnings("error:Unexpected keyword")
def test_peft_finds_the_commit_too_after_the_branch_has_moved(hub, models, tmp_path):  # noqa: F811
    model = loadstone.load(REPO, lora=new(task_type="CAUSAL_LM"))
    hub.publish(REPO, models.other.files)
    loadstone.save(model, tmp_path / "out")
    assert_same(loadstone.load(tmp_path / "out"), model)
    assert_same(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"), model)


def test_a_subfolder_of_a_repository(hub, models, tmp_path):  # noqa: F811
    hub.publish(REPO, models.one.files | files_of(models.other.folder, "inner/"))
    model = loadstone.load(REPO, subfolder="inner", lora=new())
    loadstone.save(model, tmp_path / "out")
    assert_same(loadstone.load(tmp_path / "out"), model)


def test_a_relative_base_is_found_from_another_folder(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(llama.parent)
    model = loadstone.load(llama.name, lora=new())
    monkeypatch.chdir(saved(tmp_path / "elsewhere" / llama.name, seed=1).parent)
    loadstone.save(model, "out")
    assert_same(loadstone.load("out"), model)


def test_a_chain_of_merged_adapters(llama, tmp_path):
    """DoRA's norms tell merging in turn from merging together."""
    trained(reference(llama), tmp_path / "0", modules_to_save=["model.norm"])
    model = loadstone.load(llama, lora=Lora(tmp_path / "0", weight=0.5))
    for step, save in (("1", loadstone.save), ("2", by_peft)):
        expected = peft.get_peft_model(model, new(use_dora=True, modules_to_save=["model.norm"]))
        with torch.no_grad():
            for parameter in filter(lambda each: each.requires_grad, expected.parameters()):
                parameter.mul_(1.2)
        save(expected, tmp_path / step)
        model = loadstone.load(tmp_path / step)
        assert_same(model, expected)
    assert_same(loadstone.load(llama, lora=tmp_path / "2", merge_lora=False), expected)
    with pytest.raises(OptionError, match="merged into the base.*another folder"):
        loadstone.save(expected, tmp_path / "0")
    trained(reference(llama), tmp_path / "0", seed=2, modules_to_save=["model.norm"])
    with pytest.raises(CheckpointError, match="Another adapter has been saved there"):
        loadstone.load(tmp_path / "2")


@pytest.mark.filterwarnings("ignore::loadstone.LoadstoneWarning")
@pytest.mark.parametrize(
    ("save", "quantize", "targets"),
    [(loadstone.save, "int8", ["query"]), (by_peft, None, ["query", "dense"])],
)
def test_an_initialised_pooler_travels_with_the_adapter(tmp_path, save, quantize, targets):
    base, out = saved(tmp_path / "base", "bert"), tmp_path / "out"
    model = loadstone.load(
        base, model_class=CLASSIFIER, config={"num_labels": 3}, quantize=quantize
    )
    model.config.id2label = {0: "no", 1: "maybe", 2: "yes"}
    model = peft.get_peft_model(model, new(target_modules=targets, task_type="SEQ_CLS")).eval()
    save(model, out)
    again = loadstone.load(out, merge_lora=False)
    assert again.config.id2label == model.config.id2label
    save(again, tmp_path / "again")
    in_peft = peft.AutoPeftModelForSequenceClassification.from_pretrained(out, num_labels=3)
    for each in (again, loadstone.load(tmp_path / "again"), *[in_peft][: not quantize]):
        assert_close(outputs(each), outputs(model))
    edit_weights(
        out, lambda all: {k: v for k, v in all.items() if "bias" not in k or "cl" in k}, FILE
    )
    with pytest.raises(CheckpointError, match="lacks bert.pooler.dense.bias, which had other"):
        loadstone.plan(out)


def test_weights_that_were_unfrozen_or_resized_are_saved(llama, tmp_path):
    model = loadstone.load(llama / "model.safetensors")
    model.resize_token_embeddings(131)
    model = peft.get_peft_model(model, new())
    model.get_base_model().model.norm.weight.requires_grad_().data.mul_(2)
    loadstone.save(model, tmp_path / "out")
    assert_same(loadstone.load(tmp_path / "out"), model)


def test_the_rounded_base_comes_back_unless_a_merge_is_asked_for(llama, tmp_path):
    model = loadstone.load(llama, lora=new(), quantize="int4", dtype="bf16")
    loadstone.save(model, tmp_path / "out")
    assert torch.equal(outputs(loadstone.load(tmp_path / "out")), outputs(model))
    expected = peft.PeftModel.from_pretrained(reference(llama), tmp_path / "out")
    assert_same(loadstone.load(tmp_path / "out", merge_lora=True), expected)
    assert_same(loadstone.load(llama, lora=tmp_path / "out"), expected)


class Doubled(transformers.LlamaForCausalLM):
    def forward(self, **inputs):
        return (2 * super().forward(**inputs).logits,)


def test_the_class_is_recorded_and_never_imported(llama, tmp_path):
    with pytest.warns(LoadstoneWarning, match="does not use"):
        model = loadstone.load(llama, model_class="AutoModel", lora=new())
    loadstone.save(model, tmp_path / "bare")
    with pytest.warns(LoadstoneWarning, match="does not use"):
        assert_same(loadstone.load(tmp_path / "bare"), model)
    model = loadstone.load(llama, model_class=Doubled, lora=new())
    loadstone.save(model, tmp_path / "own")
    with pytest.raises(OptionError, match="trained on a Doubled.*model_class="):
        loadstone.load(tmp_path / "own")
    assert_same(loadstone.load(tmp_path / "own", model_class=Doubled), model)


def test_a_record_is_only_data(llama, tmp_path):
    model, out = loadstone.load(llama, lora=new()), tmp_path / "out"
    loadstone.save(model, out)
    code = {"attn_implementation": "org/kernel", "auto_map": {"AutoConfig": "x.Y"}}
    edit_record(out, config=code, model_kwargs=code, model_class="pipeline")
    assert_same(loadstone.load(out), model)
    edit_record(out, merged=[[{"source": str(out)}]])
    assert_same(loadstone.load(out), model)
    edit_record(out, trust_remote_code=True)
    with pytest.raises(CheckpointError, match="damaged.*trust_remote_code"):
        loadstone.load(out)
    edit_json(out / CONFIG, auto_mapping=None, base_model_name_or_path=str(out))
    with pytest.raises(CheckpointError, match="Cannot open the base"):
        loadstone.load(out)


def test_no_secret_is_saved(llama, tmp_path, monkeypatch):
    files = files_of(llama, "/base/")
    bypass_proxies(monkeypatch)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def answer(request):
        return file_reply(request, files[request.path]) if request.path in files else Reply(404)

    with Server(answer) as server:
        url = server.url.replace("://", "://user:hunter2@")
        model = loadstone.load(f"{url}/base", config=f"{url}/base", token="hunter2")
        model = peft.get_peft_model(model, new())
        loadstone.save(model, tmp_path / "out")
        assert_same(loadstone.load(tmp_path / "out"), model)
    assert not any(b"hunter2" in data for data in files_of(tmp_path / "out").values())


def test_copies_keep_the_record_and_nothing_keeps_the_model_alive(llama, tmp_path):
    model = loadstone.load(llama, config=EPSILON, lora=new())
    for index, twin in enumerate([copy.deepcopy(model), pickle.loads(pickle.dumps(model))]):
        twin.set_adapter("default")
        twin.save_pretrained(tmp_path / str(index))
        assert_same(loadstone.load(tmp_path / str(index)), model)
    config, alive = model.peft_config["default"], weakref.ref(model.get_base_model())
    del model
    gc.collect()
    assert alive() is None
    other = peft.get_peft_model(reference(saved(tmp_path / "other", seed=1)), config)
    other.save_pretrained(tmp_path / "out")
    assert_same(loadstone.load(tmp_path / "out"), other)


def test_a_base_that_was_replaced_is_noticed(llama, tmp_path):
    loadstone.save(loadstone.load(llama, lora=new()), tmp_path / "a")
    loadstone.save(loadstone.load(tmp_path / "a"), llama)
    with pytest.raises(CheckpointError, match="not the model .* may have the adapter merged in"):
        loadstone.load(tmp_path / "a")
    with pytest.warns(LoadstoneWarning, match="not the model"):
        loadstone.load(llama, lora=tmp_path / "a")


@pytest.mark.parametrize("dtype", ["auto", "bf16"])
def test_the_merged_folder_can_be_named_as_the_base(llama, tmp_path, dtype):
    loadstone.save(loadstone.load(llama, lora=new()), tmp_path / "a")
    loadstone.convert(tmp_path / "a", tmp_path / "merged", dtype=dtype)
    model = peft.get_peft_model(loadstone.load(tmp_path / "a"), new())
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "merged")
    loadstone.save(model, tmp_path / "b")
    assert_close(outputs(loadstone.load(tmp_path / "b")), outputs(model))


def test_peft_saving_over_the_adapter_beneath_loses_neither(llama, tmp_path):
    loadstone.save(loadstone.load(llama, lora=new()), out := tmp_path / "out")
    model = peft.get_peft_model(loadstone.load(out), new())
    for folder in (out / "checkpoint-1", out, out):
        model.save_pretrained(folder)
    for folder in (out / "checkpoint-1", out):
        assert_same(loadstone.load(folder), model)


@pytest.mark.parametrize("save", [loadstone.save, by_peft])
def test_changes_to_the_base_in_memory_travel_with_the_adapter(llama, tmp_path, save):
    base = loadstone.load(llama, lora=new()).merge_and_unload()
    base.model.norm.weight.data.mul_(2)
    save(model := peft.get_peft_model(base, new()), tmp_path / "out")
    assert_same(loadstone.load(tmp_path / "out"), model)
    assert_same(peft.PeftModel.from_pretrained(reference(llama), tmp_path / "out"), model)


@pytest.mark.parametrize("init", [False, "pissa"])
def test_casts_and_pefts_own_changes_to_the_base_do_not(llama, tmp_path, init):
    model = peft.get_peft_model(loadstone.load(llama), new(init_lora_weights=init)).bfloat16()
    model.merge_adapter()
    model.unmerge_adapter()
    model.save_pretrained(tmp_path / "out")
    assert all("lora_" in name for name in loadstone.open_checkpoint(tmp_path / "out" / FILE))


def test_a_refused_fill_leaves_the_record(llama, tmp_path):
    model = loadstone.load(llama)
    with pytest.raises(CheckpointError, match="does not fit"):
        loadstone.load_into(model, saved(tmp_path / "other", intermediate_size=32))
    loadstone.save(model := peft.get_peft_model(model, new()), tmp_path / "out")
    assert_same(loadstone.load(tmp_path / "out"), model)


def test_a_project_can_be_moved(tmp_path, monkeypatch):
    monkeypatch.chdir(saved(tmp_path / "here" / "base").parent)
    loadstone.save(loadstone.load("base", lora=new()), "first")
    loadstone.save(model := peft.get_peft_model(loadstone.load("first"), new()), "second")
    monkeypatch.chdir(tmp_path)
    monkeypatch.chdir(shutil.move(tmp_path / "here", tmp_path / "there"))
    assert_same(loadstone.load("second"), model)


def test_adapters_that_share_a_config_keep_their_selection(llama, tmp_path):
    model = peft.get_peft_model(loadstone.load(llama), config := new())
    model.add_adapter("two", config)
    model.set_adapter("two")
    model.save_pretrained(tmp_path / "out")
    assert_same(loadstone.load(tmp_path / "out"), model)
    with pytest.raises(OptionError, match="holds an adapter named 'default'"):
        loadstone.save(peft.get_peft_model(loadstone.load(llama), new(), "v2"), tmp_path / "out")


@pytest.mark.filterwarnings("ignore::loadstone.LoadstoneWarning")
def test_labels_are_recorded_whole(llama, tmp_path):
    labels = {0: "http://example.org/kinds#Person", 1: "http://example.org/kinds#Place"}
    options = {"model_class": CLASSIFIER, "config": {"id2label": labels}}
    loadstone.save(
        loadstone.load(llama, lora=new(task_type="SEQ_CLS"), **options), tmp_path / "out"
    )
    assert loadstone.load(tmp_path / "out").config.id2label == labels


def test_a_model_of_sound_takes_an_adapter(tmp_path):
    tiny_model(transformers.Wav2Vec2ForCTC).save_pretrained(tmp_path / "base")
    model, sound = (
        loadstone.load(tmp_path / "base", lora=new(target_modules=["q_proj"])),
        torch.randn(1, 900),
    )
    loadstone.save(model, tmp_path / "out")
    torch.testing.assert_close(loadstone.load(tmp_path / "out")(sound).logits, model(sound).logits)


def test_a_method_whose_layers_share_a_parameter(llama, tmp_path):
    config = peft.VBLoRAConfig(target_modules=ATTENTION, vector_length=8)
    (model := peft.get_peft_model(reference(llama), config).eval()).save_pretrained(
        tmp_path / "out"
    )
    assert_same(loadstone.load(tmp_path / "out"), model)
