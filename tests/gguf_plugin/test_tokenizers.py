"""The tokenizer, the chat template and the generation settings that a file carries."""

import json
import sys

import pytest
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

import loadstone
from loadstone import CheckpointError
from loadstone.cli import main
from tests.gguf_plugin.writing import by_transformers, original, vocabulary_of, write

TEXTS = [
    "Hello, world! It's 12345 o'clock; they'RE McDonald's.",
    "def f(x):\n\n        return x  +  12/3/\n\t# café 你好 🦙 ",
    "the cat sat on the mat in 2024, the cats sat on the mats in 20245",
]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}<think>"
CHAT = [{"role": "user", "content": "the cat"}]


@pytest.fixture(scope="module")
def trained():
    """It has merges that cross the places where each rule cuts, so that a wrong rule shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=370,
        show_progress=False,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    )
    tokenizer.train_from_iterator([*TEXTS, *["12345", "'RE", "cD", "/\n", "  1"] * 5], trainer)
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def chat_keys(trained, pre):
    ids = {"tokenizer.ggml.bos_token_id": 1, "tokenizer.ggml.eos_token_id": 2}
    return {**vocabulary_of(trained, pre, 384), **ids, "tokenizer.chat_template": TEMPLATE}


def converted(path, **options):
    loadstone.convert(path, path.parent / "out", **options)
    return AutoTokenizer.from_pretrained(path.parent / "out")


def own(path):
    return Tokenizer.from_buffer(loadstone.open_checkpoint(path).embedded["tokenizer.json"]())


@pytest.mark.parametrize(
    ("family", "pre", "bos"),
    [
        ("Llama", "gpt-2", False),
        ("Llama", "smaug-bpe", True),
        ("Llama", "tekken", True),
        ("Qwen2", "qwen2", False),
    ],
)
def test_a_byte_level_tokenizer_equals_that_of_transformers(tmp_path, trained, family, pre, bos):
    keys = chat_keys(trained, pre) | {"tokenizer.ggml.add_bos_token": bos}
    path = write(tmp_path / "x.gguf", original(family), keys=keys)
    ours, theirs = converted(path), AutoTokenizer.from_pretrained(tmp_path, gguf_file=path.name)
    assert len(ours) == 384
    # transformers builds a qwen2 tokenizer anew, whatever tokenizer.json says.
    as_made = own(path)
    for text in [*TEXTS, "a<think>b<|im_end|>"]:
        ids = theirs.encode(text, add_special_tokens=False)
        assert ours.encode(text) == as_made.encode(text).ids == [1] * bos + ids
        assert ours.decode(ids, skip_special_tokens=True) == text.removesuffix("<|im_end|>")
    assert ours.apply_chat_template(CHAT).input_ids == theirs.apply_chat_template(CHAT).input_ids


def test_smollm_cuts_digits_apart_and_llama_3_takes_whole_words(tmp_path, trained, tiny_llama):
    expected = Tokenizer.from_str(trained.to_str())
    expected.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    ours = own(write(tmp_path / "x.gguf", tiny_llama, keys=chat_keys(trained, "smollm")))
    assert [ours.encode(t).ids for t in TEXTS] == [expected.encode(t).ids for t in TEXTS]

    keys = chat_keys(trained, "llama-bpe")
    keys["tokenizer.ggml.tokens"][-1] = "unmerged"
    assert own(write(tmp_path / "y.gguf", tiny_llama, keys=keys)).encode("unmerged").ids == [1, 383]


def test_a_sentencepiece_tokenizer_equals_that_of_transformers(tmp_path, tiny_llama):
    source = Tokenizer(models.BPE())
    source.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=100, show_progress=False)
    source.train_from_iterator([TEXTS[0], TEXTS[2]], trainer)
    pieces = [source.id_to_token(at) for at in range(source.get_vocab_size())]
    keys = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [
            "<unk>",
            "<s>",
            "</s>",
            *map("<0x{:02X}>".format, range(256)),
            *pieces,
            "▁▁",
            "▁▁▁▁",
        ],
        "tokenizer.ggml.scores": [0.0] * 259
        + [-1.0 * at for at in range(len(pieces))]
        + [-1e9] * 2,
        "tokenizer.ggml.token_type": [TokenType.UNKNOWN.value, *[TokenType.CONTROL.value] * 2]
        + [TokenType.BYTE.value] * 256
        + [TokenType.NORMAL.value] * (len(pieces) + 2),
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.ggml.padding_token_id": 0xFFFFFFFF,
    }
    path = write(tmp_path / "x.gguf", tiny_llama, keys=keys)
    ours = converted(path)
    keys["tokenizer.ggml.padding_token_id"] = None
    write(tmp_path / "y.gguf", tiny_llama, keys=keys)
    theirs = AutoTokenizer.from_pretrained(tmp_path, gguf_file="y.gguf")
    assert (ours.bos_token, ours.unk_token, ours.pad_token) == ("<s>", "<unk>", None)
    for text in TEXTS:
        assert ours.encode(text) == [1, *theirs.encode(text, add_special_tokens=False)]
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text


def test_templates_and_generation_settings_are_saved(tmp_path, trained, tiny_llama):
    keys = chat_keys(trained, "smollm") | {
        "tokenizer.chat_templates": ["tool_use", "../out"],
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_template.../out": "not a name",
        "general.sampling.temp": 0.7,
        "general.sampling.top_k": 20,
    }
    (tmp_path / "vocab.json").write_text("{}")
    loadstone.save(
        loadstone.load(write(tmp_path / "x.gguf", tiny_llama, keys=keys)), tmp_path / "o"
    )
    templates = AutoTokenizer.from_pretrained(tmp_path / "o").chat_template
    assert templates == {"default": TEMPLATE, "tool_use": "tools"}
    assert not {"vocab.json", "out.jinja"} & {path.name for path in (tmp_path / "o").iterdir()}
    settings = GenerationConfig.from_pretrained(tmp_path / "o")
    assert (settings.do_sample, settings.temperature, settings.top_k) == (True, 0.7, 20)
    assert settings.eos_token_id == [2, 0]


def test_an_unknown_tokenizer_is_refused_unless_config_has_one(tmp_path, trained, tiny_llama):
    path = write(tmp_path / "x.gguf", tiny_llama, keys=chat_keys(trained, "novel"))
    assert loadstone.load(path).config.eos_token_id == 2
    with pytest.raises(CheckpointError, match="pre-tokenizer 'novel'.*config="):
        converted(path)
    tiny_llama.config.save_pretrained(tmp_path / "original")
    PreTrainedTokenizerFast(tokenizer_object=trained).save_pretrained(tmp_path / "original")
    ids = converted(path, config=tmp_path / "original").encode(TEXTS[0])
    assert ids == trained.encode(TEXTS[0]).ids


def test_empty_and_repeated_tokens_leave_the_other_ids_in_place(tmp_path, trained, tiny_llama):
    keys = chat_keys(trained, "gpt-2")
    keys["tokenizer.ggml.tokens"][-4:] = ["", "twice", "twice", "<last>"]
    keys["tokenizer.ggml.token_type"][-1] = TokenType.CONTROL.value
    tokenizer = own(write(tmp_path / "x.gguf", tiny_llama, keys=keys))
    assert sorted(json.loads(tokenizer.to_str())["model"]["vocab"].values()) == list(range(384))
    assert tokenizer.encode("<last>").ids == [383]


def test_a_huge_token_is_refused_before_its_merges_are_sought(tmp_path, tiny_llama):
    keys = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a", "b", "a" * 100_000]}
    with pytest.raises(CheckpointError, match="a token of 100,000 characters.*config="):
        own(write(tmp_path / "x.gguf", tiny_llama, keys=keys))


def test_the_name_of_a_template_is_not_expanded(tmp_path, trained, tiny_llama):
    keys = chat_keys(trained, "gpt-2")
    keys |= {"tokenizer.chat_templates": ["{arch}"], "tokenizer.chat_template.{arch}": "its own"}
    files = loadstone.open_checkpoint(write(tmp_path / "x.gguf", tiny_llama, keys=keys)).embedded
    assert files["additional_chat_templates/{arch}.jinja"]() == b"its own"


def test_run_answers_as_transformers_does(tmp_path, trained, tiny_llama, monkeypatch, capsys):
    keys = chat_keys(trained, "gpt-2")
    keys |= {"tokenizer.chat_templates": ["rag"], "tokenizer.chat_template.rag": "other"}
    path = write(tmp_path / "x.gguf", tiny_llama, Type.Q8_0, keys)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, gguf_file=path.name)
    inputs = tokenizer.apply_chat_template(CHAT, return_tensors="pt")
    answer = by_transformers(path).generate(**inputs, max_new_tokens=3)[0, -3:]
    arguments = ["run", str(path), "--prompt", "the cat", "--max-new-tokens", "3"]
    monkeypatch.setattr(sys, "argv", ["loadstone", *arguments, "--dtype", "float32"])
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        main()
    assert not stop.value.code
    assert capsys.readouterr().out == tokenizer.decode(answer, skip_special_tokens=True) + "\n"
