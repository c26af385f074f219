"""Folders as people really have them."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import loadstone
from loadstone import CheckpointError, LoadstoneWarning
from tests.models import assert_identical, edit_json, edit_weights, reference, saved

INDEX = "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1\n"


@pytest.fixture
def sharded(tmp_path):
    return saved(tmp_path / "sharded", shard_size="20KB")


def shards(folder):
    return sorted(folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: POINTER, "Git LFS pointer"),
        (lambda data: b"", "empty"),
        (lambda data: data[:-1], "cut off"),
        (lambda data: data[:20], "cut off"),
        (lambda data: data[:4], "cut off"),
        (lambda data: data + b"\0", "follow its last tensor"),
        (lambda data: bytes(len(data)), "damaged"),
        (lambda data: b"<!DOCTYPE html><title>404</title>", "web page"),
        (None, "lacks"),
    ],
)
@pytest.mark.parametrize("indexed", [True, False])
def test_a_damaged_shard_is_named_with_its_cause(sharded, damage, cause, indexed):
    shard = shards(sharded)[2]
    shard.write_bytes(damage(shard.read_bytes())) if damage else shard.unlink()
    if not indexed:
        (sharded / INDEX).unlink()
    with pytest.raises(CheckpointError, match=cause) as error:
        loadstone.plan(sharded)
    assert shard.name in str(error.value)


def test_shards_load_with_no_index_and_q_k_v_apart(sharded):
    homes = json.loads((sharded / INDEX).read_text())["weight_map"]
    assert len({homes[f"model.layers.0.self_attn.{x}_proj.weight"] for x in "qkv"}) > 1
    expected = reference(sharded)
    (sharded / INDEX).unlink()
    assert_identical(loadstone.load(sharded), expected)


def test_the_index_decides_a_key_that_is_in_two_shards(sharded):
    expected, key = reference(sharded), "model.layers.0.mlp.up_proj.weight"
    for shard in shards(sharded):
        edit_weights(sharded, lambda t: t.setdefault(key, torch.zeros(96, 64)), shard.name)
    assert_identical(loadstone.load(sharded), expected)
    (sharded / INDEX).unlink()
    with pytest.raises(CheckpointError, match=f"{key} is in both"):
        loadstone.load(sharded)


@pytest.mark.parametrize("name", ["../x.safetensors", "/x.safetensors", "a/../../x", "C:\\x", 7])
def test_an_index_cannot_lead_outside_its_folder(sharded, name):
    edit_json(sharded / INDEX, weight_map={"lm_head.weight": name})
    with pytest.raises(CheckpointError, match="not a file inside its folder"):
        loadstone.load(sharded)


@pytest.mark.parametrize("name", ["model.safetensors", "weights.safetensors"])
def test_other_files_beside_the_weights_are_not_read(llama, reads, name):
    expected = reference(llama)
    (llama / "model.safetensors").rename(llama / name)
    others = ["training_args.bin", "optimizer.pt", "rng_state_0.pth", f"._{name}"]
    for other in others + ["consolidated.safetensors"] * (name == "model.safetensors"):
        (llama / other).write_bytes(b"not weights")
    assert_identical(loadstone.load(llama), expected)
    assert {file for file, _, _ in reads} == {name, "config.json", "generation_config.json"}


def test_two_sets_of_weights_are_not_guessed_between(llama):
    expected = reference(llama)
    shutil.copy(llama / "model.safetensors", llama / "last.safetensors")
    (llama / "model.safetensors").rename(llama / "best.safetensors")
    with pytest.raises(CheckpointError, match="best.safetensors, last.safetensors"):
        loadstone.load(llama)
    assert_identical(loadstone.load(llama / "best.safetensors"), expected)
    edit_json(llama / "config.json", transformers_weights="last.safetensors")
    assert_identical(loadstone.load(llama), expected)


def test_a_single_file_beside_an_index_is_warned_of(sharded, llama):
    expected = reference(sharded)
    save_file(
        {name: tensor + 1 for name, tensor in load_file(llama / "model.safetensors").items()},
        sharded / "model.safetensors",
    )
    with pytest.warns(LoadstoneWarning, match="earlier save"):
        assert_identical(loadstone.load(sharded), reference(sharded))
    assert_identical(loadstone.load(sharded / INDEX), expected)


def test_a_training_output_folder_lists_its_checkpoints(tmp_path):
    for step in (1000, 500):
        saved(tmp_path / f"checkpoint-{step}", seed=step)
    with pytest.raises(CheckpointError, match="checkpoint-500, checkpoint-1000"):
        loadstone.load(tmp_path)
    model = loadstone.load(tmp_path, subfolder="checkpoint-500")
    assert_identical(model, reference(tmp_path / "checkpoint-500"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_as_editors_save_it(sharded, encoding):
    expected = reference(sharded)
    for path in sharded.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_identical(loadstone.load(sharded), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"model_type": "llama",}', "config.json is not valid JSON.*line 1"),
        ("[]", "must hold a JSON object"),
        ('{"vocab_size": 1, "vocab_size": 2}', "'vocab_size' twice"),
        ('{"a":' * 65 + "1" + "}" * 65, "limit of 64 levels"),
        ("[" * 100_000, "limit of 64 levels"),
        ('{"model_type": "lama"}', "'lama'.*Did you mean 'llama'"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "(?s)not valid.*hidden_size"),
        ("{}", "no model_type"),
    ],
    ids=range(8),
)
def test_a_bad_config_says_why(llama, text, cause):
    (llama / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=cause):
        loadstone.load(llama)


def test_odd_paths_links_and_globs(sharded, tmp_path, monkeypatch):
    expected = reference(sharded)
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "my modèle [v2]"
    folder.mkdir()
    for path in sharded.iterdir():
        (folder / path.name).symlink_to(path)
    for source in ("~/my modèle [v2]/", folder / "model-*.safetensors", folder / "*"):
        assert_identical(loadstone.load(source), expected)
    shards(sharded)[0].unlink()
    with pytest.raises(CheckpointError, match="broken link"):
        loadstone.load(folder)


@pytest.mark.parametrize(
    "source", ["./lama", "lama/x/y", "llama/lama.safetensors", "~/lama", "l a"]
)
def test_a_mistyped_path_says_so(llama, monkeypatch, source):
    monkeypatch.chdir(llama.parent)
    with pytest.raises(CheckpointError, match="There is no file or folder"):
        loadstone.load(source)


@pytest.mark.parametrize(
    ("text", "hint"), [('{\n// mine\n"a": 1}', "no comments"), ('{"a": 1,\n}', "comma")]
)
def test_a_slip_in_edited_json_is_named(llama, text, hint):
    (llama / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=f"config.json is not valid JSON.*{hint}"):
        loadstone.plan(llama)


def test_the_config_as_the_source_points_to_its_folder(llama):
    with pytest.raises(CheckpointError, match="Give its folder as the source"):
        loadstone.plan(llama / "config.json")


@pytest.mark.skipif(os.name != "posix", reason="makes a symbolic link")
def test_a_circular_link_beside_the_weights_does_no_harm(llama):
    expected = reference(llama)
    (llama / "latest").symlink_to("latest")
    assert_identical(loadstone.load(llama), expected)
