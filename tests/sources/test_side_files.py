"""The files beside the weights, on their way into a saved folder."""

import json
import os

import peft
import pytest

import loadstone
from loadstone.checksums import known
from tests.models import reference

needs_modes = pytest.mark.skipif(os.name == "nt", reason="needs file modes")


@pytest.fixture(autouse=True)
def readable_by_default(llama):
    llama.chmod(0o755)
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def convert(source, out, **options):
    loadstone.convert(source, out, **options)


def load_and_save(source, out, **options):
    loadstone.save(loadstone.load(source, **options), out)


def mode_of(path):
    return path.stat().st_mode & 0o777


@needs_modes
@pytest.mark.parametrize("write", [convert, load_and_save])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_private_tokenizer_processor_and_generation_files_stay_private(
    llama, tmp_path, write, encoding
):
    private = "tokenizer_config.json", "preprocessor_config.json", "generation_config.json"
    for path in (llama / name for name in private):
        path.write_text(path.read_text() if path.exists() else "{}", encoding)
        path.chmod(0o600)
    (llama / "vocab.txt").write_text("a\n")
    write(llama, tmp_path / "out")
    assert [mode_of(tmp_path / "out" / name) for name in private] == [0o600] * 3
    assert mode_of(tmp_path / "out" / "vocab.txt") == 0o644


@needs_modes
def test_a_private_processor_config_that_an_adapter_overrides_stays_private(llama, tmp_path):
    adapter, name = tmp_path / "adapter", "processor_config.json"
    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(reference(llama), config).save_pretrained(adapter)
    (adapter / "preprocessor_config.json").write_text("{}")
    (llama / name).write_text('{"image_processor": {}, "kept": 1}')
    (llama / name).chmod(0o600)
    loadstone.convert(llama, tmp_path / "out", lora=adapter)
    assert json.loads((tmp_path / "out" / name).read_text()) == {"kept": 1}
    assert mode_of(tmp_path / "out" / name) == 0o600


def test_the_manifest_is_not_parsed_again_for_each_side_file(llama, tmp_path, monkeypatch):
    for number in range(20):
        (llama / f"note{number}.txt").write_text("text")
    loadstone.convert(llama, tmp_path / "saved")
    parsed, parse = [], known.read_manifest
    monkeypatch.setattr(known, "read_manifest", lambda folder: parsed.append(1) or parse(folder))
    loadstone.convert(tmp_path / "saved", tmp_path / "copy")
    assert len(parsed) < 10
