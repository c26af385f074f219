"""`load` against transformers, on generated models."""

import copy
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import loadstone
from loadstone import CheckpointError, LoadstoneError, LoadstoneWarning, OptionError
from tests.models import FAMILIES, TOKENS, assert_identical, edit_json, outputs, reference, saved


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["auto", "float16", torch.bfloat16])
def test_equals_from_pretrained(tmp_path, family, dtype):
    saved(tmp_path, family)
    model, expected = loadstone.load(tmp_path, dtype=dtype), reference(tmp_path, dtype=dtype)
    assert_identical(model, expected)
    assert not any(module.training for module in model.modules())
    assert model.config.to_diff_dict() == expected.config.to_diff_dict()
    assert torch.equal(outputs(model), outputs(expected))


@pytest.mark.parametrize("mmap", [True, False])
def test_shards_and_a_small_staging_budget(tmp_path, mmap):
    saved(tmp_path, "gpt2", torch.bfloat16, shard_size="100KB", vocab_size=9000)
    model = loadstone.load(tmp_path, mmap=mmap, staging_bytes=1 << 20, dtype="fp32")
    assert_identical(model, reference(tmp_path, dtype=torch.float32))


def test_unchanged_tensors_are_mapped_and_training_leaves_the_file_alone(llama, reads):
    before = (llama / "model.safetensors").read_bytes()
    model = loadstone.load(llama, mmap=True)
    report = loadstone.report(model)
    assert report.mapped_bytes == report.read_bytes > 0
    assert sum(size for name, _, size in reads if name == "model.safetensors") < 4096
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert not torch.equal(model.lm_head.weight, reference(llama).lm_head.weight)
    assert (llama / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("options", [{"mmap": False}, {"quantize": "int4", "mmap": False}])
def test_each_needed_byte_is_read_once_and_the_file_may_then_go(llama, reads, options):
    planned = loadstone.plan(llama, **options)
    header = sum(size for name, _, size in reads if name == "model.safetensors")
    reads.clear()
    model = loadstone.load(llama, **options)
    total = sum(size for name, _, size in reads if name == "model.safetensors")
    assert total - header == planned.read_bytes
    expected = outputs(model)
    (llama / "model.safetensors").write_bytes(b"")
    assert torch.equal(outputs(model), expected)


def test_config_overrides_attention_and_freezing(llama):
    overrides = {"rms_norm_eps": 0.5, "use_cache": False}
    model = loadstone.load(
        llama, config=overrides, attn_implementation="eager", freeze=["embed_tokens", "layers.1"]
    )
    expected = reference(llama, attn_implementation="eager", **overrides)
    assert model.config._attn_implementation == "eager"
    assert torch.equal(outputs(model), outputs(expected))
    frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
    assert frozen == {n for n in expected.state_dict() if "embed" in n or ".layers.1." in n}


def test_a_dtype_may_be_named_in_the_config(llama):
    assert loadstone.load(llama, config={"dtype": "bfloat16"}).dtype == torch.bfloat16


def test_an_override_in_an_old_spelling_takes_effect(llama):
    edit_json(llama / "config.json", remove=["rope_parameters"], rope_theta=10000.0)
    model = loadstone.load(llama, config={"rope_theta": 50.0})
    edit_json(llama / "config.json", rope_theta=50.0)
    assert_identical(model, reference(llama))


@pytest.mark.parametrize("form", ["object", "folder", "file", "dict"])
def test_a_config_from_elsewhere(llama, tmp_path, form):
    expected = reference(llama)
    expected.config.save_pretrained(tmp_path / "other")
    (llama / "config.json").unlink()
    with pytest.raises(CheckpointError, match="no config.json.*config="):
        loadstone.load(llama)
    config = {
        "object": expected.config,
        "folder": tmp_path / "other",
        "file": str(tmp_path / "other" / "config.json"),
        "dict": expected.config.to_dict(),
    }[form]
    assert_identical(loadstone.load(llama, config=config), expected)


@pytest.mark.parametrize("kind", [transformers.AutoModel, transformers.BertModel, "BertModel"])
def test_model_class_and_its_arguments(tmp_path, kind):
    saved(tmp_path, "bert")
    with pytest.warns(LoadstoneWarning, match="does not use.*cls.predictions"):
        model = loadstone.load(
            tmp_path, model_class=kind, model_kwargs={"add_pooling_layer": False}
        )
    assert_identical(model, reference(tmp_path, transformers.BertModel, add_pooling_layer=False))
    assert "cls.predictions.bias" in loadstone.report(model).unused


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_generation_settings_are_honoured(llama, file):
    edit_json(llama / file, max_length=11, repetition_penalty=3.0, eos_token_id=127)
    if file == "config.json":
        (llama / "generation_config.json").unlink()
    tokens = loadstone.load(llama).generate(TOKENS)
    assert tokens.shape == (1, 11)
    assert torch.equal(tokens, reference(llama).generate(TOKENS))


def test_initial_weights_follow_the_class_and_the_seed(tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone.model.initial_values._MIN_BATCH_BYTES", 100_000)
    saved(tmp_path, "gpt2", n_layer=8)
    (tmp_path / "model.safetensors").unlink()
    first, again, other = (loadstone.load(tmp_path, weights=False, seed=s) for s in (1, 1, 2))
    assert_identical(first, again)
    assert not torch.equal(first.lm_head.weight, other.lm_head.weight)
    assert first.lm_head.weight is first.transformer.wte.weight
    blocks = first.transformer.h
    assert len({block.mlp.c_fc.weight[0, 0].item() for block in blocks}) == len(blocks)
    # GPT-2 scales its residual projections down, from the module above them.
    built = dict(type(first)(first.config).named_parameters())
    for name, parameter in first.named_parameters():
        assert parameter.std().item() == pytest.approx(built[name].std().item(), rel=0.1), name
        assert parameter.mean().item() == pytest.approx(built[name].mean().item(), abs=0.005), name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantise": "int4"}, "'quantise'.*Did you mean 'quantize'"),
        ({"torch_dtype": "auto"}, "Use dtype="),
        ({"quantize": "int9"}, "'int9'.*int4, .*int8"),
        ({"quantize": True}, "quantize must be"),
        ({"dtype": "int8"}, "dtype must be.*quantize="),
        ({"device": "tpu"}, "device 'tpu'"),
        ({"strategy": "pipeline"}, "strategy 'pipeline'.*provide tp, fsdp"),
        ({"layout": "hg"}, "'hg'.*hf"),
        ({"freeze": ["nothing"]}, "'nothing'.*matches no parameter"),
        ({"config": {"hiden_size": 1}}, "'hiden_size'.*'hidden_size'"),
        ({"config": {"model_type": "llama", "num_hiden_layers": 1}}, "'num_hidden_layers'"),
        ({"model_class": "LlamaForCasualLM"}, "LlamaForCausalLM"),
        ({"model_class": transformers.AutoModelForMaskedLM}, "no class for a 'llama'"),
        ({"staging_bytes": 0}, "staging_bytes"),
        ({"mmap": "yes"}, "mmap"),
        ({"world_size": 2}, "for plan"),
        ({"quantize": loadstone.Quantization(skip=["nope"])}, "'nope'.*matches no module"),
        ({"quantize": loadstone.Quantization(skip=["*"])}, "would change nothing"),
    ],
)
def test_a_bad_option_is_named_before_any_weight_is_read(llama, reads, options, message):
    with pytest.raises(OptionError, match=message):
        loadstone.load(llama, **{"mmap": False, **options})
    assert sum(size for name, _, size in reads if name == "model.safetensors") < 4096


@pytest.mark.parametrize(
    "options", [{"attn_implementation": "fast"}, {"model_kwargs": {"fast": 1}}]
)
def test_what_the_class_refuses_is_a_loadstone_error(llama, options):
    with pytest.raises(LoadstoneError, match="Cannot build LlamaForCausalLM.*fast"):
        loadstone.load(llama, **options)


def test_loads_leave_no_trace_and_run_in_threads(tmp_path):
    work = [
        (saved(tmp_path / family, family), options)
        for family in ("llama", "gpt2", "t5")
        for options in ({"dtype": "bf16"}, {"quantize": "int4"}, {"weights": False, "seed": 0})
    ]

    def state():
        with ThreadPoolExecutor(1) as pool:
            threads = torch.get_num_threads(), pool.submit(torch.get_num_threads).result()
        hooks = dict(torch.nn.modules.module._global_parameter_registration_hooks)
        return torch.get_default_dtype(), torch.get_rng_state().tolist(), threads, hooks

    before, environment = state(), dict(os.environ)
    in_turn = [loadstone.load(folder, **options) for folder, options in work]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda each: loadstone.load(each[0], **each[1]), work))
    assert (state(), dict(os.environ)) == (before, environment)
    for one, other in zip(in_turn, together, strict=True):
        assert_identical(one, other)


def test_the_callers_modes_do_not_leak_into_the_model(llama):
    with torch.inference_mode(), torch.device("meta"):
        model = loadstone.load(llama, dtype="bf16")
    assert_identical(model, reference(llama, dtype=torch.bfloat16))
    model(TOKENS, labels=TOKENS).loss.backward()
    assert model.lm_head.weight.grad.any()


def test_the_report_survives_copies_and_is_refused_for_other_models(llama):
    model = loadstone.load(llama, quantize="int8")
    report = loadstone.report(model)
    assert report.entries == loadstone.plan(llama, quantize="int8").entries
    assert report.timings["total"] >= report.timings["read"] > 0
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert loadstone.report(twin) == report
        assert torch.equal(outputs(twin), outputs(model))
    with pytest.raises(LoadstoneError, match="not loaded by Loadstone"):
        loadstone.report(reference(llama))


def test_a_loaded_model_saves_with_transformers(tmp_path):
    saved(tmp_path / "first", "mixtral")
    loadstone.load(tmp_path / "first").save_pretrained(tmp_path / "second")
    assert_identical(reference(tmp_path / "second"), reference(tmp_path / "first"))


URL = "https://me:hunter2@127.0.0.1/m"


def test_options_show_no_password():
    lora = loadstone.Lora(URL, name="a")
    request = loadstone.LoadRequest(URL, lora=[lora, URL], config=URL, model_kwargs={"a": (URL,)})
    assert repr(lora).startswith("Lora(source='https://127.0.0.1/m', weight=1.0,")
    assert "hunter2" not in repr(request)
    assert repr(request).count("127.0.0.1/m") == 5


@pytest.mark.parametrize(
    "options",
    [{"config": [URL]}, {"lora": {URL}}, {"dtype": URL}, {"model_class": URL}, {"revision": [URL]}],
)
def test_an_error_about_an_option_shows_no_password(llama, options):
    with pytest.raises(OptionError, match="127.0.0.1") as caught:
        loadstone.load(llama, **options)
    assert "hunter2" not in str(caught.value)
