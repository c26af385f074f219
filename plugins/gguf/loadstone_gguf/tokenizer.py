"""A ``tokenizers`` tokenizer and its config, from a GGUF file's vocabulary."""

from __future__ import annotations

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
from loadstone_gguf.splits import SPLITS, Split

Key = Keys.Tokenizer

_SPACE = "\u2581"
# Finding the merges of a token takes the square of its length.
_LONGEST_PIECE = 512
_ROLES = {"bos": Key.BOS_ID, "eos": Key.EOS_ID, "unk": Key.UNK_ID, "pad": Key.PAD_ID}
# A file gives one end token of the several that a chat model has. llama.cpp, too, goes by name.
_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>")


def special_ids(metadata: Metadata, size: int | None = None) -> dict[str, int]:
    """Ids by role. One outside the vocabulary, such as -1 stored unsigned, means "none"."""
    size = size or len(metadata.array(Key.LIST, str) or ()) or 1 << 31
    usual = {"unk": 0, "bos": 1, "eos": 2} if metadata.get(Key.MODEL, str) == "llama" else {}
    stated = {
        role: at for role, key in _ROLES.items() if (at := metadata.get(key, int)) is not None
    }
    return {role: at for role, at in (usual | stated).items() if 0 <= at < size}


def stop_ids(metadata: Metadata) -> list[int]:
    tokens = metadata.array(Key.LIST, str) or []
    stated = [
        special_ids(metadata).get("eos"),
        *(metadata.get(k, int) for k in (Key.EOT_ID, Key.EOM_ID)),
    ]
    ids = [at for at in stated if at is not None and 0 <= at < (len(tokens) or 1 << 31)]
    return list(dict.fromkeys([*ids, *(at for at, token in enumerate(tokens) if token in _ENDS)]))


def tokenizer_config(metadata: Metadata) -> dict[str, Any]:
    tokens, ids = _tokens(metadata), special_ids(metadata)
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        # An absent role is written as null, or a tokenizer class would add a default of its own.
        **{f"{role}_token": tokens[ids[role]] if role in ids else None for role in _ROLES},
    }


def tokenizer(metadata: Metadata) -> Tokenizer:
    tokens, ids, model = _tokens(metadata), special_ids(metadata), metadata.get(Key.MODEL, str)
    kinds = metadata.array(Key.TOKEN_TYPE, int, len(tokens)) or [TokenType.NORMAL] * len(tokens)
    vocabulary = {token: at for at, token in enumerate(tokens)}
    if model == "llama":
        result, adds_bos = _sentencepiece(metadata, vocabulary, kinds), True
    elif model == "gpt2":
        split = _split(metadata)
        result, adds_bos = _byte_level(metadata, vocabulary, split), split.adds_bos
    else:
        raise _unknown(metadata, f"a tokenizer of the kind {model!r:.80}")

    special = {
        at for at, kind in enumerate(kinds) if kind in (TokenType.CONTROL, TokenType.UNKNOWN)
    }
    special |= set(ids.values())
    result.add_tokens(
        [
            AddedToken(token, special=at in special, normalized=False)
            for at, token in enumerate(tokens)
            if at in special or kinds[at] == TokenType.USER_DEFINED
        ]
    )
    stated = metadata.get(Key.ADD_BOS, bool)
    added = {"bos": adds_bos if stated is None else stated, "eos": metadata.get(Key.ADD_EOS, bool)}
    result.post_processor = _framing(tokens, {r: ids[r] for r in added if added[r] and r in ids})
    return result


def _unknown(metadata: Metadata, what: str) -> CheckpointError:
    return CheckpointError(
        f"{metadata.where} has {what}, which cannot be rebuilt. Pass the original model as "
        "config=, and its tokenizer is used."
    )


def _tokens(metadata: Metadata) -> list[str]:
    """Every id needs a text of its own. Of two with one text, llama.cpp gives the later."""
    tokens = metadata.array(Key.LIST, str)
    if not tokens:
        raise _unknown(metadata, "a tokenizer with no tokens")
    last = {token: at for at, token in enumerate(tokens) if token}
    return [token if last.get(token) == at else f"[UNUSED{at}]" for at, token in enumerate(tokens)]


def _split(metadata: Metadata) -> Split:
    name = metadata.get(Key.PRE, str)
    if name is None and (metadata.get(Keys.General.ARCHITECTURE, str) or "").startswith("qwen"):
        name = "qwen2"  # Files from before this key.
    if name not in SPLITS:
        raise _unknown(metadata, f"the pre-tokenizer {name!r:.80}" if name else "no pre-tokenizer")
    return SPLITS[name]


def _stated_merges(metadata: Metadata, vocabulary: Mapping[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in metadata.array(Key.MERGES, str) or ():
        left, _, right = merge.partition(" ")
        if left not in vocabulary or right not in vocabulary or left + right not in vocabulary:
            raise _unknown(metadata, f"a merge, {merge!r:.80}, from outside its vocabulary")
        merges.append((left, right))
    return merges


def _byte_level(metadata: Metadata, vocabulary: dict[str, int], split: Split) -> Tokenizer:
    if metadata.array(Key.MERGES, str) is None:
        raise _unknown(metadata, "a byte-level tokenizer with no merges")
    merges = _stated_merges(metadata, vocabulary)
    result = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=split.whole_words))
    if split.composes:
        result.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    result.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    result.decoder = decoders.ByteLevel()
    return result


def _sentencepiece(
    metadata: Metadata, vocabulary: dict[str, int], kinds: Sequence[int]
) -> Tokenizer:
    merges = _stated_merges(metadata, vocabulary) or _implied_merges(metadata, vocabulary, kinds)
    ids = special_ids(metadata)
    unknown = list(vocabulary)[ids["unk"]] if "unk" in ids else None
    model = models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    reading: list[Any] = [normalizers.Replace(" ", _SPACE)]
    writing = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get(Key.ADD_PREFIX, bool) is not False:
        reading.insert(0, normalizers.Prepend(_SPACE))
        writing.append(decoders.Strip(" ", left=1))
    result = Tokenizer(model)
    result.normalizer, result.decoder = normalizers.Sequence(reading), decoders.Sequence(writing)
    return result


def _implied_merges(
    metadata: Metadata, vocabulary: Mapping[str, int], kinds: Sequence[int]
) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token of highest score.

    Of equal scores, as runs of spaces have, it takes the leftmost, which is the run that has
    grown longest. A vocabulary converted without its scores is still in the order of its merges.
    """
    scores = metadata.array(Key.SCORES, float, len(kinds)) or [0.0] * len(kinds)
    plain = {token: at for token, at in vocabulary.items() if kinds[at] == TokenType.NORMAL}
    if (longest := max(map(len, plain), default=0)) > _LONGEST_PIECE:
        raise _unknown(metadata, f"a token of {longest:,} characters")
    scored = len({scores[at] for at in plain.values()}) > 1
    ranked = [
        (-scores[at] if scored else at, -cut, -len(token), token[:cut], token[cut:])
        for token, at in plain.items()
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    return [(left, right) for *_, left, right in sorted(ranked)]


def _framing(tokens: Sequence[str], added: Mapping[str, int]) -> processors.TemplateProcessing:
    """Roles name the tokens here, because a template would misread a text that holds a colon."""

    def around(text: str, segment: int) -> list[str]:
        return [f"{part}:{segment}" for part in ("bos", text, "eos") if part in (text, *added)]

    return processors.TemplateProcessing(
        single=around("$A", 0),
        pair=around("$A", 0) + around("$B", 1),
        special_tokens=[
            {"id": role, "ids": [at], "tokens": [tokens[at]]} for role, at in added.items()
        ],
    )
