"""A low-bit model has the methods of any other."""

import base64
import copy
import gc
import json
import pickle
import weakref

import accelerate
import pytest
import torch
import transformers

import loadstone
from loadstone import OptionError, Quantization
from loadstone.testing import tiny_checkpoint
from tests.builtin.loopback import Reply, Server, bypass_proxies
from tests.builtin.test_hub import aim
from tests.folders import assert_same_state
from tests.models import outputs, reference, saved

Auto = loadstone.AutoModelForCausalLM


@pytest.fixture
def model(llama):
    return Auto.from_pretrained(llama, load_in_8bit=True)


def test_save_pretrained_writes_the_model_and_none_of_the_sources_other_files(llama, tmp_path):
    (llama / "notes.txt").write_text("private")
    loadstone.load(llama, quantize="int8").save_pretrained(tmp_path / "out", max_shard_size="80KB")
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert "model.safetensors.index.json" in names and "notes.txt" not in names
    model = loadstone.load(llama, quantize="int8")
    assert_same_state(loadstone.load(tmp_path / "out"), model)
    torch.testing.assert_close(outputs(reference(tmp_path / "out")), outputs(model))


def test_a_tokenizer_that_was_saved_first_stays(model, tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(out := tmp_path / "out")
    for each in (Auto.from_pretrained(source, load_in_8bit=True), model):
        each.save_pretrained(out)
        assert (out / "tokenizer.json").exists()


def test_save_pretrained_takes_what_training_loops_pass(model, tmp_path):
    model.save_pretrained(tmp_path / "other", is_main_process=False)
    assert not (tmp_path / "other").exists()
    state = model.state_dict()
    model.save_pretrained(tmp_path / "out", state_dict=state, safe_serialization=True)
    assert_same_state(loadstone.load(tmp_path / "out"), model)
    state["model.norm.weight"] = state["model.norm.weight"] + 1
    with pytest.raises(OptionError, match="state_dict="):
        model.save_pretrained(tmp_path / "out", state_dict=state)


def test_a_method_keeps_no_model_alive_and_outlives_its_own(llama, tmp_path):
    def build():
        model = Auto.from_pretrained(llama, load_in_4bit=True)
        model.generation_config = transformers.GenerationConfig(max_new_tokens=7)
        return model

    gc.disable()
    try:
        model = build()
        weight = weakref.ref(model.model.norm.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
    build().half().save_pretrained(tmp_path / "out")
    again = loadstone.load(tmp_path / "out")
    assert (again.dtype, again.generation_config.max_new_tokens) == (torch.float16, 7)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_the_methods_of_a_copy_act_on_the_copy(model, duplicate):
    twin = duplicate(model)
    assert twin.half() is twin
    assert (twin.dtype, model.dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize(
    "cast", [lambda m: m.half(), lambda m: m.to(torch.half), lambda m: m.type(torch.half)]
)
def test_a_cast_keeps_the_codes(model, cast):
    expected, size = cast(copy.deepcopy(model).dequantize()), model.get_memory_footprint()
    torch.testing.assert_close(outputs(cast(model)), outputs(expected), atol=0.03, rtol=0)
    assert model.get_memory_footprint() < size and model.float().dtype == torch.float32


def test_dequantize_gives_a_model_that_transformers_saves(model, tmp_path):
    expected = outputs(model)
    model.dequantize().save_pretrained(tmp_path / "out")
    assert not hasattr(model, "hf_quantizer")
    torch.testing.assert_close(outputs(reference(tmp_path / "out")), expected)


def test_the_counts_are_of_dense_parameters_and_of_packed_bytes(model, llama):
    assert model.num_parameters() == reference(llama).num_parameters()
    assert model.get_memory_footprint() == loadstone.report(model).weight_bytes
    assert model.get_memory_footprint() < 0.5 * reference(llama).get_memory_footprint()


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("embeddings", [False, True])
def test_the_vocabulary_can_be_resized(tmp_path, tied, embeddings):
    source = saved(tmp_path / "source", tie_word_embeddings=tied)
    model = loadstone.load(source, quantize=Quantization("int8", embeddings=embeddings))
    before = outputs(model)
    model.resize_token_embeddings(140)
    assert outputs(model).shape[-1] == 140 and model.is_quantized
    torch.testing.assert_close(outputs(model)[..., :128], before)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(outputs(loadstone.load(tmp_path / "out")), outputs(model))


@pytest.mark.parametrize("to_disk", [False, True])
def test_accelerate_offloads_it(llama, tmp_path, to_disk):
    model = loadstone.load(llama, quantize="int4")
    expected = outputs(model)
    if to_disk:
        accelerate.disk_offload(model, tmp_path / "offload", "cpu")
    else:
        accelerate.cpu_offload(model, "cpu")
    torch.testing.assert_close(outputs(model), expected)


@pytest.fixture
def pushed(monkeypatch, tmp_path):
    """The files that reach a stand-in for the Hub's upload routes."""
    files = {}

    def answer(request):
        body = {}
        if request.path.endswith("/repos/create"):
            body = {"url": f"{server.url}/org/tiny"}
        elif "/preupload/" in request.path:
            listed = json.loads(request.body)["files"]
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            body = {"files": [{"path": each["path"], **plain} for each in listed]}
        elif "/commit/" in request.path:
            for line in map(json.loads, request.body.splitlines()):
                if line["key"] == "file":
                    files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            body = {"commitUrl": f"{server.url}/org/tiny/commit/1", "commitOid": "1" * 40}
        elif "validate-yaml" not in request.path:
            return Reply(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        return Reply(200, json.dumps(body).encode(), {"Content-Type": "application/json"})

    server = Server(answer)
    bypass_proxies(monkeypatch)
    aim(monkeypatch, server.url)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    for name in ("DISABLE_XET", "DISABLE_TELEMETRY"):
        monkeypatch.setattr(f"huggingface_hub.constants.HF_HUB_{name}", True)
    # A model card is otherwise checked by the real Hub, whatever the endpoint.
    monkeypatch.setattr("huggingface_hub.RepoCard.validate", lambda *_, **__: None)
    with server:
        yield files


@pytest.mark.parametrize("through_save", [False, True])
def test_push_to_hub_publishes_the_model_alone(llama, tmp_path, pushed, through_save):
    (llama / "notes.txt").write_text("private")
    model = Auto.from_pretrained(llama, load_in_4bit=True)
    if through_save:
        model.save_pretrained(out := tmp_path / "out")
        (out / "notes.txt").write_text("private")
        model.save_pretrained(out, push_to_hub=True, repo_id="org/tiny", token="hf_dummy")
    else:
        model.push_to_hub("org/tiny", token="hf_dummy")
    assert "notes.txt" not in pushed
    (clone := tmp_path / "clone").mkdir()
    for name, data in pushed.items():
        (clone / name).write_bytes(data)
    assert_same_state(loadstone.load(clone), model)


@pytest.mark.parametrize("in_place", [True, False])
def test_save_pretrained_leaves_the_folders_other_files(tmp_path, in_place):
    source, out = tiny_checkpoint(tmp_path / "source"), tmp_path / "out"
    (source / "LICENSE").write_text("terms")
    loadstone.convert(source, out, quantize="int8")
    before = sorted(path.name for path in out.iterdir())
    Auto.from_pretrained(out if in_place else source, load_in_8bit=True).save_pretrained(out)
    assert sorted(path.name for path in out.iterdir()) == before


def test_save_pretrained_replaces_the_generation_config(model, llama):
    model.generation_config.max_new_tokens = 9
    with pytest.warns(loadstone.LoadstoneWarning, match="generation_config.json"):
        model.save_pretrained(llama)
    assert transformers.GenerationConfig.from_pretrained(llama).max_new_tokens == 9
