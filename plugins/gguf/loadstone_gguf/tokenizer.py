"""A ``tokenizers`` tokenizer and its config, from a GGUF file's vocabulary."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import Keys, TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from loadstone import CheckpointError
from loadstone_gguf.metadata import Metadata
from loadstone_gguf.pretokenizers import PRE_TOKENIZERS, PreTokenizer

Key = Keys.Tokenizer

SPACE = "\u2581"
# Finding the merges of a token takes the square of its length.
_LONGEST_PIECE = 512
_SPECIAL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
ROLES = {"bos": Key.BOS_ID, "eos": Key.EOS_ID, "unk": Key.UNK_ID, "pad": Key.PAD_ID}
# A file gives one end token of the several that a chat model has. llama.cpp, too, goes by name.
STOP_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"),
    *("<|end|>", "<end_of_turn>"),
)
# Ollama's key for all the stop tokens. llama.cpp does not read it.
STOP_IDS_KEY = "tokenizer.ggml.eos_token_ids"
# llama.cpp needs merges, and the gguf library writes no empty array. This one stands for none: it
# joins two bytes of 0xFF, which UTF-8 never has.
NO_MERGES = ["\xff \xff"]
# Phi-3's other added tokens take in the whitespace that follows them. No key says so:
# llama.cpp looks for this in the model's name.
PHI3_NAME = re.compile("(phi)-?(3)", re.IGNORECASE | re.ASCII)
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
# These are for files from before the key that names the pre-tokenizer.
_DEFAULT_PRE = {
    "qwen2": "qwen2",
    "qwen2moe": "qwen2",
    "qwen3": "qwen2",
    "qwen3moe": "qwen2",
    "phi2": "phi-2",
}


def special_ids(metadata: Metadata, size: int | None = None) -> dict[str, int]:
    """Ids by role. One outside the vocabulary, such as -1 stored unsigned, means "none"."""
    size = size or len(metadata.array(Key.LIST, str) or ()) or 1 << 31
    defaults = {"unk": 0, "bos": 1, "eos": 2} if metadata.get(Key.MODEL, str) == "llama" else {}
    ids = {role: metadata.get(key, int, defaults.get(role)) for role, key in ROLES.items()}
    return {role: i for role, i in ids.items() if i is not None and 0 <= i < size}


def stop_ids(metadata: Metadata) -> list[int]:
    tokens = metadata.array(Key.LIST, str) or []
    eos = special_ids(metadata).get("eos")
    stated = [eos, metadata.get(Key.EOT_ID, int), metadata.get(Key.EOM_ID, int)]
    stated += metadata.array(STOP_IDS_KEY, int) or ()
    ids = [i for i in stated if i is not None and 0 <= i < (len(tokens) or 1 << 31)]
    ids += [i for i, token in enumerate(tokens) if token in STOP_TOKENS]
    return list(dict.fromkeys(ids))


def tokenizer_config(metadata: Metadata) -> dict[str, Any]:
    tokens, ids = _read_tokens(metadata), special_ids(metadata)
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        # An absent role is written as null, or a tokenizer class would add a default of its own.
        **{f"{role}_token": tokens[ids[role]] if role in ids else None for role in ROLES},
    }


def build_tokenizer(metadata: Metadata) -> Tokenizer:
    tokens, ids, model = _read_tokens(metadata), special_ids(metadata), metadata.get(Key.MODEL, str)
    types = metadata.array(Key.TOKEN_TYPE, int, len(tokens)) or [TokenType.NORMAL] * len(tokens)
    vocabulary = {token: i for i, token in enumerate(tokens)}
    if model == "llama":
        result, adds_bos = _build_sentencepiece(metadata, vocabulary, types), True
    elif model == "gpt2":
        rule = _find_pre_tokenizer(metadata)
        result, adds_bos = _build_bpe(metadata, vocabulary, rule), rule.adds_bos
    else:
        raise _unsupported(metadata, f"a tokenizer of the kind {model!r:.80}")

    special = {i for i, kind in enumerate(types) if kind in _SPECIAL_TYPES} | set(ids.values())
    names = f"{_architecture(metadata)} {metadata.raw(Keys.General.NAME)}"
    strips = model == "llama" and bool(PHI3_NAME.search(names))
    result.add_tokens(
        [
            AddedToken(
                token,
                special=i in special,
                normalized=False,
                rstrip=strips and token not in PHI3_UNSTRIPPED,
            )
            for i, token in enumerate(tokens)
            if i in special or types[i] == TokenType.USER_DEFINED
        ]
    )
    adds = {
        "bos": metadata.get(Key.ADD_BOS, bool, adds_bos),
        "eos": metadata.get(Key.ADD_EOS, bool),
    }
    added = {role: i for role, i in ids.items() if adds.get(role)}
    result.post_processor = _build_template(tokens, added)
    return result


def _architecture(metadata: Metadata) -> str:
    return metadata.get(Keys.General.ARCHITECTURE, str) or ""


def _unsupported(metadata: Metadata, what: str) -> CheckpointError:
    return CheckpointError(
        f"{metadata.where} has {what}, which cannot be rebuilt. Pass the original model as "
        "config=, and its tokenizer is used."
    )


def _read_tokens(metadata: Metadata) -> list[str]:
    """Every id needs a text of its own. Of two with one text, llama.cpp gives the later."""
    tokens = metadata.array(Key.LIST, str)
    if not tokens:
        raise _unsupported(metadata, "a tokenizer with no tokens")
    last = {token: i for i, token in enumerate(tokens) if token}
    return [token if last.get(token) == i else f"[UNUSED{i}]" for i, token in enumerate(tokens)]


def _find_pre_tokenizer(metadata: Metadata) -> PreTokenizer:
    name = metadata.get(Key.PRE, str, _DEFAULT_PRE.get(_architecture(metadata)))
    if name not in PRE_TOKENIZERS:
        what = f"the pre-tokenizer {name!r:.80}" if name else "no pre-tokenizer"
        raise _unsupported(metadata, what)
    return PRE_TOKENIZERS[name]


def _read_merges(metadata: Metadata, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    merges, stored = [], metadata.array(Key.MERGES, str) or []
    for merge in [] if stored == NO_MERGES else stored:
        left, _, right = merge.partition(" ")
        if left not in vocabulary or right not in vocabulary or left + right not in vocabulary:
            raise _unsupported(metadata, f"a merge, {merge!r:.80}, from outside its vocabulary")
        merges.append((left, right))
    return merges


def _build_bpe(metadata: Metadata, vocabulary: dict[str, int], rule: PreTokenizer) -> Tokenizer:
    if metadata.array(Key.MERGES, str) is None:
        raise _unsupported(metadata, "a byte-level tokenizer with no merges")
    merges = _read_merges(metadata, vocabulary)
    result = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.ignore_merges))
    if rule.nfc:
        result.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    result.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    result.decoder = decoders.ByteLevel()
    return result


def _build_sentencepiece(
    metadata: Metadata, vocabulary: dict[str, int], types: Sequence[int]
) -> Tokenizer:
    merges = _read_merges(metadata, vocabulary) or _infer_merges(metadata, vocabulary, types)
    ids = special_ids(metadata)
    unknown = list(vocabulary)[ids["unk"]] if "unk" in ids else None
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    normalize: list[Any] = [normalizers.Replace(" ", SPACE)]
    decode = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get(Key.ADD_PREFIX, bool, not _architecture(metadata).startswith("gemma")):
        normalize.insert(0, normalizers.Prepend(SPACE))
        decode.append(decoders.Strip(" ", left=1))
    result = Tokenizer(model)
    result.normalizer, result.decoder = normalizers.Sequence(normalize), decoders.Sequence(decode)
    return result


def _infer_merges(
    metadata: Metadata, vocabulary: Mapping[str, int], types: Sequence[int]
) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token of highest score.

    Of equal scores, as runs of spaces have, it takes the leftmost, which is the run that has
    grown longest. A vocabulary converted without its scores is still in the order of its merges.
    """
    scores = metadata.array(Key.SCORES, float, len(types)) or [0.0] * len(types)
    plain = {token: i for token, i in vocabulary.items() if types[i] == TokenType.NORMAL}
    if (longest := max(map(len, plain), default=0)) > _LONGEST_PIECE:
        raise _unsupported(metadata, f"a token of {longest:,} characters")
    scored = len({scores[i] for i in plain.values()}) > 1
    ranked = [
        (-scores[i] if scored else i, -cut, -len(token), token[:cut], token[cut:])
        for token, i in plain.items()
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return [(left, right) for *_, left, right in sorted(ranked)]


def _build_template(
    tokens: Sequence[str], added: Mapping[str, int]
) -> processors.TemplateProcessing:
    """Roles name the tokens here, because a template would misread a text that holds a colon."""

    def surround(text: str, segment: int) -> list[str]:
        return [f"{part}:{segment}" for part in ("bos", text, "eos") if part in (text, *added)]

    return processors.TemplateProcessing(
        single=surround("$A", 0),
        pair=surround("$A", 0) + surround("$B", 1),
        special_tokens=[
            {"id": role, "ids": [i], "tokens": [tokens[i]]} for role, i in added.items()
        ],
    )
