"""The pre-tokenizers of byte-level BPE models. A GGUF file holds only the name of its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    """The patterns are those that each model's own ``tokenizer.json`` publishes.

    Attributes:
        patterns: applied one after another.
        ignore_merges: whether a word that is in the vocabulary is taken as it is, with no merging.
        adds_bos: whether a text gets the start token, if the file does not say.
        nfc: whether text is first brought to Unicode's composed form.
    """

    patterns: tuple[str, ...]
    ignore_merges: bool = False
    adds_bos: bool = False
    nfc: bool = False


_SPACES = r"\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_ENDING}|{_LEAD}\p{{L}}+"
_PUNCT = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LOWER_WORD, _UPPER_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_CASED_WORDS = f"{_LOWER_WORD}|{_UPPER_WORD}"
_ENDED_WORDS = f"{_LOWER_WORD}{_ENDING}?|{_UPPER_WORD}{_ENDING}?"

DIGIT = r"\p{N}"
GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_PUNCT}|{_SPACES}"
_LLAMA3 = rf"{_WORDS}|\p{{N}}{{1,3}}|{_PUNCT}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_QWEN2 = rf"{_WORDS}|\p{{N}}|{_PUNCT}[\r\n]*|\s*[\r\n]+|{_SPACES}"
_TEKKEN = rf"{_CASED_WORDS}|\p{{N}}|{_PUNCT}[\r\n/]*|\s*[\r\n]+|{_SPACES}"
_GPT4O = rf"{_ENDED_WORDS}|\p{{N}}{{1,3}}|{_PUNCT}[\r\n/]*|\s*[\r\n]+|{_SPACES}"

# The first name of each rule is the one that is written.
_NAMES = {
    ("gpt-2", "phi-2"): PreTokenizer((GPT2,)),
    ("olmo", "mpt"): PreTokenizer((GPT2,), nfc=True),
    ("gpt-4o",): PreTokenizer((_GPT4O,)),
    ("smollm", "starcoder", "refact"): PreTokenizer((DIGIT, GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): PreTokenizer(
        (_LLAMA3,), ignore_merges=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe"): PreTokenizer((_LLAMA3,)),
    ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_QWEN2,), nfc=True),
    ("tekken",): PreTokenizer((_TEKKEN,), ignore_merges=True, adds_bos=True),
}
PRE_TOKENIZERS = {name: rule for names, rule in _NAMES.items() for name in names}

_SPELLINGS = {
    "\r": r"\r",
    "\n": r"\n",
    "(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])": _ENDING,
    "'(?i:[sdmt]|ll|ve|re)": _ENDING,
    "'(?:[sdmt]|ll|ve|re)": "'s|'t|'re|'ve|'m|'ll|'d",
    f"(?:{_CASED_WORDS}){_ENDING}?": _ENDED_WORDS,
}


def canonical_pattern(pattern: str) -> str:
    """A regular expression that matches the same texts, spelled as the table spells it."""
    for spelling, canonical in _SPELLINGS.items():
        pattern = pattern.replace(spelling, canonical)
    return pattern
