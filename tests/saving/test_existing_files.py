"""What a save does to the files in its folder, and to the tokenizer that an adapter brings."""

import json
import os
import shutil
import stat

import peft
import pytest
import torch
import transformers

import loadstone
from loadstone import LoadstoneWarning, OptionError
from tests.folders import contents, word_tokenizer
from tests.models import outputs, randomised, reference, saved, tiny

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes")


@pytest.fixture
def source(llama):
    word_tokenizer("abc", eos_token="</s>", chat_template="base").save_pretrained(llama)
    (llama / "preprocessor_config.json").write_text('{"size": 1}')
    (llama / "README.md").write_text("card")
    return llama


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def adapter(source, tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"])
    randomised(peft.get_peft_model(reference(source), config)).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def tokenizer_in(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


# The tokenizer in the target


@pytest.mark.parametrize("before", ["nothing", "transformers", "loadstone", "in place"])
def test_an_edited_tokenizer_stays(source, out, before):
    model, edited = loadstone.load(source), tokenizer_in(source)
    edited.add_tokens(["<tool>"])
    edited.chat_template = "mine"
    out = source if before == "in place" else out
    if before == "transformers":
        model.save_pretrained(out)
    elif before == "loadstone":
        loadstone.save(model, out)
    edited.save_pretrained(out)
    for _ in range(2):
        with pytest.warns(LoadstoneWarning, match="keeps .*tokenizer.json"):
            loadstone.save(model, out)
        assert tokenizer_in(out).get_vocab() == edited.get_vocab()
        assert tokenizer_in(out).chat_template == "mine"
        assert (out / "preprocessor_config.json").exists()


@pytest.mark.filterwarnings("ignore:.* keeps .*which you added")
@pytest.mark.parametrize("resized", [False, True])
def test_a_tokenizer_made_for_this_model_stays(source, out, resized):
    model, own = loadstone.load(source), word_tokenizer("uvwxyz")
    if resized:
        model.resize_token_embeddings(len(own))
        model.save_pretrained(out)
    own.save_pretrained(out)
    for _ in range(2):
        loadstone.save(model, out)
        assert tokenizer_in(out).get_vocab() == own.get_vocab()


@pytest.mark.parametrize("writer", ["transformers", "loadstone, then edited"])
@pytest.mark.parametrize(("family", "words"), [("llama", "xyz"), ("bert", "abc")])
def test_another_models_tokenizer_is_moved_aside(source, out, tmp_path, writer, family, words):
    other = word_tokenizer(words, chat_template={"default": "other", "tools": "other"})
    other.save_pretrained(saved(tmp_path / "other", family, seed=1))
    if writer == "transformers":
        shutil.copytree(tmp_path / "other", out)
    else:
        loadstone.convert(tmp_path / "other", out)
    (out / "special_tokens_map.json").write_text('{"eos_token": "<s>"}')
    with pytest.warns(LoadstoneWarning, match="of another model. They are now in"):
        loadstone.convert(source, out)
    found = tokenizer_in(out)
    assert found.get_vocab() == tokenizer_in(source).get_vocab()
    assert (found.eos_token, found.chat_template) == ("</s>", "base")
    (aside,) = out.glob(".loadstone.replaced/*/special_tokens_map.json")
    assert aside.read_text() == '{"eos_token": "<s>"}'


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_model_without_a_tokenizer_does_not_inherit_one(source, out, family):
    loadstone.convert(source, out)
    with pytest.warns(LoadstoneWarning, match="of another model"):
        loadstone.save(tiny(family), out)
    assert not list(out.glob("tokenizer*"))


@pytest.mark.parametrize("same_weights", [False, True])
def test_the_weights_tell_a_siblings_settings_from_an_edit(source, out, same_weights):
    saved(out, seed=0 if same_weights else 1)
    word_tokenizer("abc", eos_token="<s>").save_pretrained(out)
    with pytest.warns(LoadstoneWarning, match="keeps" if same_weights else "of another model"):
        loadstone.convert(source, out)
    assert tokenizer_in(out).eos_token == ("<s>" if same_weights else "</s>")


@pytest.mark.parametrize("in_place", [False, True])
def test_an_edited_generation_config_stays_unless_the_models_changed_too(source, out, in_place):
    model, out = loadstone.load(source), source if in_place else out
    loadstone.save(model, out)
    transformers.GenerationConfig(max_new_tokens=9).save_pretrained(out)
    with pytest.warns(LoadstoneWarning, match="keeps generation_config.json"):
        loadstone.save(model, out)
    assert reference(out).generation_config.max_new_tokens == 9
    model.generation_config.max_new_tokens = 5
    with pytest.warns(LoadstoneWarning, match="generation_config.json unlike"):
        loadstone.save(model, out)
    assert reference(out).generation_config.max_new_tokens == 5
    assert len(list(out.glob(".loadstone.replaced/*/generation_config.json"))) == 1


def test_an_edited_card_stays_and_an_earlier_models_files_go(source, out, tmp_path):
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling" / "config.json").write_text("{}")
    loadstone.convert(source, out)
    (out / "README.md").write_text("mine")
    shutil.rmtree(source / "1_Pooling")
    loadstone.convert(source, out)
    assert (out / "README.md").read_text() == "mine"
    assert not (out / "1_Pooling").exists()


def test_a_save_in_place_does_not_make_the_users_files_the_models(source, tmp_path):
    (source / "train.py").write_text("mine")
    other = shutil.copytree(source, tmp_path / "other", ignore=shutil.ignore_patterns("train.py"))
    loadstone.save(loadstone.load(source), source)
    loadstone.convert(other, source)
    assert (source / "train.py").read_text() == "mine"


# Adapters


def test_an_adapters_files_override_the_bases_one_by_one(source, adapter, out):
    (source / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    trained = word_tokenizer("abc", eos_token="</s>")
    trained.add_special_tokens({"eos_token": "<end>", "pad_token": "b"})
    trained.save_pretrained(adapter)
    loadstone.convert(adapter, out)
    found = tokenizer_in(out)
    assert (found.eos_token, found.chat_template) == ("<end>", "base")
    assert contents(out)["README.md"] == b"card"
    assert contents(out)["preprocessor_config.json"] == b'{"size": 1}'
    for model in (
        reference(out),
        loadstone.load(adapter),
        loadstone.load(adapter, merge_lora=False),
    ):
        assert (model.config.eos_token_id, model.config.pad_token_id) == (6, 4)
        assert model.generation_config.eos_token_id == [6, 2]


def test_an_adapters_generation_config_and_inline_template_win(source, adapter, out):
    transformers.GenerationConfig(eos_token_id=[5, 2], max_new_tokens=9).save_pretrained(adapter)
    config = json.loads((source / "tokenizer_config.json").read_text())
    (adapter / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "new"}))
    loadstone.save(loadstone.load(source, lora=adapter), out)
    settings = reference(out).generation_config
    assert (settings.eos_token_id, settings.max_new_tokens) == ([5, 2], 9)
    assert tokenizer_in(out).chat_template == "new"


def test_an_adapters_feature_extractor_wins_over_a_section_of_the_bases(source, adapter, out):
    kind = transformers.WhisperFeatureExtractor
    sections = {"feature_extractor": kind(chunk_length=30).to_dict()}
    (source / "processor_config.json").write_text(json.dumps(sections))
    kind(chunk_length=10).save_pretrained(adapter)
    loadstone.convert(adapter, out)
    assert kind.from_pretrained(out).chunk_length == 10


def test_a_model_and_an_adapter_are_never_put_in_one_folder(source, adapter, out):
    shutil.copytree(adapter, out)
    before = [contents(each) for each in (source, adapter, out)]
    merged, attached = (loadstone.load(adapter, merge_lora=merge) for merge in (True, False))
    for write, message in [
        (lambda: loadstone.convert(adapter, adapter), "holds the adapter"),
        (lambda: loadstone.convert(source, adapter, lora=adapter), "holds the adapter"),
        (lambda: loadstone.convert(adapter, source), "holds the source"),
        (lambda: loadstone.convert(adapter, out), "holds an adapter"),
        (lambda: loadstone.save(merged, out), "holds an adapter"),
        (lambda: loadstone.save(attached, source), "holds a whole model"),
    ]:
        with pytest.raises(OptionError, match=message):
            write()
    assert [contents(each) for each in (source, adapter, out)] == before


@pytest.mark.filterwarnings("ignore:.*holds a model and an adapter")
@pytest.mark.parametrize("merged", [False, True])
def test_an_adapter_beside_the_source_travels_unless_it_is_merged(source, adapter, out, merged):
    for path in adapter.glob("adapter_*"):
        shutil.copy(path, source)
    loadstone.convert(source, out, lora=adapter if merged else None)
    assert (out / "adapter_config.json").exists() != merged
    torch.testing.assert_close(outputs(reference(out)), outputs(reference(source)))
    model = peft.PeftModel.from_pretrained(loadstone.load(source), source).merge_and_unload()
    with pytest.raises(OptionError, match="holds an adapter"):
        loadstone.save(model, source)
    loadstone.save(model, out)
    torch.testing.assert_close(outputs(reference(out)), outputs(model))


def test_the_model_that_config_names_is_no_target(source, tmp_path):
    with pytest.raises(OptionError, match="holds the model of config="):
        loadstone.convert(saved(tmp_path / "weights", seed=1), source, config=source)


# Modes


def modes(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder).as_posix(): stat.S_IMODE(path.stat().st_mode) for path in files
    }


@posix
@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("umask", [0o077, 0o002])
def test_new_files_follow_the_umask_and_replaced_ones_keep_their_modes(
    adapter, out, attached, umask
):
    model, before = loadstone.load(adapter, merge_lora=not attached), os.umask(umask)
    try:
        loadstone.save(model, out)
        assert set(modes(out).values()) == {0o666 & ~umask}
        for name in modes(out):
            (out / name).chmod(0o640)
        loadstone.save(model, out, max_shard_bytes=100_000)
    finally:
        os.umask(before)
    assert set(modes(out).values()) == {0o640}
