"""The tokenizer of a written file, as llama.cpp runs it."""

import json
import shutil
import unicodedata
from pathlib import Path

import gguf
import pytest
import sentencepiece
import tokenizers
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Tokenizer, models, normalizers, processors
from transformers import AutoTokenizer

import loadstone
from loadstone.testing import tiny_checkpoint
from tests.gguf_plugin.tokenizer_carriers import (
    DIGITS,
    ROWS,
    TEMPLATE,
    assert_same_ids,
    carrier,
    wrapped,
    written,
)
from tests.gguf_plugin.trained_tokenizers import (
    GPT4O,
    LLAMA3,
    QWEN2,
    TEKKEN,
    TEXTS,
    Engine,
    byte_level,
    pieces_and_merges,
    sentencepiece_model,
    split,
)
from tests.gguf_plugin.writing import original, write

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(scope="module")
def pieces():
    return pieces_and_merges(sentencepiece_model())


def llama2(pieces):
    """As Llama 2 and Phi-3 are published, with a normalizer and no pre-tokenizer."""
    tokenizer = Tokenizer(models.BPE(**pieces, unk_token="<unk>", byte_fallback=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return wrapped(tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


@pytest.mark.parametrize(
    ("pre", "settings"),
    [
        ("gpt-2", {}),
        ("olmo", {"normalizer": normalizers.NFC()}),
        ("smollm", {"splitter": DIGITS}),
        ("llama-bpe", {"splitter": split(LLAMA3), "ignore_merges": True}),
        ("dbrx", {"splitter": split(LLAMA3, "removed", invert=True)}),
        ("qwen2", {"splitter": split(QWEN2), "normalizer": normalizers.NFC()}),
        ("qwen2", {"splitter": split(QWEN2.replace(r"\r\n", "\r\n"))}),
        ("tekken", {"splitter": split(TEKKEN), "ignore_merges": True}),
        ("gpt-4o", {"splitter": split(GPT4O)}),
        ("gpt-4o", {"splitter": split(GPT4O), "ignore_merges": True, "unmerged": False}),
    ],
)
def test_each_pre_tokenizer_gives_the_ids_of_the_source(tmp_path, pre, settings):
    tokenizer = wrapped(byte_level(**settings))
    tokenizer.add_tokens(["<think>", "naïve café"])
    engine = written(carrier(tmp_path, tokenizer))
    assert (engine.metadata["tokenizer.ggml.pre"], engine.llama.n_vocab()) == (pre, ROWS)
    texts = [*TEXTS, "", "  <|turn|> a naïve café<think>\n<|eos|><|eos|>x"]
    assert_same_ids(engine, tmp_path, texts)
    assert [engine.decode(engine.encode(text), special=True) for text in texts] == texts


@pytest.mark.parametrize(("name", "pre"), [("GPT2", "gpt-2"), ("Qwen2", "qwen2")])
def test_the_byte_level_classes_of_transformers(tmp_path, name, pre):
    model = json.loads(byte_level().to_str())["model"]
    kind = getattr(transformers, f"{name}Tokenizer")
    engine = written(carrier(tmp_path, kind(model["vocab"], list(map(tuple, model["merges"])))))
    assert engine.metadata["tokenizer.ggml.pre"] == pre
    assert_same_ids(engine, tmp_path, [*TEXTS, "a<|endoftext|> b"])


def test_llama_cpp_does_not_compose_accents(tmp_path):
    tokenizer = wrapped(byte_level(split(QWEN2), normalizers.NFC()))
    engine, apart = written(carrier(tmp_path, tokenizer)), unicodedata.normalize("NFD", "café")
    assert engine.encode(apart) != tokenizer.encode(apart) == engine.encode("café")


def test_llama_2(tmp_path, pieces):
    engine = written(carrier(tmp_path, llama2(pieces)))
    assert_same_ids(engine, tmp_path, [*TEXTS, "", "  a", "a</s>b<s> c<unk>"])
    assert [engine.decode(engine.encode(text, False)) for text in TEXTS] == TEXTS


@pytest.mark.parametrize("prefix", [True, False])
def test_mistral(tmp_path, pieces, prefix):
    tokenizer = transformers.LlamaTokenizer(**pieces, add_prefix_space=prefix, add_bos_token=True)
    engine = written(carrier(tmp_path, tokenizer))
    assert_same_ids(engine, tmp_path, [*TEXTS, "a</s>"])
    # llama.cpp puts its space after each special token too, and before a text that has one.
    assert engine.encode("a</s>the") == tokenizer.encode("a</s>" + " " * prefix + "the")
    assert engine.encode(" the") == tokenizer.encode(" " * prefix + " the")


def test_gemma_with_its_runs_of_spaces_and_a_token_that_has_no_row(tmp_path, pieces):
    roles = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    tokenizer = transformers.GemmaTokenizer(**pieces, **roles)
    runs = [piece for piece in pieces["vocab"] if len(piece) > 1 and not piece.strip("▁")]
    assert runs
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in (*runs, "\n\n", "<b>")])
    tokenizer.add_tokens(["<start_of_turn>", "<image_soft_token>"], special_tokens=True)
    engine = written(carrier(tmp_path, tokenizer, rows=len(tokenizer) - 1))
    assert_same_ids(engine, tmp_path, [*TEXTS, " a<start_of_turn>the\n\n\n<b> cat"])
    assert [engine.decode(engine.encode(text, False)) for text in TEXTS] == TEXTS


def test_phi_3_strips_after_its_tokens_whatever_the_file_is_called(tmp_path, pieces):
    tokenizer = llama2(pieces)
    roles = [AddedToken(f"<|{r}|>", rstrip=True, special=True) for r in ("user", "end", "system")]
    tokenizer.add_tokens(["<|endoftext|>", *roles], special_tokens=True)
    texts = [*TEXTS, "<|user|>\n the cat<|end|>\n<|endoftext|>\n a"]
    assert_same_ids(written(carrier(tmp_path, tokenizer)), tmp_path, texts)
    loadstone.convert(tmp_path / "x.gguf", tmp_path / "again.gguf")
    assert_same_ids(Engine(tmp_path / "again.gguf"), tmp_path, texts)


def test_another_tokenizer_does_not_strip_in_a_file_named_after_phi_3(tmp_path):
    engine = written(carrier(tmp_path, wrapped(byte_level())), "taught-by-Phi-3.gguf")
    assert_same_ids(engine, tmp_path, ["<|turn|>\n a"])


@pytest.mark.parametrize("prefix", [True, False])
def test_a_source_with_only_tokenizer_model(tmp_path, prefix):
    model = sentencepiece_model(add_dummy_prefix=prefix, control_symbols=["<spare>"])
    reference = sentencepiece.SentencePieceProcessor(model_proto=model)
    added = {3: "<|turn|>", len(reference): "<tool>"}
    config = {
        "tokenizer_class": "LlamaTokenizer",
        "add_prefix_space": prefix,
        "add_bos_token": True,
        "chat_template": TEMPLATE,
        "added_tokens_decoder": {i: {"content": t, "special": i == 3} for i, t in added.items()},
    }
    (carrier(tmp_path) / "tokenizer.model").write_bytes(model)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    engine = written(tmp_path)
    assert [engine.encode(text) for text in TEXTS] == reference.encode(TEXTS, add_bos=True)
    assert engine.encode("<|turn|><tool>") == [1, *added]
    assert engine.decode(list(added)) == "<tool>"
    assert (engine.metadata["tokenizer.chat_template"], engine.stops()) == (TEMPLATE, {2})


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_the_tokenizer_of_a_tiny_checkpoint_has_no_merges_and_still_loads(tmp_path, family):
    tokenizer = AutoTokenizer.from_pretrained(tiny_checkpoint(tmp_path / "tiny", family))
    source = carrier(tmp_path / "source", rows=259)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tmp_path / "tiny" / name, source)
    # This class adds a default token of its own, for which the embedding has no row.
    config = json.loads((source / "tokenizer_config.json").read_text())
    config["tokenizer_class"] = type(tokenizer).__name__
    (source / "tokenizer_config.json").write_text(json.dumps(config))
    assert_same_ids(written(source), source, [*TEXTS, "<s>a</s>"])
    loadstone.convert(source / "x.gguf", tmp_path / "back")
    assert AutoTokenizer.from_pretrained(tmp_path / "back").encode(TEXTS[2]) == tokenizer.encode(
        TEXTS[2]
    )


@pytest.mark.parametrize("name", ["mixtral", "gemma3", "phi2", "phi3", "phi4", "qwen3moe"])
def test_gguf_to_gguf_keeps_the_vocabulary(tmp_path, name):
    paths = FIXTURES / f"{name}.gguf", tmp_path / "x.gguf"
    fields = gguf.GGUFReader(paths[0]).fields
    keys = {key: field.contents() for key, field in fields.items() if key.startswith("tokenizer.")}
    llama = original(vocab_size=len(keys["tokenizer.ggml.tokens"]))
    loadstone.convert(
        write(tmp_path / "in.gguf", llama, keys=keys | {"general.name": name}), paths[1]
    )
    theirs, ours = map(Engine, paths)
    texts = [*TEXTS, "<|user|> the cat<|end|>\n It's<|endoftext|> x"]
    assert list(map(ours.encode, texts)) == list(map(theirs.encode, texts))
    assert ours.stops() == theirs.stops()
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
        before, after = (gguf.GGUFReader(path).fields[key].contents() for path in paths)
        assert after == before


@pytest.mark.hub
def test_smollm2(tmp_path):
    """Its class in transformers 5 does not cut at digits, as the file and the training did."""
    tokenizer = AutoTokenizer.from_pretrained(name := "HuggingFaceTB/SmolLM2-135M-Instruct")
    folder, file = carrier(tmp_path, tokenizer, rows=len(tokenizer)), "tokenizer.json"
    shutil.copyfile(hf_hub_download(name, file), folder / file)
    engine, published = written(folder), tokenizers.Tokenizer.from_file(str(folder / file))
    texts = [*TEXTS, "x =  1", "<|im_start|>user\n a<|im_end|>\n"]
    assert list(map(engine.encode, texts)) == [published.encode(text).ids for text in texts]
    assert engine.metadata["tokenizer.chat_template"] == tokenizer.chat_template
    assert tokenizer.eos_token_id in engine.stops()
