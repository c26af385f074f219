"""A model whose weights stay on the disk computes what the whole one does."""

import copy
import gc
import os
import pickle
import threading
from unittest import mock

import peft
import pytest
import torch
import transformers

import loadstone
from loadstone import CheckpointError, LoadstoneError, OptionError, Quantization, ResourceError
from loadstone.files.direct import DirectFile
from loadstone.pipeline import to_offload
from loadstone.testing import tiny_checkpoint
from tests.models import TOKENS, outputs, randomised, reference, saved

DISK = {"": "disk"}
MIXED = {"": "cpu", "model.layers.1": "disk", "lm_head": "disk"}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "offload"


def _bytes_in(folder):
    return sum(path.stat().st_size for path in folder.glob("*"))


def _assert_same(model, whole):
    torch.testing.assert_close(outputs(model), outputs(whole), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen2_moe", "bert", "t5", "bart"])
def test_unchanged_weights_are_read_from_the_checkpoint(tmp_path, folder, family, dtype):
    source = saved(tmp_path / "source", family, dtype=dtype)
    model = loadstone.load(source, device_map=DISK, offload_folder=folder)
    _assert_same(model, reference(source))
    assert model.hf_device_map == DISK
    assert not folder.exists()
    assert model.device.type == "cpu" and model.dtype == dtype


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_only_the_experts_in_use_are_read(tmp_path, reads, implementation, quantize):
    source = saved(tmp_path / "source", "mixtral", num_local_experts=16, dtype=torch.bfloat16)
    loadstone.convert(source, tmp_path / "saved", quantize=quantize)
    options = {"model_kwargs": {"experts_implementation": implementation}}
    whole = loadstone.load(tmp_path / "saved", **options)
    experts = {f"model.layers.{layer}.mlp.experts": "disk" for layer in range(2)}
    model = loadstone.load(tmp_path / "saved", device_map={"": "cpu", **experts}, **options)
    _assert_same(model, whole)
    reads.clear()
    with torch.no_grad():
        model(TOKENS[:, :1])
    assert 8 * sum(count for *_, count in reads) == loadstone.report(model).device_bytes["disk"]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"quantize": "int4", "dtype": "bfloat16"},
        {"quantize": "nf4"},
        {"quantize": Quantization("int8", embeddings=True)},
    ],
    ids=str,
)
def test_converted_weights_go_to_the_folder(tmp_path, folder, family, options):
    source = saved(tmp_path / "source", family)
    model = loadstone.load(source, device_map=DISK, offload_folder=folder, **options)
    whole = loadstone.load(source, **options)
    _assert_same(model, whole)
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=3) for each in (model, whole)))
    converted = [e for e in loadstone.report(model).entries if e.device == "disk"]
    converted = [entry for entry in converted if entry.encoding or entry.dtype != "float32"]
    padding = _bytes_in(folder) - sum(entry.memory_bytes for entry in converted)
    assert 0 <= padding < 2 * 4096 * len(converted)
    del model
    gc.collect()
    assert not list(folder.iterdir())


def test_converted_weights_need_a_folder(llama, reads):
    with pytest.raises(OptionError, match="offload_folder="):
        loadstone.load(llama, device_map=DISK, quantize="int4")
    assert sum(count for *_, count in reads) < 10_000


def test_a_full_disk_is_refused_but_not_one_that_reports_no_size(llama, folder):
    options = {"device_map": DISK, "offload_folder": folder, "quantize": "int4"}
    cramped = mock.patch("shutil.disk_usage", return_value=mock.Mock(total=10**9, free=1000))
    with cramped, pytest.raises(ResourceError, match="Offloading needs .* free"):
        loadstone.load(llama, **options)
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(total=0, free=0)):
        _assert_same(loadstone.load(llama, **options), loadstone.load(llama, quantize="int4"))


def test_a_policy_counts_quantized_sizes_and_keeps_within_its_limit(tmp_path, folder):
    source = saved(tmp_path / "source", num_hidden_layers=8)
    limit = {"cpu": loadstone.plan(source).weight_bytes // 2}
    dense = loadstone.load(source, max_memory=limit)
    plan = loadstone.report(dense)
    assert plan.device_bytes["cpu"] + plan.prefetch_bytes <= limit["cpu"]
    assert dense.hf_device_map["model.layers.0"] == "cpu"
    assert dense.hf_device_map["model.layers.7"] == "disk"
    assert plan.device_map == loadstone.plan(source, max_memory=limit).device_map
    _assert_same(dense, reference(source))
    packed = loadstone.load(source, device_map="auto", max_memory=limit, quantize="int4")
    assert loadstone.report(packed).device_map == {"": "cpu"}


def test_tied_weights_are_held_once_with_their_first_module(tmp_path):
    source = saved(tmp_path / "source", tie_word_embeddings=True)
    model = loadstone.load(source, device_map={"": "cpu", "model.embed_tokens": "disk"})
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.hf_device_map["lm_head"] == "disk"
    _assert_same(model, reference(source))


@pytest.mark.parametrize("change", ["rewrite", "replace", "delete"])
def test_a_file_that_has_changed_is_an_error(llama, change):
    model = loadstone.load(llama, device_map=MIXED)
    outputs(model)
    file = llama / "model.safetensors"
    data = file.read_bytes()
    if change != "rewrite":
        file.rename(llama / "old")
    if change != "delete":
        file.write_bytes(data[:-4] + bytes(4))
        os.utime(file, ns=(0, 0))
    with pytest.raises(CheckpointError, match="model.safetensors has changed"):
        outputs(model)


def test_damage_is_found_by_the_load(llama, tmp_path):
    loadstone.convert(llama, out := tmp_path / "out")
    data = bytearray((out / "model.safetensors").read_bytes())
    data[len(data) // 2] ^= 1
    (out / "model.safetensors").write_bytes(data)
    with pytest.raises(CheckpointError, match="model.safetensors"):
        loadstone.load(out, device_map=DISK)


def test_the_next_block_is_fetched_while_this_one_computes(tmp_path, reads):
    model = loadstone.load(saved(tmp_path / "source", num_hidden_layers=4), device_map=DISK)
    layer = sum(each.nbytes for each in model.model.layers[0].parameters() if each.ndim > 1)
    seen = []

    def after_first_layer(*_):
        for thread in threading.enumerate():
            if thread.name.startswith("loadstone-pager"):
                thread.join()
        seen.append(sum(count for *_, count in reads))

    model.model.layers[0].register_forward_hook(after_first_layer)
    reads.clear()
    outputs(model)
    assert seen == [2 * layer + TOKENS.numel() * model.config.hidden_size * 4]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_blocks_bypass_a_page_cache_that_cannot_hold_them(tmp_path, monkeypatch, dtype):
    source = saved(tmp_path / "source", dtype=dtype, num_hidden_layers=4)
    monkeypatch.setattr(to_offload, "available_memory", lambda: (0, ""))
    direct, read_into = [], DirectFile.read_into
    monkeypatch.setattr(DirectFile, "read_into", lambda *a: direct.append(read_into(*a)))
    model = loadstone.load(source, device_map=DISK)
    for _ in range(2):
        _assert_same(model, reference(source))
    assert direct


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_an_adapter_trains_on_an_offloaded_base(llama, folder, quantize):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    options = {"lora": config, "seed": 0, "quantize": quantize}
    gradients = []
    for placement in ({"device_map": DISK, "offload_folder": folder}, {}):
        model = loadstone.load(llama, **options, **placement).train()
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        gradients.append({n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    torch.testing.assert_close(*gradients)


def test_peft_loads_an_adapter_onto_it(llama, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    (expected := peft.get_peft_model(reference(llama), config)).save_pretrained(tmp_path / "lora")
    model = loadstone.load(llama, device_map=MIXED)
    _assert_same(peft.PeftModel.from_pretrained(model, tmp_path / "lora"), expected)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_it_saves_copies_and_casts_like_the_whole_model(tmp_path, folder, quantize):
    source = saved(tmp_path / "source", "mixtral")
    model = loadstone.load(source, device_map=DISK, offload_folder=folder, quantize=quantize)
    whole = loadstone.load(source, quantize=quantize)
    model.save_pretrained(tmp_path / "out")
    for twin in (loadstone.load(tmp_path / "out"), pickle.loads(pickle.dumps(model))):
        _assert_same(twin, whole)
    assert model.num_parameters() == whole.num_parameters()
    assert all(map(torch.equal, model.state_dict().values(), whole.state_dict().values()))
    halved = copy.deepcopy(model).to("cpu").to(torch.bfloat16)
    _assert_same(model, whole)
    _assert_same(halved, whole.to(torch.bfloat16))


def test_writes_are_refused_and_not_lost(llama):
    model = loadstone.load(llama, device_map=MIXED)
    weight = model.lm_head.weight
    for write in (weight.zero_, weight[1].zero_, weight[:, 1].zero_, weight.data.view(-1).zero_):
        with pytest.raises(LoadstoneError, match="read-only"):
            write()
    with pytest.raises(LoadstoneError, match="read-only"):
        loadstone.load_into(model, llama)
    _assert_same(model, reference(llama))


def test_a_pipeline_takes_it(tmp_path):
    source = tiny_checkpoint(tmp_path / "source")
    model = loadstone.AutoModelForCausalLM.from_pretrained(source, device_map=MIXED)
    texts = [
        transformers.pipeline("text-generation", each, tokenizer=str(source))(
            "Hi", max_new_tokens=4, do_sample=False
        )
        for each in (model, reference(source))
    ]
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_map": {"model.layer.0": "disk", "": "cpu"}}, "model.layer.0.*model.layers.0"),
        ({"device_map": {"model": "disk"}}, "no place for lm_head.weight"),
        ({"device_map": {"": None}}, "device_map must be"),
        ({"device_map": "sequentail"}, "sequentail"),
        ({"device_map": MIXED, "device": "cpu"}, "contradict"),
        ({"max_memory": {"cpu": "plenty"}}, "plenty"),
        ({"max_memory": {"cpu": 0, "disk": 100}}, "left for the disk"),
        ({"device_map": MIXED, "strategy": "tp"}, "strategy="),
    ],
    ids=str,
)
def test_a_map_that_cannot_work_is_refused(llama, options, message):
    with pytest.raises(LoadstoneError, match=message):
        loadstone.plan(llama, **options)


def test_convert_takes_no_map(llama, tmp_path):
    with pytest.raises(OptionError, match="device_map"):
        loadstone.convert(llama, tmp_path / "out", device_map="auto")


@pytest.mark.parametrize("shard_bytes", [10**9, 150_000])
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe"])
def test_the_experts_of_a_low_bit_folder_are_mapped(tmp_path, reads, family, shard_bytes):
    count = {"num_local_experts" if family == "mixtral" else "num_experts": 12}
    source = saved(tmp_path / "source", family, dtype=torch.bfloat16, **count)
    loadstone.convert(source, tmp_path / "out", quantize="int4", max_shard_bytes=shard_bytes)
    model = loadstone.load(tmp_path / "out", mmap=True)
    experts = [entry for entry in loadstone.report(model).entries if ".experts." in entry.name]
    assert [(entry.encoding, entry.mapped) for entry in experts] == [("int4/g32", True)] * 4
    assert torch.equal(outputs(model), outputs(loadstone.load(source, quantize="int4")))


@pytest.mark.parametrize("quantize", ["nf4", "asym_int4"])
def test_packed_codes_can_be_unpacked(tmp_path, folder, quantize):
    source = saved(tmp_path / "source")
    model = loadstone.load(source, device_map=DISK, offload_folder=folder, quantize=quantize)
    model.save_pretrained(tmp_path / "out")
    whole = loadstone.load(source, quantize=quantize)
    _assert_same(loadstone.load(tmp_path / "out"), whole)
    _assert_same(model.dequantize(), whole.dequantize())


def _saved_adapter(source, folder, **options):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    model = randomised(peft.get_peft_model(reference(source), config))
    model.save_pretrained(folder, save_embedding_layers=not options)
    return peft.PeftModel.from_pretrained(reference(source), folder)


def test_load_adapter_fills_the_layers_on_the_disk(llama, tmp_path):
    expected = _saved_adapter(llama, tmp_path / "lora", modules_to_save=["lm_head"])
    model = loadstone.load(llama, device_map=MIXED)
    places = dict(model.hf_device_map)
    model.load_adapter(str(tmp_path / "lora"))
    _assert_same(model, expected)
    assert model.hf_device_map == places


@pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {}], ids=str)
def test_an_adapter_replaces_offloaded_weights(llama, tmp_path, options):
    expected = _saved_adapter(llama, tmp_path / "lora", **options)
    model = loadstone.load(llama, device_map=DISK, lora=tmp_path / "lora", merge_lora=False)
    _assert_same(model, expected)


@pytest.mark.parametrize("tied", [True, False])
def test_offloaded_embeddings_are_resized(tmp_path, tied):
    source = saved(tmp_path / "source", tie_word_embeddings=tied)
    models = loadstone.load(source, device_map=DISK), reference(source)
    for model in models:
        torch.manual_seed(0)
        model.resize_token_embeddings(130)
    _assert_same(*models)


def test_a_compiled_function_computes_with_an_offloaded_weight(llama):
    head, inputs = loadstone.load(llama, device_map=DISK).lm_head, torch.randn(2, 64)
    compiled = torch.compile(lambda each: head(each).relu(), backend="aot_eager")
    torch.testing.assert_close(compiled(inputs), reference(llama).lm_head(inputs).relu())
