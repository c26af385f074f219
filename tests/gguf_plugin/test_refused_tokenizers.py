"""Tokenizers that GGUF cannot hold, and sources whose tokenizer is missing or damaged."""

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from loadstone import CheckpointError, LoadstoneWarning, OptionError
from tests.gguf_plugin.tokenizer_carriers import (
    DIGITS,
    ROWS,
    assert_same_ids,
    carrier,
    wrapped,
    written,
)
from tests.gguf_plugin.trained_tokenizers import (
    LLAMA3,
    TEXTS,
    byte_level,
    sentencepiece_model,
    split,
)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"splitter": split(r"\w+|\W+")}, r"pre-tokenizer Split.*w\+"),
        ({"splitter": split(LLAMA3, "removed")}, "pre-tokenizer Split.*Removed"),
        ({"splitter": pre_tokenizers.ByteLevel(add_prefix_space=True)}, "add_prefix_space=true"),
        ({"splitter": pre_tokenizers.Whitespace()}, "pre-tokenizer Whitespace"),
        ({"splitter": pre_tokenizers.Metaspace()}, "byte_fallback"),
        ({"normalizer": normalizers.Lowercase()}, "normalizer Lowercase"),
        ({"splitter": DIGITS, "normalizer": normalizers.NFC()}, "NFC before .*smollm"),
        ({"ignore_merges": True}, "ignore_merges=True.*'Never'"),
    ],
)
def test_an_unknown_rule_is_refused_by_name(tmp_path, settings, named):
    with pytest.raises(OptionError, match=named):
        written(carrier(tmp_path, wrapped(byte_level(**settings))))
    assert not (tmp_path / "x.gguf").exists()


@pytest.mark.parametrize(
    "model",
    [models.WordPiece({"[UNK]": 0, "a": 1}), models.Unigram([("<unk>", 0.0), ("a", -1.0)], 0)],
)
def test_another_algorithm_is_refused_by_name(tmp_path, model):
    with pytest.raises(OptionError, match=f"a {type(model).__name__} model"):
        written(carrier(tmp_path, wrapped(Tokenizer(model))))


def test_more_than_one_token_before_a_text_is_refused(tmp_path):
    tokenizer = byte_level()
    ids = [(token, tokenizer.token_to_id(token)) for token in ("<|bos|>", "<|turn|>")]
    tokenizer.post_processor = processors.TemplateProcessing(
        "<|bos|> <|turn|> $A", special_tokens=ids
    )
    with pytest.raises(OptionError, match="turn.* before every text"):
        written(carrier(tmp_path, wrapped(tokenizer)))


def test_a_token_with_no_row_is_refused(tmp_path):
    tokenizer = wrapped(byte_level())
    tokenizer.add_tokens(["<new>"])
    with pytest.raises(OptionError, match="'<new>' has no row.*resize_token_embeddings"):
        written(carrier(tmp_path, tokenizer, rows=len(tokenizer) - 1))


def test_a_source_with_no_tokenizer_is_written_with_a_warning(tmp_path):
    with pytest.warns(LoadstoneWarning, match="no tokenizer.*config="):
        engine = written(source := carrier(tmp_path / "bare"))
    assert (engine.metadata["tokenizer.ggml.model"], engine.llama.n_vocab()) == ("none", ROWS)
    original = carrier(tmp_path / "original", wrapped(byte_level()))
    assert_same_ids(written(source, "y.gguf", config=original), original, TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("tokenizer.json", b'{"model": ', "Cannot read the tokenizer"),
        ("tokenizer.model", b"\n\x0e\n\x05<un", "tokenizer.model is damaged"),
        ("tokenizer_config.json", b'{"tokenizer_class": "LlamaTokenizer"}', "not its vocabulary"),
    ],
)
def test_a_damaged_tokenizer_is_an_error(tmp_path, name, content, complaint):
    (carrier(tmp_path) / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=complaint):
        written(tmp_path)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"model_type": "unigram"}, "a Unigram model"),
        ({"normalization_rule_name": "nmt_nfkc"}, "normalizer 'nmt_nfkc'"),
        ({"remove_extra_whitespaces": True}, "remove_extra_whitespaces"),
        ({"byte_fallback": False}, "without byte_fallback"),
    ],
)
def test_an_unknown_rule_of_a_tokenizer_model_is_refused_by_name(tmp_path, options, named):
    (carrier(tmp_path) / "tokenizer.model").write_bytes(sentencepiece_model(**options))
    with pytest.raises(OptionError, match=named):
        written(tmp_path)
