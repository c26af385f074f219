"""`convert` writes what loading and saving would, from any source."""

import sys

import pytest
import torch

import loadstone
from loadstone import LoadstoneError, LoadstoneWarning, OptionError
from loadstone.cli import main
from tests.folders import assert_same_state, contents, forbid_rounding
from tests.llamas import (
    SPECIAL_TOKENS,
    assert_same_logits,
    fms_llama,
    hf_config,
    meta_folder,
    rank_of,
    write,
)
from tests.models import assert_identical, edit_json, edit_weights, reference, saved, tiny

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "t5", "whisper", "bert"])
@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "fp16"}, {"quantize": "int4"}, {"quantize": "int8", "dtype": "bf16"}],
    ids=str,
)
def test_convert_and_save_write_the_same_bytes(tmp_path, family, options):
    source = saved(tmp_path / "source", family)
    loadstone.save(loadstone.load(source, **options), tmp_path / "saved", max_shard_bytes=60_000)
    loadstone.convert(source, tmp_path / "converted", max_shard_bytes=60_000, **options)
    assert contents(tmp_path / "converted") == contents(tmp_path / "saved")


@pytest.mark.parametrize("quantize", [None, "int4", "int8"])
def test_weights_larger_than_a_block_are_written_in_pieces(tmp_path, quantize):
    source = saved(tmp_path / "source", "gpt2", n_layer=1, n_inner=9001)
    loadstone.convert(source, tmp_path / "out", quantize=quantize, staging_bytes=1 << 20)
    assert_same_state(loadstone.load(tmp_path / "out"), loadstone.load(source, quantize=quantize))


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_low_bit_folder_converts_to_itself(tmp_path, monkeypatch, family):
    loadstone.convert(saved(tmp_path / "source", family), tmp_path / "first", quantize="int4")
    forbid_rounding(monkeypatch)
    loadstone.convert(tmp_path / "first", tmp_path / "second")
    loadstone.save(loadstone.load(tmp_path / "first"), tmp_path / "third")
    first, second, third = (contents(tmp_path / name) for name in ("first", "second", "third"))
    assert first == second == third


def test_an_untied_pair_is_kept(llama, tmp_path):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    with pytest.warns(LoadstoneWarning, match="untied"):
        loadstone.convert(llama, tmp_path / "out")
    assert_identical(reference(tmp_path / "out"), reference(llama))


def fms_folder(folder, model):
    for rank in range(2):
        write(folder / f"rank_{rank:02}.pth", rank_of(model.state_dict(), rank, 2))
    return folder


@pytest.mark.parametrize("layout", ["meta", "fms"])
def test_rank_files_become_a_folder_for_transformers(tmp_path, layout):
    original, source = fms_llama(fused_weights=layout == "fms"), tmp_path / "source"
    if layout == "meta":
        meta_folder(source, original, ranks=2)
        config = {**SPECIAL_TOKENS, "max_position_embeddings": 512}
    else:
        fms_folder(source, original)
        config = hf_config()
    (source / "tokenizer.model").write_bytes(b"pieces")
    loadstone.convert(source, tmp_path / "dense", config=config)
    assert_same_logits(reference(tmp_path / "dense"), original)
    assert (tmp_path / "dense" / "tokenizer.model").read_bytes() == b"pieces"

    loadstone.convert(source, tmp_path / "low", config=config, quantize="int4")
    expected = loadstone.load(tmp_path / "dense", quantize="int4")
    assert_same_state(loadstone.load(tmp_path / "low"), expected)


def test_a_bin_file_becomes_safetensors_in_another_dtype(tmp_path):
    model = tiny("bart")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path / "source")
    torch.save(model.state_dict(), tmp_path / "source" / "pytorch_model.bin")
    loadstone.convert(tmp_path / "source", tmp_path / "out", dtype="bf16")
    expected = reference(tmp_path / "source", dtype=torch.bfloat16)
    assert_identical(reference(tmp_path / "out"), expected)


@pytest.mark.parametrize(
    ("value", "options"), [(1e6, {"dtype": "fp16"}), (torch.nan, {"quantize": "int4"})]
)
def test_a_value_that_does_not_fit_is_named_and_nothing_is_left(llama, tmp_path, value, options):
    edit_weights(llama, lambda tensors: tensors[UP][3].fill_(value))
    with pytest.raises(LoadstoneError, match=UP):
        loadstone.convert(llama, tmp_path / "out", **options)
    assert not contents(tmp_path / "out")


def test_bad_destinations_and_options_are_refused(llama, tmp_path):
    before = contents(llama)
    for folder, options, message in [
        (llama, {"quantize": "int4"}, "holds the source"),
        ("s3://bucket/model", {}, "a path on this machine"),
        ("", {}, "a path on this machine"),
        (tmp_path / "out", {"max_shard_bytes": "5GB"}, "max_shard_bytes"),
        (tmp_path / "out", {"strategy": "tp"}, "one process"),
        (tmp_path / "out", {"quantise": "int4"}, "quantize"),
    ]:
        with pytest.raises(OptionError, match=message):
            loadstone.convert(llama, folder, **options)
    assert contents(llama) == before


@pytest.mark.filterwarnings("default")
def test_the_command_converts(tmp_path, monkeypatch, capsys):
    source = fms_folder(tmp_path / "source", fms_llama())
    hf_config().save_pretrained(tmp_path / "config")

    def run(layout):
        arguments = [source, tmp_path / "out", "--from-layout", layout, "--quantize", "int8"]
        arguments += ["--dtype", "bf16", "--config", tmp_path / "config"]
        monkeypatch.setattr(sys, "argv", ["loadstone", "convert", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code

    assert run("fsm") != 0
    assert "fms" in capsys.readouterr().err
    assert not run("fms")
    assert "Saved LlamaForCausalLM" in capsys.readouterr().err
    expected = loadstone.load(source, config=hf_config(), quantize="int8", dtype="bf16")
    assert_same_state(loadstone.load(tmp_path / "out"), expected)
