"""Files that are written from edited models, from edited tokenizers and under odd names."""

import json
import os
import sys

import peft
import pytest
import torch
from tokenizers import normalizers
from transformers import AutoModelForCausalLM

import loadstone
from loadstone import LoadstoneWarning, OptionError
from tests.gguf_plugin.llama_cpp_runner import llama_cpp_logits
from tests.gguf_plugin.tokenizer_carriers import ROWS, carrier, wrapped, written
from tests.gguf_plugin.trained_tokenizers import LLAMA3, TEXTS, Engine, byte_level, split
from tests.gguf_plugin.writing import original


def drop_layer(model):
    del model.model.layers[1]


def share_mlp(model):
    model.model.layers[1].mlp = model.model.layers[0].mlp


def narrow_mlp(model):
    model.model.layers[1].mlp = original("Llama", intermediate_size=32).model.layers[1].mlp


def miscount_layers(model):
    model.config.num_hidden_layers = 1


@pytest.mark.parametrize("edit", [drop_layer, share_mlp, narrow_mlp, miscount_layers])
def test_a_model_that_no_longer_fits_its_config_is_refused(tmp_path, edit):
    edit(model := original("Llama"))
    with pytest.raises(OptionError, match=r"model\.layers\.1\..*where the config has"):
        loadstone.save(model, tmp_path / "x.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*no tokenizer")
def test_a_pruned_model_is_written_once_its_config_says_so(tmp_path):
    del (model := original("Llama")).model.layers[1:]
    model.config.num_hidden_layers = 1
    loadstone.save(model, path := tmp_path / "x.gguf")
    expected = model(torch.tensor([[5, 6, 7]])).logits[0]
    torch.testing.assert_close(llama_cpp_logits(path, [5, 6, 7]), expected)


@pytest.mark.parametrize("load", [loadstone.load, AutoModelForCausalLM.from_pretrained])
def test_saving_a_resized_model_says_how_to_keep_its_added_tokens(tmp_path, load):
    model = load(carrier(tmp_path / "base", tokenizer := wrapped(byte_level())))
    tokenizer.add_tokens([f"<{i}>" for i in range(ROWS + 2 - len(tokenizer))])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with pytest.warns(LoadstoneWarning, match="resized from 448 to 450.*convert that folder"):
        loadstone.save(model, tmp_path / "x.gguf")
    assert Engine(tmp_path / "x.gguf").llama.n_vocab() == ROWS + 2

    tokenizer.chat_template = "mine"
    loadstone.save(model, tmp_path / "tuned")
    tokenizer.save_pretrained(tmp_path / "tuned")
    engine = written(tmp_path / "tuned")
    assert engine.encode("<40>") == tokenizer.encode("<40>")
    assert engine.metadata["tokenizer.chat_template"] == "mine"


@pytest.mark.filterwarnings("error::loadstone.LoadstoneWarning", "ignore:Setting `save_embedding")
def test_an_adapter_that_brings_its_added_tokens_needs_no_warning(tmp_path):
    base = carrier(tmp_path / "base", tokenizer := wrapped(byte_level()))
    tokenizer.add_tokens([f"<{i}>" for i in range(60)])
    tuned = AutoModelForCausalLM.from_pretrained(base)
    tuned.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    tuned = peft.get_peft_model(tuned, peft.LoraConfig(target_modules=["q_proj"]))
    for each in (tuned, tokenizer):
        each.save_pretrained(tmp_path / "adapter")
    loadstone.save(loadstone.load(base, lora=tmp_path / "adapter"), tmp_path / "x.gguf")
    assert Engine(tmp_path / "x.gguf").encode("<59>") == [len(tokenizer) - 1]


def with_class_of_gpt2(folder, tokenizer):
    path = carrier(folder, wrapped(tokenizer)) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    return folder


def test_a_tokenizer_class_does_not_drop_ignore_merges(tmp_path):
    tokenizer = byte_level(split(LLAMA3), ignore_merges=True)
    engine = written(with_class_of_gpt2(tmp_path, tokenizer))
    assert [engine.encode(text) for text in TEXTS] == [tokenizer.encode(text).ids for text in TEXTS]


def test_a_tokenizer_class_does_not_hide_a_normalizer(tmp_path):
    tokenizer = byte_level(normalizer=normalizers.Lowercase())
    with pytest.raises(OptionError, match="normalizer Lowercase"):
        written(with_class_of_gpt2(tmp_path, tokenizer))


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such names.")
def test_a_name_that_is_not_utf_8_is_written(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.gguf")
    loadstone.convert(carrier(tmp_path, wrapped(byte_level())), path)
    assert Engine(path.rename(tmp_path / "x.gguf")).metadata["general.name"] == "caf?"
