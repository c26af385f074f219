"""Small tokenizers in each family's style, and llama.cpp's view of a file that carries one."""

import ctypes
import io
import json

import llama_cpp
import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

TEXTS = [
    "Hello, world! It's 12345 o'clock; they'RE at McDonald's , aren't they ?",
    "def f(x):\n\n        return x  +  12/3/\n\t# camelCase\r\n    y = [1000000,  2]  \n",
    "Le café coûte 3½ €, señor Müller. Привет, мир! 你好世界。こんにちは 🦙🚀👍🏽",
    "the cat sat on the mat in 2024, the cats sat on the mats in 20245",
    "a" + "".join(" " * count + "b" for count in range(1, 12)),
    "Never trained on: Ωμέγα 龘 🧭 ٣٤٥",
]
_CORPUS = [*TEXTS[:-1], *["12345", "'RE", "cD", "lC", "/\n", "  1", "It's", ":\n\n"] * 5]

# Each is as its model's tokenizer.json has it.
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = LLAMA3.replace("{1,3}", "")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def to_bytes(use_regex=True):
    return pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)


def split(pattern, behavior="isolated", invert=False):
    cut = pre_tokenizers.Split(Regex(pattern), behavior, invert)
    return pre_tokenizers.Sequence([cut, to_bytes(False)])


def byte_level(splitter=None, normalizer=None, ignore_merges=False, unmerged=True):
    """Its merges cross the places where each rule cuts, so that a wrong rule shows.

    With `unmerged`, it has a word that only ``ignore_merges`` arrives at.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = to_bytes(False)
    trainer = trainers.BpeTrainer(
        vocab_size=400, show_progress=False, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary = model["vocab"] | ({"Never": len(model["vocab"])} if unmerged else {})
    merges = list(map(tuple, model["merges"]))
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter or to_bytes(), decoders.ByteLevel()
    tokenizer.normalizer = normalizer
    tokenizer.add_special_tokens(["<|bos|>", "<|eos|>", "<|turn|>"])
    return tokenizer


def sentencepiece_model(**options):
    """A ``tokenizer.model``, trained with Llama 2's settings."""
    settings = {
        "model_type": "bpe",
        "vocab_size": 420,
        "hard_vocab_limit": False,
        "byte_fallback": True,
        "split_digits": True,
        "allow_whitespace_only_pieces": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "num_threads": 1,
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_CORPUS), model_writer=(file := io.BytesIO()), **settings | options
    )
    return file.getvalue()


def pieces_and_merges(model):
    """As transformers converts a ``tokenizer.model``: every way to make a piece is a merge."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    vocabulary = {processor.id_to_piece(i): i for i in range(len(processor))}
    cuts = ((piece[:at], piece[at:]) for piece in vocabulary for at in range(1, len(piece)))
    return {"vocab": vocabulary, "merges": [c for c in cuts if all(p in vocabulary for p in c)]}


class Engine:
    """llama.cpp, with only the vocabulary of a file loaded."""

    def __init__(self, path):
        self.llama = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
        self.vocabulary = llama_cpp.llama_model_get_vocab(self.llama.model)
        self.metadata = self.llama.metadata

    def encode(self, text, add_special=True, parse_special=True):
        return self.llama.tokenize(text.encode(), add_special, parse_special)

    def decode(self, ids, special=False):
        text, tokens = ctypes.create_string_buffer(4096), (ctypes.c_int32 * len(ids))(*ids)
        size = llama_cpp.llama_detokenize(
            self.vocabulary, tokens, len(ids), text, len(text), False, special
        )
        return text.raw[:size].decode()

    def stops(self):
        ids = range(self.llama.n_vocab())
        return {i for i in ids if llama_cpp.llama_vocab_is_eog(self.vocabulary, i)}
