"""The special tokens, stop tokens and chat templates of a written file, in llama.cpp."""

import pytest
from tokenizers import processors
from transformers import AutoTokenizer, GenerationConfig

import loadstone
from loadstone import LoadstoneWarning
from tests.gguf_plugin.tokenizer_carriers import (
    ROWS,
    TEMPLATE,
    assert_same_chat,
    assert_same_ids,
    carrier,
    wrapped,
    written,
)
from tests.gguf_plugin.trained_tokenizers import (
    LLAMA3,
    TEXTS,
    Engine,
    byte_level,
    split,
)


@pytest.mark.parametrize("single", ["$A", "<|bos|> $A", "$A <|eos|>", "<|bos|> $A <|eos|>"])
def test_a_text_starts_and_ends_as_in_the_source(tmp_path, single):
    tokenizer = byte_level(split(LLAMA3), ignore_merges=True)
    ids = [(token, tokenizer.token_to_id(token)) for token in ("<|bos|>", "<|eos|>")]
    tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=ids)
    engine = written(carrier(tmp_path, wrapped(tokenizer)))
    assert len(engine.encode("a")) == len(single.split())
    assert_same_ids(engine, tmp_path, TEXTS)


def test_a_fine_tune_keeps_its_tokens_and_templates(tmp_path):
    templates = {"default": TEMPLATE, "tool_use": "tools", "rag": "documents"}
    tokenizer = wrapped(byte_level(), chat_template=templates)
    tokenizer.add_special_tokens({"pad_token": "<|fill|>", "unk_token": "<|what|>"})
    tokenizer.add_tokens(["<think>"])
    loadstone.save(loadstone.load(carrier(tmp_path, tokenizer)), tmp_path / "x.gguf")
    engine = Engine(tmp_path / "x.gguf")
    assert_same_chat(engine, tokenizer)
    assert engine.metadata["tokenizer.chat_template.tool_use"] == "tools"
    for key, expected in (("padding", tokenizer.pad_token_id), ("unknown", tokenizer.unk_token_id)):
        assert engine.metadata[f"tokenizer.ggml.{key}_token_id"] == str(expected)
    # Only a control token is hidden in an answer, and is plain text where a user types it.
    text = "<|fill|><think>"
    assert engine.decode([*engine.encode(text), ROWS - 1]) == "<think>"
    assert engine.encode(text, parse_special=False) == tokenizer.encode(
        text, split_special_tokens=True
    )
    loadstone.convert(tmp_path / "x.gguf", tmp_path / "back")
    assert AutoTokenizer.from_pretrained(tmp_path / "back").chat_template == templates


def test_stop_tokens_end_generation_and_one_too_many_is_named(tmp_path):
    tokenizer, names = wrapped(byte_level()), ["<|im_end|>", "<|eom_id|>", "<a>", "<b>", "<c>"]
    tokenizer.add_tokens(names, special_tokens=True)
    *stops, extra = tokenizer.convert_tokens_to_ids(names)
    expected = {tokenizer.eos_token_id, *stops}
    assert written(carrier(tmp_path / "fits", tokenizer, stops=stops)).stops() == expected

    with pytest.warns(LoadstoneWarning, match=r"not stop at \['<c>'\]"):
        engine = written(carrier(tmp_path / "more", tokenizer, stops=[*stops, extra]))
    assert engine.stops() == expected
    loadstone.convert(tmp_path / "more" / "x.gguf", tmp_path / "back")
    assert set(GenerationConfig.from_pretrained(tmp_path / "back").eos_token_id) == {
        *expected,
        extra,
    }


def test_a_tokenizer_with_no_end_token_takes_that_of_the_model(tmp_path):
    tokenizer = wrapped(byte_level(), eos_token=None)
    stop = tokenizer.convert_tokens_to_ids("<|turn|>")
    assert written(carrier(tmp_path / "has", tokenizer, stops=stop)).stops() == {stop}
    with pytest.warns(LoadstoneWarning, match="has an end token"):
        written(carrier(tmp_path / "lacks", tokenizer))
