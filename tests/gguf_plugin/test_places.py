"""Files, folders, split files, the Hub and URLs."""

import shutil

import fsspec
import pytest
from gguf import GGMLQuantizationType as Type

import loadstone
from loadstone import CheckpointError, PluginManager
from tests.builtin.loopback import Reply, Server, bypass_proxies, file_reply, files_of
from tests.builtin.test_hub import hub, models  # noqa: F401
from tests.gguf_plugin.writing import write
from tests.models import assert_identical, reference, saved

REPO = "org/tiny-GGUF"
PARTS = [f"x-0000{n}-of-00003.gguf" for n in (1, 2, 3)]


@pytest.fixture
def split(tmp_path, tiny_llama):
    """As `llama-gguf-split --no-tensor-first-split` makes it: the first part has only metadata."""
    (tmp_path / "split").mkdir()
    options = {"split_max_tensors": 11, "small_first_shard": True}
    write(tmp_path / "split/x.gguf", tiny_llama, Type.Q8_0, **options)
    return tmp_path / "split"


def assert_loads(source, gguf_files, **options):
    model = loadstone.load(source, dtype="float32", dequantize=True, **options)
    assert_identical(model, gguf_files["Q8_0"][1])


def test_a_folder_with_one_model(gguf_files, tmp_path):
    shutil.copy(gguf_files["Q8_0"][0], tmp_path)
    for name in ("mmproj-model-f16.gguf", "imatrix.gguf"):
        (tmp_path / name).write_bytes(b"not the model")
    assert_loads(tmp_path, gguf_files)


def test_several_models_are_listed_and_not_taken_for_shards(gguf_files, tmp_path):
    for name in ("m.Q4_0.gguf", "m.Q4_1.gguf"):
        shutil.copy(gguf_files["Q8_0"][0], tmp_path / name)
    for source in (tmp_path, tmp_path / "*.gguf"):
        with pytest.raises(CheckpointError, match="several models: m.Q4_0.gguf, m.Q4_1.gguf"):
            loadstone.plan(source)
    assert_loads(tmp_path / "*Q4_1*", gguf_files)


def test_the_files_of_another_model_beside_it_are_not_used(gguf_files, tmp_path):
    saved(tmp_path, "gpt2")
    path = shutil.copy(gguf_files["Q8_0"][0], tmp_path)
    assert_loads(path, gguf_files)
    assert loadstone.load(path).generation_config.eos_token_id is None
    assert_identical(loadstone.load(tmp_path), reference(tmp_path))
    assert loadstone.plan(tmp_path, weights=False).model_class == "GPT2LMHeadModel"


def test_the_config_alone(gguf_files, llama):
    path = gguf_files["Q8_0"][0]
    assert loadstone.load(path, weights=False).lm_head.weight.shape == (384, 64)
    assert loadstone.plan(llama, config=path, weights=False)["lm_head.weight"].shape == (384, 64)
    assert loadstone.load(path, config={"rms_norm_eps": 0.5}).model.norm.variance_epsilon == 0.5


@pytest.mark.parametrize("source", ["", PARTS[0], PARTS[2], "x-*.gguf"])
def test_any_part_stands_for_a_split_file(gguf_files, split, source):
    assert_loads(split / source, gguf_files)


def test_parts_that_are_absent_renamed_or_of_another_split(split, tiny_llama, tmp_path):
    shutil.copy(split / PARTS[1], tmp_path / "alone.gguf")
    with pytest.raises(CheckpointError, match="part 2 of 3.*must end in -00002-of-00003.gguf"):
        loadstone.plan(tmp_path / "alone.gguf")
    write(tmp_path / "x.gguf", tiny_llama, split_max_tensors=14, small_first_shard=True)
    shutil.copy(tmp_path / PARTS[2], split)
    with pytest.raises(CheckpointError, match="21 tensors, and the 3 parts hold 18"):
        loadstone.plan(split)
    (split / PARTS[2]).unlink()
    with pytest.raises(CheckpointError, match=f"split into 3 files.*{PARTS[2]}"):
        loadstone.plan(split / PARTS[0])


def test_a_hub_repository_with_several_files(hub, gguf_files, split, monkeypatch):  # noqa: F811
    monkeypatch.setattr("tests.builtin.hub_server._LARGE", (".gguf",))
    files = {f"m-{kind}.gguf": path.read_bytes() for kind, (path, _) in gguf_files.items()}
    hub.publish(
        REPO, {**files, **files_of(split, "big/"), "config.json": b'{"model_type": "llama"}'}
    )
    with pytest.raises(CheckpointError, match="several models: m-Q4_0.gguf, m-Q8_0.gguf"):
        loadstone.plan(REPO)
    with pytest.raises(CheckpointError, match="no such file. It has: .*m-Q4_0.gguf"):
        loadstone.plan(f"{REPO}/m-Q5_0.gguf")
    with pytest.raises(CheckpointError, match="Nor is there a file or folder modles/a/m.gguf"):
        loadstone.plan("modles/a/m.gguf")
    assert loadstone.plan(f"{REPO}/*Q4_0*").format == "gguf"
    assert hub.downloads() == []
    assert_loads(f"{REPO}/m-Q8_0.gguf", gguf_files)
    assert_loads(REPO, gguf_files, subfolder="m-Q8_0.gguf", local_files_only=True)
    assert hub.downloads() == ["m-Q8_0.gguf"]
    assert_loads(f"{REPO}/big/{PARTS[0]}", gguf_files)
    assert hub.downloads() == [*(f"big/{name}" for name in PARTS), "m-Q8_0.gguf"]


def test_an_object_store(gguf_files, split):
    store = fsspec.filesystem("memory")
    store.pipe(files_of(split, "/gguf/"))
    try:
        assert_loads("memory://gguf", gguf_files)
    finally:
        store.rm("/gguf", recursive=True)


def test_a_web_server_that_lists_nothing(gguf_files, split, tiny_llama, monkeypatch):
    keys = {"tokenizer.ggml.tokens": [f"{n:060}" for n in range(40_000)]}
    rest = {"ballast": tiny_llama.lm_head.weight.detach().repeat(64, 1).numpy()}
    write(split / "long.gguf", tiny_llama, keys=keys, tensors=rest)
    files = files_of(split, "/")
    bypass_proxies(monkeypatch)
    with Server(lambda r: file_reply(r, files[r.path]) if r.path in files else Reply(404)) as web:
        assert_loads(f"{web.url}/{PARTS[0]}", gguf_files)
        loadstone.plan(f"{web.url}/long.gguf")
    assert web.sent("long.gguf") < 4 << 20 < len(files["/long.gguf"]) // 2
    # The first 64 KiB, then 1 MiB at a time. Asking for a size takes one byte.
    assert sum(r.sent > 1 for r in web.log if r.path == "/long.gguf") == 4


@pytest.mark.parametrize("options", [{}, {"weights": False}])
def test_the_core_alone_says_what_to_install(gguf_files, monkeypatch, options):
    monkeypatch.setenv("LOADSTONE_DISABLE_PLUGINS", "gguf")
    path = gguf_files["Q8_0"][0]
    for source in (path, path.parent):
        with pytest.raises(CheckpointError, match=r"pip install \./plugins/gguf"):
            loadstone.plan(source, plugins=PluginManager(), **options)
