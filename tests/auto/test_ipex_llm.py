"""The drop-in Auto classes take what scripts for ipex-llm pass."""

import copy
import pickle

import pytest
import torch
import transformers

import loadstone
from loadstone import CheckpointError, LoadstoneWarning, OptionError, Quantization
from tests.folders import assert_same_state, encodings
from tests.models import TOKENS, assert_identical, outputs, reference, saved

Auto = loadstone.AutoModelForCausalLM
TUNING = {
    "model_hub": "modelscope",
    "lightweight_bmm": True,
    "imatrix": "llama.imatrix",
    "mixed_precision": True,
    "cpu_embedding": True,
    "embedding_qtype": "q2_k",
    "optimize_model": False,
    "speculative": True,
    "pipeline_parallel_stages": 2,
}


@pytest.mark.parametrize(
    ("keywords", "options"),
    [
        ({}, {}),
        ({"load_in_low_bit": "sym_int4"}, {"quantize": "int4"}),
        ({"load_in_low_bit": "sym_int8"}, {"quantize": "int8"}),
        ({"load_in_4bit": True}, {"quantize": "int4"}),
        ({"load_in_8bit": True, "load_in_4bit": False}, {"quantize": "int8"}),
        ({"load_in_4bit": True, "load_in_low_bit": "sym_int4"}, {"quantize": "int4"}),
        ({"load_in_4bit": True, "torch_dtype": torch.half}, {"quantize": "int4", "dtype": "fp16"}),
        ({"load_in_low_bit": "bf16", "torch_dtype": "auto"}, {"dtype": "bf16"}),
        ({"load_in_low_bit": "fp16", "torch_dtype": torch.half}, {"dtype": "fp16"}),
        ({"low_cpu_mem_usage": True, "device_map": "auto", "trust_remote_code": True}, {}),
        (
            {"load_in_4bit": True, "modules_to_not_convert": ["lm_head", "down_proj"]},
            {"quantize": Quantization(skip="down_proj")},
        ),
    ],
    ids=str,
)
def test_keywords_mean_what_the_options_of_load_do(llama, keywords, options):
    assert_same_state(Auto.from_pretrained(llama, **keywords), loadstone.load(llama, **options))


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16), ("fp32", torch.float32)]
)
def test_dense_precisions_equal_transformers(tmp_path, name, dtype):
    source = saved(tmp_path / "source", dtype=torch.bfloat16)
    Auto.from_pretrained(source, load_in_low_bit=name).save_low_bit(tmp_path / "out")
    model = Auto.load_low_bit(tmp_path / "out", device_map="cpu")
    assert_identical(model, reference(source, dtype=dtype))


@pytest.mark.parametrize(
    "device_map", ["cpu", torch.device("cpu"), {"": "cpu"}, {"model": "cpu", "lm_head": "cpu"}]
)
def test_a_map_with_one_device(llama, device_map):
    assert_identical(Auto.from_pretrained(llama, device_map=device_map), reference(llama))


@pytest.mark.parametrize("device_map", [0, {"": 0}])
def test_a_number_is_the_device_that_load_takes_it_for(llama, device_map):
    def outcome(function, **keywords):
        try:
            return function(llama, **keywords).device
        except OptionError as error:
            return str(error)

    assert outcome(Auto.from_pretrained, device_map=device_map) == outcome(loadstone.load, device=0)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"device_map": "cpu", "device": "cuda"}, "contradict"),
        ({"load_in_4bit": True, "load_in_8bit": True}, "contradict"),
        ({"load_in_low_bit": "fp16", "torch_dtype": "bfloat16"}, "contradict"),
        ({"load_in_low_bit": "fp16", "load_in_4bit": True}, "only one"),
        ({"load_in_low_bit": "nf3"}, "nf3.*int4"),
        ({"load_in_low_bit": "sym_int9"}, "sym_int9"),
        ({"load_in_4bit": True, "modules_to_not_convert": ["dwon_proj"]}, "dwon_proj"),
        ({"load_in_4bits": True}, "load_in_4bits"),
        ({"model_class": "AutoModel"}, "use load"),
    ],
    ids=str,
)
def test_what_cannot_be_delivered_is_refused(llama, keywords, message):
    with pytest.raises(OptionError, match=message):
        Auto.from_pretrained(llama, **keywords)


@pytest.mark.parametrize("name", TUNING)
def test_each_tuning_keyword_warns_and_changes_nothing(llama, name):
    with pytest.warns(LoadstoneWarning, match=f"{name}= is ignored"):
        model = Auto.from_pretrained(llama, device_map="cpu", **{name: TUNING[name]})
    assert_identical(model, reference(llama))


@pytest.mark.parametrize("as_object", [False, True])
def test_other_keywords_override_the_config_and_are_saved(tmp_path, as_object):
    source, kind = saved(tmp_path / "source", "bert"), loadstone.AutoModelForSequenceClassification
    config = transformers.AutoConfig.from_pretrained(source)
    keywords = {"num_labels": 5, "load_in_8bit": True, "config": config if as_object else None}
    with pytest.warns(LoadstoneWarning) as caught:
        model = kind.from_pretrained(source, **keywords)
    assert any("classifier" in str(warning.message) for warning in caught)
    assert (outputs(model.cpu()).shape, config.num_labels) == ((1, 5), 2)
    model.save_low_bit(tmp_path / "out")
    assert_same_state(kind.load_low_bit(tmp_path / "out"), model)


def test_a_whole_script(llama, tmp_path):
    keywords = {"trust_remote_code": True, "use_cache": True, "device_map": "cpu"}
    model = Auto.from_pretrained(llama, load_in_4bit=True, **keywords)
    model.save_low_bit(str(tmp_path / "out"))
    again = Auto.load_low_bit(str(tmp_path / "out"), **keywords)
    assert set(encodings(again).values()) == {"int4/g32"}
    expected = model.generate(TOKENS, max_new_tokens=4)
    assert torch.equal(again.generate(TOKENS, max_new_tokens=4), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_saves_itself_and_not_its_original(llama, tmp_path, duplicate):
    (llama / "vocab.txt").write_text("stone")
    model = Auto.from_pretrained(llama, load_in_4bit=True, device_map="cpu", token="hf_secret")
    assert b"hf_secret" not in pickle.dumps(model)
    twin = duplicate(model)
    assert torch.equal(outputs(twin), outputs(model))
    twin.model.norm.weight.data.mul_(2)
    twin.save_low_bit(tmp_path / "out")
    found = outputs(Auto.load_low_bit(tmp_path / "out", device_map="cpu"))
    assert torch.equal(found, outputs(twin))
    assert not torch.equal(found, outputs(model))
    assert (tmp_path / "out" / "vocab.txt").read_text() == "stone"


@pytest.mark.parametrize("method", [Auto.from_pretrained, Auto.load_low_bit])
def test_a_pickled_ipex_llm_model_is_refused_with_the_way_out(llama, method):
    (llama / "model.safetensors").unlink()
    torch.save(torch.nn.Linear(2, 2), llama / "pytorch_npu_model.pt")
    with pytest.raises(CheckpointError, match="pytorch_npu_model.pt.*loadstone convert ORIGINAL"):
        method(llama)


def test_the_classes_are_not_called():
    with pytest.raises(OptionError, match="from_pretrained"):
        Auto()
