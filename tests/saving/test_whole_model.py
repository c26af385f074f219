"""A written folder has all of its source that is not a weight file being replaced."""

import copy
import json
import os
import pickle
import shutil
import warnings

import fsspec
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import loadstone
from loadstone import CheckpointError, LoadstoneWarning, Quantization
from tests.builtin.test_hub import REPO, hub, models  # noqa: F401
from tests.folders import contents, encodings, word_tokenizer
from tests.models import assert_identical, edit_json, edit_weights, outputs, reference, saved, tiny
from tests.saving import round_trip
from tests.saving.round_trip import Dense, Int4
from tests.sweep.shrink import tiny_model

unused_is_expected = pytest.mark.filterwarnings("ignore:.*does not use these tensors")
UP = "model.layers.1.mlp.up_proj.weight"


def by_convert(source, out, **options):
    loadstone.convert(source, out, **options)
    return out


def by_save(source, out, **options):
    loadstone.save(loadstone.load(source, **options), out)
    return out


both_ways = pytest.mark.parametrize("write", [by_convert, by_save])


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def config_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("MixtralForCausalLM", Int4.SAME),
        ("T5ForConditionalGeneration", Int4.SAME),
        ("ViTForImageClassification", Int4.SAME),
        ("CLIPModel", Int4.SAME),
        ("WhisperForConditionalGeneration", Int4.SAME),
        ("Gemma3ForConditionalGeneration", Int4.SAME),
        ("MarianMTModel", Int4.SAME),
        ("GPT2LMHeadModel", Int4.ANNOUNCED),
        ("Dinov2ForImageClassification", Int4.ANNOUNCED),
    ],
)
def test_a_model_of_each_kind_makes_the_round_trip(tmp_path, name, verdict):
    kind, source = getattr(transformers, name), tmp_path / "source"
    round_trip.publish(kind, source)
    assert round_trip.dense_round_trip(source, tmp_path / "dense") == round_trip.Outcome(Dense.KEPT)
    outcome = round_trip.int4_round_trip(kind, source, tmp_path / "int4")
    assert outcome.verdict is verdict, outcome.detail


# Files

TRAVELLING = {
    "LICENSE": b"terms",
    "README.md": b"card",
    "assets/plot [1].png": b"\x89PNG",
    "modules.json": b"[]",
    "1_Pooling/config.json": b"{}",
    "2_Dense/config.json": b'{"in_features": 64}',
    "2_Dense/pytorch_model.bin": b"a pipeline's own weights",
    "speech_tokenizer/config.json": b'{"model_type": "mimi"}',
    "speech_tokenizer/model.safetensors": b"another model",
    "scheduler/scheduler_config.json": b"{}",
    "spk_dict.pt": b"voices",
    "model_head.pkl": b"a classifier",
    "reward_model.pt": b"a head",
    "head/model.safetensors": b"another",
    "language_model/5gram.bin": b"mmap lm" * 50_000,
    "original/tokenizer.model": b"pieces",
}
STAYING_BEHIND = [
    *("pytorch_model.bin", "tf_model.h5", "model.fp16.safetensors", "model.onnx", "tiny-Q4_0.gguf"),
    *("pytorch_model.bin.index.json", "original/consolidated.00.pth", "onnx/config.json"),
    *("optimizer.pt", "rng_state_0.pth", "training_args.bin", "trainer_state.json"),
    *("checkpoint-5/notes.txt", ".env", ".git/config", "wandb/key", "quantize_config.json"),
]


@both_ways
def test_other_files_travel_but_no_copy_of_the_weights_or_training_state(llama, tmp_path, write):
    expected = {*contents(llama), *TRAVELLING, "loadstone.json"}
    shutil.copytree(llama, tmp_path / "best")
    shutil.move(tmp_path / "best", llama / "best")
    put(llama, TRAVELLING | dict.fromkeys(STAYING_BEHIND, b"{}") | {"SHA256SUMS": b""})
    out = write(llama, tmp_path / "out", quantize="int4")
    found = {p.relative_to(out).as_posix() for p in out.rglob("*") if p.is_file()}
    assert found - {".loadstone.lock"} == expected
    assert TRAVELLING.items() <= contents(out).items()


def test_a_file_that_is_a_copy_only_by_its_size_is_named(llama, tmp_path):
    torch.save(tensors_in(llama), llama / "ema.bin")
    with pytest.warns(LoadstoneWarning, match="without ema.bin .* another copy of the weights"):
        assert "ema.bin" not in contents(by_convert(llama, tmp_path / "out"))


def test_a_model_of_transformers_takes_the_files_of_its_own_source_only(llama, tmp_path):
    put(llama, TRAVELLING)
    loadstone.save(reference(llama), tmp_path / "out")
    assert TRAVELLING.items() <= contents(tmp_path / "out").items()
    saved(llama / "small", vocab_size=30)
    with pytest.warns(LoadstoneWarning, match="holds another model"):
        loadstone.save(reference(llama, subfolder="small"), tmp_path / "small")
    assert "LICENSE" not in contents(tmp_path / "small")


@pytest.mark.skipif(os.name == "nt", reason="needs links and modes")
def test_a_private_file_stays_private_and_a_loop_of_links_ends(llama, tmp_path):
    put(llama, {"docs/keys.json": b"{}"})
    (llama / "docs" / "keys.json").chmod(0o600)
    (llama / "docs" / "self").symlink_to(llama / "docs")
    (copied,) = (by_save(llama, tmp_path / "out") / "docs").iterdir()
    assert (copied.name, copied.stat().st_mode & 0o777) == ("keys.json", 0o600)


def test_files_travel_from_an_object_store(llama, tmp_path):
    put(llama, TRAVELLING)
    store, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    store.pipe({f"{root}/{name}": data for name, data in contents(llama).items()})
    model = loadstone.load(f"memory://{root}")
    store.rm(root, recursive=True)
    loadstone.save(model, tmp_path / "out")
    assert TRAVELLING.items() <= contents(tmp_path / "out").items()


def test_a_lone_file_takes_nothing_from_the_folder_that_it_happens_to_lie_in(llama, tmp_path):
    put(tmp_path / "downloads", {"taxes.pdf": b"private", "photos/me.png": b"private"})
    weights = shutil.copy(llama / "model.safetensors", tmp_path / "downloads")
    assert b"private" not in contents(by_convert(weights, tmp_path / "out", config=llama)).values()
    put(llama, TRAVELLING)
    out = by_convert(llama / "model.safetensors", tmp_path / "whole")
    assert TRAVELLING.items() <= contents(out).items()


@pytest.mark.skipif(os.name == "nt", reason="needs links")
def test_links_are_followed_within_a_cache_and_not_out_of_the_model(llama, tmp_path):
    put(llama, {"LICENSE": b"terms"})
    put(tmp_path, {"id_rsa": b"private"})
    (snapshot := tmp_path / "snapshot").mkdir()
    for path in (*llama.iterdir(), tmp_path / "id_rsa"):
        (snapshot / path.name).symlink_to(path)
    with pytest.warns(LoadstoneWarning, match="without id_rsa .* outside the model"):
        found = contents(by_convert(snapshot, tmp_path / "out"))
    assert found["LICENSE"] == b"terms"
    assert b"private" not in found.values()


@pytest.mark.parametrize("twin", [lambda model: model, copy.deepcopy])
@pytest.mark.parametrize("gone", [False, True])
def test_the_files_are_those_of_the_load(llama, tmp_path, twin, gone):
    word_tokenizer("abc").save_pretrained(llama)
    put(llama, TRAVELLING)
    before, model = contents(llama), twin(loadstone.load(llama))
    shutil.rmtree(llama)
    if not gone:
        word_tokenizer("xyz").save_pretrained(saved(llama, seed=1))
    loadstone.save(model, tmp_path / "out")
    for name in ("tokenizer.json", "tokenizer_config.json", *TRAVELLING):
        assert contents(tmp_path / "out")[name] == before[name]


def test_a_large_file_is_copied_only_if_it_is_unchanged(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone.sources.companions.HELD_BYTES", 1000)
    put(llama, {"voices.dat": bytes(2000), "other.dat": bytes(2000)})
    model = loadstone.load(llama)
    put(llama, {"voices.dat": bytes(2001)})
    with pytest.warns(LoadstoneWarning, match="without voices.dat .* changed"):
        loadstone.save(model, tmp_path / "out")
    assert contents(tmp_path / "out")["other.dat"] == bytes(2000)


@pytest.mark.parametrize(
    ("name", "damaged"),
    [("spk_dict.pt", b"voicez"), ("spk_dict.pt", b"voi"), ("modules.json", b"[")],
)
def test_a_damaged_file_gets_no_fresh_hash(llama, tmp_path, name, damaged):
    put(llama, {"spk_dict.pt": b"voices", "modules.json": b"[1, 2]", "LICENSE": b"terms"})
    first = by_convert(llama, tmp_path / "first")
    put(first, {"modules.json": b"[1]", "LICENSE": b"free", name: damaged})
    with pytest.raises(CheckpointError, match=name):
        by_convert(first, tmp_path / "second")
    with pytest.warns(LoadstoneWarning, match=f"without {name} of"):
        assert contents(by_save(first, tmp_path / "second"))["LICENSE"] == b"free"


def test_a_pickle_holds_nothing_of_the_source(llama):
    put(llama, {"LICENSE": b"terms of the source"})
    data = pickle.dumps(loadstone.load(llama, token="hf_secret"))
    assert b"terms of the source" not in data
    assert b"hf_secret" not in data


def test_filling_a_model_from_bare_weights_keeps_its_tokenizer(llama, tmp_path):
    word_tokenizer("abc").save_pretrained(llama)
    model = loadstone.load_into(loadstone.load(llama), saved(tmp_path / "step", seed=1))
    loadstone.save(model, tmp_path / "out")
    assert contents(tmp_path / "out")["tokenizer.json"] == contents(llama)["tokenizer.json"]


# Tensors

EXTRA = {
    "mtp.fc.weight": torch.randn(8, 64).half(),
    "model.layers.2.eh_proj.weight": torch.randn(9),
}


def assert_has(folder, tensors):
    found = tensors_in(folder)
    for name, tensor in tensors.items():
        assert found[name].dtype == tensor.dtype
        assert torch.equal(found[name], tensor)


@unused_is_expected
@both_ways
@pytest.mark.parametrize("options", [{}, {"quantize": "int4", "dtype": "bf16"}], ids=str)
def test_ignored_tensors_are_written_back_unchanged(llama, tmp_path, write, options):
    edit_weights(llama, lambda tensors: tensors | EXTRA)
    assert_has(write(llama, tmp_path / "out", **options), EXTRA)


@unused_is_expected
@pytest.mark.parametrize("held_bytes", [0, 1 << 20])
def test_ignored_tensors_outlive_saves_in_place(llama, tmp_path, monkeypatch, held_bytes):
    monkeypatch.setattr("loadstone.saving.ignored_tensors.HELD_BYTES", held_bytes)
    edit_weights(llama, lambda tensors: tensors | EXTRA)
    model, other = loadstone.load(llama), loadstone.load(llama, quantize="int8")
    for each, folder in (model, llama), (other, llama), (model, llama), (model, tmp_path / "out"):
        loadstone.save(each, folder)
        assert_has(folder, EXTRA)


@unused_is_expected
def test_ignored_tensors_outlive_the_hubs_cache(hub, llama, tmp_path):  # noqa: F811
    edit_weights(llama, lambda tensors: tensors | EXTRA)
    hub.publish(REPO, contents(llama))
    model = loadstone.load(REPO, cache_dir=tmp_path / "own")
    shutil.rmtree(tmp_path / "own")
    with warnings.catch_warnings(action="ignore"):
        loadstone.save(model, tmp_path / "out")
    assert_has(tmp_path / "out", EXTRA)


@unused_is_expected
def test_another_models_ignored_tensors_are_not_taken(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("loadstone.saving.ignored_tensors.HELD_BYTES", 0)
    edit_weights(llama, lambda tensors: tensors | EXTRA)
    model = loadstone.load(llama)
    edit_weights(llama, lambda tensors: tensors | {name: t + 1 for name, t in EXTRA.items()})
    with pytest.warns(LoadstoneWarning, match="without .*mtp.fc.weight"):
        loadstone.save(model, tmp_path / "out")
    assert not EXTRA.keys() & tensors_in(tmp_path / "out").keys()


@unused_is_expected
@pytest.mark.parametrize(
    ("options", "name"),
    [({"config": {"num_hidden_layers": 1}}, UP), ({"model_class": "AutoModel"}, "lm_head.weight")],
)
def test_what_the_caller_leaves_out_stays_only_in_place(llama, tmp_path, options, name):
    expected = {name: tensors_in(llama)[name].clone()}
    assert name not in tensors_in(by_save(llama, tmp_path / "out", **options))
    assert_has(by_save(llama, llama, **options), expected)


@pytest.mark.parametrize("options", [{}, {"quantize": "int4"}], ids=str)
def test_convert_keeps_each_tensors_dtype(tmp_path, options):
    source = saved(tmp_path / "source", dtype=torch.bfloat16)
    own = {"model.norm.weight": torch.randn(64), "lm_head.weight": torch.randn(128, 64).half()}
    edit_weights(source, lambda tensors: tensors | own)
    report = loadstone.convert(source, tmp_path / "out", **options)
    assert_has(tmp_path / "out", own)
    assert report["model.norm.weight"].dtype == "float32"
    cast = by_convert(source, tmp_path / "cast", dtype="bf16", **options)
    assert_has(cast, {name: tensor.bfloat16() for name, tensor in own.items()})


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): t for name, t in tensors.items()}


@both_ways
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("bert", renamed("LayerNorm.weight", "LayerNorm.gamma")),
        ("gpt2", renamed("transformer.", "")),
        ("gpt2", lambda found: found | {"lm_head.weight": found["transformer.wte.weight"].clone()}),
        ("bart", renamed("model.shared", "model.decoder.embed_tokens")),
        ("mixtral", renamed("block_sparse_moe", "mlp")),
        ("mixtral", lambda _: {n: t.clone() for n, t in tiny("mixtral").state_dict().items()}),
    ],
    ids=["legacy", "no prefix", "tie twice", "other tie", "half renamed", "stacked experts"],
)
def test_tensors_keep_the_names_that_the_source_published(tmp_path, write, family, change):
    source = saved(tmp_path / "source", family)
    edit_weights(source, change)
    out = write(source, tmp_path / "out")
    assert tensors_in(out).keys() == tensors_in(source).keys()
    assert_has(out, tensors_in(source))


def test_stacked_experts_are_split_for_the_readers_of_low_bit_ones(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path / "source", save_original_format=False)
    out = by_convert(tmp_path / "source", tmp_path / "out", quantize="int4")
    torch.testing.assert_close(
        outputs(reference(out)), outputs(loadstone.load(out)), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize(
    "wrap", [checkpoint_wrapper, torch.nn.DataParallel, lambda m: torch.compile(m, backend="eager")]
)
def test_wrappers_leave_no_trace(llama, tmp_path, wrap, quantize):
    model = loadstone.load(llama, quantize=quantize, device="cpu")
    loadstone.save(model, tmp_path / "plain")
    model.model.layers[0].mlp = wrap(model.model.layers[0].mlp)
    model.model.layers[1] = checkpoint_wrapper(wrap(model.model.layers[1]))
    names = [name for name, _ in model.named_modules()]
    loadstone.save(wrap(model), tmp_path / "wrapped")
    assert contents(tmp_path / "wrapped") == contents(tmp_path / "plain")
    assert [name for name, _ in model.named_modules()] == names


def test_towers_stay_dense_unless_asked_for(tmp_path):
    tiny_model(transformers.LlavaForConditionalGeneration, unit=32).save_pretrained(tmp_path)
    plan = loadstone.plan(tmp_path, quantize="int4")
    low_bit = {entry.name.split(".")[1] for entry in plan.entries if entry.encoding}
    assert low_bit == {"language_model"}
    assert plan["model.multi_modal_projector.linear_1.weight"].dense_reason == "tower"
    model = loadstone.load(tmp_path, quantize=Quantization(towers=True))
    low_bit = {name.split(".")[1] for name in encodings(model)}
    assert low_bit == {"language_model", "vision_tower", "multi_modal_projector"}


@pytest.mark.parametrize("name", ["SpeechT5ForSpeechToText", "CohereAsrForConditionalGeneration"])
def test_the_decoder_of_a_speech_model_is_no_tower(tmp_path, name):
    tiny_model(getattr(transformers, name), unit=32).save_pretrained(tmp_path)
    plan = loadstone.plan(tmp_path, quantize="int4")
    assert any(entry.encoding for entry in plan.entries if ".decoder." in entry.name)


@both_ways
def test_a_folder_that_transformers_cannot_open_is_announced(tmp_path, write):
    with pytest.warns(LoadstoneWarning, match="transformers cannot open .*out.* Conv1D"):
        write(saved(tmp_path / "source", "gpt2"), tmp_path / "out", quantize="int8")


# Configs

SCALING = {"type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 1024}


@pytest.fixture
def old_llama(llama):
    """With its config as transformers 4 wrote it."""
    old = {"rope_theta": 5e5, "rope_scaling": SCALING, "torch_dtype": "float32", "by": {"a": 1}}
    edit_json(llama / "config.json", ["rope_parameters", "dtype", "head_dim"], **old)
    edit_json(llama / "generation_config.json", transformers_version="4.40.0", do_sample=False)
    return llama


@both_ways
@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({}, {}),
        ({"dtype": "bf16"}, {"torch_dtype": "bfloat16"}),
        ({"config": {"rms_norm_eps": 0.5}}, None),
        ({"config": {"rope_theta": 1e6}}, None),
        ({"config": {"rope_scaling": YARN}}, None),
        ({"config": {"rope_scaling": None}}, None),
        ({"config": {"rope_parameters": {"rope_theta": 1e6}}}, {"rope_theta": 1e6}),
    ],
    ids=str,
)
def test_an_option_changes_only_its_own_field(old_llama, tmp_path, write, options, changed):
    out = write(old_llama, tmp_path / "out", **options)
    assert config_in(out) == config_in(old_llama) | (
        options["config"] if changed is None else changed
    )
    assert config_in(out, "generation_config.json") == config_in(
        old_llama, "generation_config.json"
    )
    assert_identical(reference(out), loadstone.load(old_llama, **options))


def test_an_edit_to_the_model_changes_only_its_own_field(old_llama, tmp_path):
    config = transformers.AutoConfig.from_pretrained(old_llama)
    config.rope_parameters["rope_theta"] = 1e6
    model = loadstone.load(old_llama, config=config)
    model.resize_token_embeddings(160, mean_resizing=False)
    model.config.by, model.generation_config.max_new_tokens = {"dtype": "mine"}, 7
    loadstone.save(model, out := tmp_path / "out")
    changed = {"rope_theta": 1e6, "vocab_size": 160, "by": {"dtype": "mine"}}
    assert config_in(out) == config_in(old_llama) | changed
    ours, theirs = (config_in(each, "generation_config.json") for each in (out, old_llama))
    assert ours == theirs | {"max_new_tokens": 7}
    assert_identical(reference(out), model)


@pytest.mark.parametrize("override", [{"rope_scaling": YARN}, {"rope_theta": 1e6}], ids=str)
def test_overriding_one_rope_setting_keeps_the_other(tmp_path, override):
    settings = {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e5}
    source = saved(tmp_path, rope_parameters=settings)
    expected = YARN | {"rope_theta": 5e5} if "rope_scaling" in override else settings | override
    assert loadstone.load(source, config=override).config.rope_parameters == expected


def test_an_edit_within_a_composite_config_stays_there(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny_model(transformers.LlavaForConditionalGeneration).save_pretrained(source)
    text = config_in(source)["text_config"] | {"rope_theta": 5e5}
    del text["rope_parameters"]
    edit_json(source / "config.json", text_config=text)
    by_convert(
        source, out, config={"text_config": {"rope_scaling": SCALING | {"rope_type": "linear"}}}
    )
    text["rope_scaling"] = SCALING | {"rope_type": "linear"}
    assert config_in(out) == config_in(source) | {"text_config": text}


def test_the_name_is_the_source_and_not_what_its_config_remembers(llama):
    edit_json(llama / "config.json", _name_or_path="someone/else")
    assert loadstone.load(llama).name_or_path == reference(llama).name_or_path
