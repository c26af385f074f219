"""The keywords of transformers' ``from_pretrained`` work as they do there, or are refused."""

import inspect
import json
import pickle
import re
import warnings

import peft
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType
from safetensors.torch import load_file, save_file

import loadstone
from loadstone import CheckpointError, LoadstoneWarning, OptionError
from tests.folders import encodings
from tests.gguf_plugin import writing
from tests.models import assert_identical, edit_weights, outputs, reference, saved, tiny
from tests.quantized.expected import CHECKPOINTS, digests
from tests.quantized.generate import CASES, original

Auto, Theirs = loadstone.AutoModelForCausalLM, transformers.AutoModelForCausalLM

#: A value that changes nothing about a plain checkpoint, for each keyword that is handled.
HANDLED = {
    "_commit_hash": "0" * 40,
    "_fast_init": True,
    "_from_auto": True,
    "_from_pipeline": "text-generation",
    "adapter_name": "default",
    "attn_implementation": "sdpa",
    "cache_dir": "unused",
    "config": {},
    "device_map": "balanced",
    "disable_mmap": True,
    "distributed_config": {"tp_size": 1},
    "dtype": torch.float32,
    "experts_implementation": "eager",
    "force_download": True,
    "from_flax": False,
    "from_tf": False,
    "generation_config": transformers.GenerationConfig(max_new_tokens=3),
    "ignore_mismatched_sizes": True,
    "key_mapping": {"^absent": "present"},
    "local_files_only": True,
    "low_cpu_mem_usage": True,
    "max_memory": {"cpu": "1GiB"},
    "mirror": "any",
    "offload_buffers": True,
    "offload_folder": "unused",
    "offload_state_dict": True,
    "output_loading_info": False,
    "quantization_config": {"dequantize": True},
    "revision": "main",
    "subfolder": "",
    "token": False,
    "torch_dtype": "auto",
    "tp_size": 1,
    "tqdm_class": object,
    "trust_remote_code": True,
    "use_safetensors": True,
    "weights_only": False,
}
#: These are handled too, and would change which files are read. Each has a test below.
OTHER_FILES = {"gguf_file", "variant"}


def _keywords_of_transformers():
    found = set()
    for kind in (transformers.PreTrainedModel, Theirs):
        method = inspect.unwrap(kind.from_pretrained.__func__)
        source = inspect.getsource(method)
        found |= set(inspect.signature(method).parameters)
        found |= set(re.findall(r"\bkwargs\.(?:pop|get)\(\s*\"(\w+)\"", source))
        found |= set(re.findall(r"^ {12}(\w+) \(", source, re.M)) - {"if", "return"}
        for names in re.findall(r"(?:for name in|_names =) \[(.*?)\]", source, re.S):
            found |= set(re.findall(r'"(\w+)"', names))
    return sorted(found - {"cls", "pretrained_model_name_or_path", "model_args", "kwargs"})


def test_the_walk_finds_keywords_of_each_origin():
    assert {"revision", "device_map", "mirror", "code_revision"} <= {*_keywords_of_transformers()}


@pytest.mark.parametrize("name", _keywords_of_transformers())
def test_each_keyword_is_handled_or_refused_by_name(llama, name):
    assert_identical(Auto.from_pretrained(llama, **{name: None}), reference(llama))
    if name in HANDLED:
        assert_identical(Auto.from_pretrained(llama, **{name: HANDLED[name]}), reference(llama))
    elif name not in OTHER_FILES:
        with pytest.raises(OptionError, match=f"^{name}= is (not )?supported.*[.:] [A-Z]"):
            Auto.from_pretrained(llama, **{name: {"any": "value"}})


def test_there_is_a_class_for_each_of_transformers():
    names = [name for name in dir(transformers) if name.startswith("AutoModel")]
    assert len(names) > 30 and set(names) <= set(loadstone.__all__)
    for name in names:
        ours = getattr(loadstone, name)
        assert issubclass(ours, getattr(transformers, name)) and ours.__name__ == name
        assert pickle.loads(pickle.dumps(ours)) is ours
    assert loadstone.AutoTokenizer is transformers.AutoTokenizer
    assert not hasattr(loadstone, "AutoModelForNothing")
    assert type(Auto.from_config(tiny().config)) is transformers.LlamaForCausalLM


@pytest.mark.parametrize("size", ["1GB", "100KB"])
def test_a_variant_is_read_instead_of_the_plain_files(llama, size):
    tiny(seed=1).save_pretrained(llama, variant="ema", max_shard_size=size)
    for keywords in ({"variant": "ema"}, {}):
        assert_identical(Auto.from_pretrained(llama, **keywords), reference(llama, **keywords))
    with pytest.raises(CheckpointError, match="variant='fp16'.*model.ema"):
        Auto.from_pretrained(llama, variant="fp16")


def test_use_safetensors_chooses_the_format(llama):
    torch.save(tiny(seed=1).state_dict(), llama / "pytorch_model.bin")
    assert_identical(Auto.from_pretrained(llama, use_safetensors=False), tiny(seed=1))
    assert_identical(Auto.from_pretrained(llama, use_safetensors=True), tiny())
    (llama / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match="use_safetensors=True"):
        Auto.from_pretrained(llama, use_safetensors=True)


def test_gguf_file_names_a_file_of_the_source(tmp_path):
    writing.write(tmp_path / "a.gguf", model := writing.original(), GGMLQuantizationType.F32)
    writing.write(tmp_path / "b.gguf", model, GGMLQuantizationType.Q4_0)
    torch.testing.assert_close(
        outputs(Auto.from_pretrained(tmp_path, gguf_file="a.gguf")), outputs(model)
    )
    assert encodings(Auto.from_pretrained(tmp_path, gguf_file="b.gguf"))


def test_key_mapping_renames_as_in_transformers(llama):
    edit_weights(llama, lambda t: {k.replace("model.layers.", "net.h"): v for k, v in t.items()})
    mapping = {r"^net\.h(\d+)": r"model.layers.\1"}
    assert_identical(Auto.from_pretrained(llama, key_mapping=mapping), tiny())
    with pytest.raises(OptionError, match="renames both"):
        Auto.from_pretrained(llama, key_mapping={r"h\d": "h"})


def test_the_loading_info_of_a_new_head_is_transformers(tmp_path):
    name = "BertForSequenceClassification"
    source = saved(tmp_path / "source", "bert", model_class=name, num_labels=2)
    edit_weights(source, lambda tensors: tensors.update(extra=torch.ones(1)))
    keywords = {"num_labels": 5, "output_loading_info": True}
    kind = "AutoModelForSequenceClassification"
    with pytest.raises(CheckpointError, match="classifier.weight has shape"):
        getattr(loadstone, kind).from_pretrained(source, **keywords)
    keywords["ignore_mismatched_sizes"] = True
    with pytest.warns(LoadstoneWarning):
        model, info = getattr(loadstone, kind).from_pretrained(source, **keywords)
    expected, expected_info = getattr(transformers, kind).from_pretrained(source, **keywords)
    assert info == expected_info and len(info["mismatched_keys"]) == 2
    assert_identical(model.bert, expected.bert)
    edit_weights(source, lambda tensors: tensors.pop("bert.embeddings.LayerNorm.weight") is None)
    with pytest.raises(CheckpointError, match="Missing"):
        getattr(loadstone, kind).from_pretrained(source, **keywords)


@pytest.mark.parametrize("as_object", [False, True])
def test_a_keyword_that_the_config_lacks_goes_to_the_constructor(tmp_path, as_object):
    source = saved(tmp_path / "source", "bert", model_class="BertModel")
    config = transformers.AutoConfig.from_pretrained(source) if as_object else None
    with pytest.warns(LoadstoneWarning, match="pooler"):
        model = loadstone.AutoModel.from_pretrained(
            source, config=config, add_pooling_layer=False, hidden_dropout_prob=0.5
        )
    assert (model.pooler, model.config.hidden_dropout_prob) == (None, 0.5)
    with pytest.raises(loadstone.LoadstoneError, match="add_poling_layer"):
        loadstone.AutoModel.from_pretrained(source, config=config, add_poling_layer=False)


def test_settings_reach_the_model(tmp_path):
    settings = transformers.GenerationConfig(max_new_tokens=3)
    model = Auto.from_pretrained(
        saved(tmp_path, "mixtral"), experts_implementation="batched_mm", generation_config=settings
    )
    assert model.config._experts_implementation == "batched_mm"
    assert model.generation_config.max_new_tokens == 3


def test_tp_plan_splits_the_model(ranks, llama):
    def load():
        model = Auto.from_pretrained(llama, tp_plan="auto")
        return model.model.layers[0].mlp.up_proj.weight.shape[0], outputs(model)

    for rows, logits in ranks(2).run(load):
        assert rows == 48
        torch.testing.assert_close(logits, outputs(reference(llama)))


def _dense(folder, case):
    _, kind, settings = CASES[case]
    original(kind).save_pretrained(folder)
    return transformers.BitsAndBytesConfig(**settings)


@pytest.mark.parametrize("case", ["bnb-nf4", "bnb-nf4-crossing", "bnb-nf4-gpt2"])
def test_a_bitsandbytes_config_gives_the_bits_of_bitsandbytes(tmp_path, case):
    model = Auto.from_pretrained(tmp_path, quantization_config=_dense(tmp_path, case))
    assert encodings(model)
    expected = json.loads((CHECKPOINTS / case / "expected.json").read_text())["digests"]
    assert digests(model.float().dequantize().state_dict()) == expected


def test_so_does_one_for_int8(tmp_path):
    model = Auto.from_pretrained(tmp_path, quantization_config=_dense(tmp_path, "bnb-int8"))
    assert set(encodings(model).values()) == {"int8/row"}
    expected = load_file(CHECKPOINTS / "bnb-int8" / "decoded.tensors")
    torch.testing.assert_close(model.float().dequantize().state_dict(), expected, atol=0, rtol=3e-7)


def test_double_quantization_rounds_the_scales_as_bitsandbytes_does(tmp_path):
    case = "bnb-fp4-nested-bf16"
    model = Auto.from_pretrained(tmp_path, quantization_config=_dense(tmp_path, case))
    expected = loadstone.load(CHECKPOINTS / case, dtype="float32", dequantize=True).state_dict()
    torch.testing.assert_close(model.float().dequantize().state_dict(), expected, atol=0, rtol=1e-5)


def test_bitsandbytes_values_survive_experts_and_a_save(tmp_path):
    source = saved(tmp_path / "source", "mixtral")
    settings = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True}
    settings["llm_int8_skip_modules"] = ["lm_head", "o_proj"]
    model = Auto.from_pretrained(source, quantization_config=settings)
    assert any("experts" in name for name in encodings(model))
    assert not any("o_proj" in name for name in encodings(model))
    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(tmp_path / "out")
    assert torch.equal(outputs(Auto.from_pretrained(tmp_path / "out")), outputs(model))


def test_another_method_is_refused_with_the_way_out(llama):
    with pytest.raises(OptionError, match="quantization_config asks for fp8.*quantize='fp8'"):
        Auto.from_pretrained(llama, quantization_config=transformers.FineGrainedFP8Config())


def test_a_config_can_ask_for_a_dense_model():
    config = transformers.FineGrainedFP8Config(dequantize=True)
    assert not encodings(Auto.from_pretrained(CHECKPOINTS / "gptq-4", quantization_config=config))


@pytest.mark.parametrize(
    "options", [{"variant": "ema"}, {"key_mapping": {"^old": "model"}}], ids=str
)
def test_an_adapter_records_how_its_base_was_read(tmp_path, options):
    source = saved(tmp_path / "source")
    if "variant" in options:
        tiny(seed=1).save_pretrained(source, **options)
    else:
        weights = load_file(source / "model.safetensors")
        renamed = {name.replace("model.", "old."): each.clone() for name, each in weights.items()}
        save_file(renamed, source / "model.safetensors")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = loadstone.load(source, lora=config, **options)
    loadstone.save(model, tmp_path / "adapter")
    torch.testing.assert_close(outputs(loadstone.load(tmp_path / "adapter")), outputs(model))
