"""Which of llama.cpp's tokenizers does what a ``tokenizer.json`` describes."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Regex, decoders, models, pre_tokenizers

from loadstone import OptionError
from loadstone_gguf.pretokenizers import DIGIT, GPT2, PRE_TOKENIZERS, canonical_pattern
from loadstone_gguf.tokenizer import SPACE

#: A part of a ``tokenizer.json``, or the whole of it.
Spec = Mapping[str, Any]

BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_ESCAPE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}


@dataclass(frozen=True)
class ByteLevel:
    """`pre` is llama.cpp's name for the pre-tokenizer."""

    pre: str


@dataclass(frozen=True)
class SentencePiece:
    adds_space: bool


def unsupported(what: str) -> OptionError:
    return OptionError(
        f"Cannot write the tokenizer as GGUF: it has {what}, so llama.cpp could give other token "
        "ids than the model was trained on. Convert to a folder instead."
    )


def merge_pairs(spec: Spec) -> list[tuple[str, str]]:
    return [(left, right) for left, right in spec["model"]["merges"]]


def find_kind(spec: Spec) -> ByteLevel | SentencePiece:
    model = spec["model"]
    if model["type"] != "BPE":
        raise unsupported(f"a {model['type']} model, where only BPE is written")
    for setting in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(setting):
            raise unsupported(f"{setting}={model[setting]!r}")
    normalizers = _steps(spec["normalizer"], "normalizers")
    splitters = _steps(spec["pre_tokenizer"], "pretokenizers")
    if any(step["type"] == "ByteLevel" for step in splitters):
        return _byte_level(spec, normalizers, splitters)
    return _sentencepiece(spec, normalizers, splitters)


def _steps(part: Spec | None, key: str) -> list[Spec]:
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    return [step for inner in part[key] for step in _steps(inner, key)]


def _unknown(part: str, steps: Sequence[Spec]) -> OptionError:
    def describe(step: Spec) -> str:
        shown = (key for key in step if key not in ("type", "trim_offsets", "precompiled_charsmap"))
        settings = (f"{key}={json.dumps(step[key], ensure_ascii=False):.400}" for key in shown)
        return f"{step['type']}({', '.join(settings)})"

    return unsupported(f"the unknown {part} {' then '.join(map(describe, steps))}")


def _byte_level(spec: Spec, normalizers: Sequence[Spec], splitters: Sequence[Spec]) -> ByteLevel:
    if unknown := [step for step in normalizers if step["type"] != "NFC"]:
        raise _unknown("normalizer", unknown)
    patterns = _patterns(splitters)
    rules = {name: rule for name, rule in PRE_TOKENIZERS.items() if rule.patterns == patterns}
    if not rules:
        raise _unknown("pre-tokenizer", splitters)
    # llama.cpp composes under no name, so one that stands for NFC also fits a tokenizer without.
    names = [name for name, rule in rules.items() if rule.nfc or not normalizers]
    if not names:
        raise unsupported(f"the normalizer NFC before the pre-tokenizer {next(iter(rules))!r}")
    ignores = bool(spec["model"].get("ignore_merges"))
    name = min(names, key=lambda name: rules[name].ignore_merges != ignores)
    if rules[name].ignore_merges != ignores and (word := _unmerged_word(spec, patterns)):
        raise unsupported(
            f"the pre-tokenizer {name!r} but ignore_merges={ignores}, which matters for {word!r}"
        )
    return ByteLevel(name)


def _patterns(splitters: Sequence[Spec]) -> tuple[str, ...]:
    """The regular expressions that cut the text, in order."""
    *cuts, last = splitters
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        raise _unknown("pre-tokenizer", splitters)
    patterns = []
    for step in cuts:
        match step:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(DIGIT)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
                patterns.append(canonical_pattern(pattern))
            # This drops what lies between the matches. Only the pattern of digits leaves anything.
            case {"pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True} if (
                pattern != DIGIT
            ):
                patterns.append(canonical_pattern(pattern))
            case _:
                raise _unknown("pre-tokenizer", splitters)
    return (*patterns, GPT2) if last.get("use_regex", True) else tuple(patterns)


def _unmerged_word(spec: Spec, patterns: Sequence[str]) -> str | None:
    """A word of the vocabulary that merging does not arrive at. Only then does ignoring matter."""
    vocabulary, added = spec["model"]["vocab"], {t["content"] for t in spec["added_tokens"]}
    model = models.BPE(vocabulary, merge_pairs(spec))
    splitter = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    )
    unmerged = (t for t in vocabulary if t not in added and len(model.tokenize(t)) > 1)
    texts = (decoders.ByteLevel().decode([token]) for token in unmerged)
    # A token that holds part of a character is never a whole word.
    words = (t for t in texts if "\ufffd" not in t and len(splitter.pre_tokenize_str(t)) == 1)
    return next(words, None)


def _sentencepiece(
    spec: Spec, normalizers: Sequence[Spec], splitters: Sequence[Spec]
) -> SentencePiece:
    if unknown := [step for step in normalizers if step not in (_ESCAPE_SPACES, _PREPEND_SPACE)]:
        raise _unknown("normalizer", unknown)
    escapes, adds_space = _ESCAPE_SPACES in normalizers, _PREPEND_SPACE in normalizers
    match splitters:
        case [] if escapes:
            pass
        # Gemma cuts at spaces, of which its normalizer has left none.
        case [{"type": "Split", "pattern": {"String": " "}, "invert": False}] if escapes:
            pass
        case [{"type": "Metaspace"} as step] if step["replacement"] == SPACE:
            # llama.cpp does not cut into words, which is the same if no merge crosses into one.
            if step["split"] and any(right[0] == SPACE for _, right in merge_pairs(spec)):
                raise _unknown("pre-tokenizer", splitters)
            adds_space |= step["prepend_scheme"] != "never"
        case []:
            raise unsupported("no pre-tokenizer")
        case _:
            raise _unknown("pre-tokenizer", splitters)

    model = spec["model"]
    if model.get("ignore_merges"):
        raise unsupported("SentencePiece's pieces with ignore_merges=True")
    # At a character that it can neither find nor spell in bytes, llama.cpp aborts.
    has_bytes = (
        f"<0x{byte:02X}>" in model["vocab"] or (byte < 128 and chr(byte) in model["vocab"])
        for byte in range(256)
    )
    if not model.get("byte_fallback") or not all(has_bytes):
        raise unsupported("SentencePiece's pieces without byte_fallback for every byte")
    return SentencePiece(adds_space)
