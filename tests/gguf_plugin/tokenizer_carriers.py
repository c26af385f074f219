"""Tiny Llama models that carry a tokenizer into a GGUF file, and the comparisons of the two."""

from llama_cpp.llama_chat_format import Jinja2ChatFormatter
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import loadstone
from loadstone.testing import tiny_model
from tests.gguf_plugin.trained_tokenizers import (
    TEXTS,
    Engine,
    to_bytes,
)

ROWS = 448
CHAT = [{"role": "user", "content": TEXTS[2]}, {"role": "assistant", "content": TEXTS[1]}]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
DIGITS = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), to_bytes()])


def wrapped(tokenizer, **settings):
    roles = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles | settings)


def carrier(folder, tokenizer=None, rows=ROWS, stops=None):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    ids = {"bos_token_id": None, "eos_token_id": stops, "pad_token_id": None}
    tiny_model(vocab_size=rows, **sizes, **ids).save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder


def written(source, name="x.gguf", **options):
    loadstone.convert(source, source / name, **options)
    return Engine(source / name)


def assert_same_ids(engine, source, texts):
    tokenizer = AutoTokenizer.from_pretrained(source)
    assert [engine.encode(text) for text in texts] == [tokenizer.encode(text) for text in texts]


def assert_same_chat(engine, tokenizer):
    bos, eos = (
        engine.decode([i], True) for i in (engine.llama.token_bos(), engine.llama.token_eos())
    )
    render = Jinja2ChatFormatter(engine.metadata["tokenizer.chat_template"], eos, bos)
    expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True).input_ids
    assert engine.encode(render(messages=CHAT).prompt, add_special=False) == expected
