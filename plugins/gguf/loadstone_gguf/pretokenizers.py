"""How byte-level tokenizers cut text into words. A GGUF file holds only the name of its rule."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Split:
    """The patterns are those that each model's own ``tokenizer.json`` publishes.

    Attributes:
        patterns: applied one after another.
        whole_words: whether a word that is in the vocabulary is taken as it is, with no merging.
        adds_bos: whether a text gets the start token, if the file does not say.
        composes: whether text is first brought to Unicode's composed form.
    """

    patterns: tuple[str, ...]
    whole_words: bool = False
    adds_bos: bool = False
    composes: bool = False


_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|{_SPACES}"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_TEKKEN = rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_SPACES}"

_NAMES = {
    ("gpt-2",): Split((_GPT2,)),
    ("smollm", "starcoder", "refact"): Split((r"\p{N}", _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): Split((_LLAMA3,), whole_words=True, adds_bos=True),
    ("smaug-bpe", "dbrx"): Split((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): Split((_QWEN2,), composes=True),
    ("tekken",): Split((_TEKKEN,), whole_words=True, adds_bos=True),
}
SPLITS = {name: split for names, split in _NAMES.items() for name in names}
