"""The text, type and score of the token for each row of the embedding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gguf import TokenType

from loadstone import File, OptionError
from loadstone_gguf.tokenizer import SPACE
from loadstone_gguf.writing.tokenizer_kind import BYTE_TOKEN, Spec

# Gemma 3's text-only models share a tokenizer with those that see, but have no row for this.
_ROWLESS = ("<image_soft_token>",)
_LISTS_OF_ADDED = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")


def list_tokens(
    spec: Spec, rows: int, files: Mapping[str, File]
) -> tuple[list[str], list[TokenType]]:
    texts = {i: text for text, i in spec["model"]["vocab"].items()}
    types = dict.fromkeys(texts, TokenType.NORMAL)
    for token in spec["added_tokens"]:
        i, text = token["id"], token["content"]
        if i < rows or (text not in _ROWLESS and _is_in_files(text, files)):
            texts[i] = text
            types[i] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if beyond := sorted(i for i in texts if i >= rows and texts[i] not in _ROWLESS):
        raise OptionError(
            f"The tokenizer has ids up to {beyond[-1]:,} and the embedding only {rows:,} rows, so "
            f"{texts[beyond[0]]!r:.80} has no row. If tokens were added, call "
            "resize_token_embeddings(len(tokenizer)) on the model and save it again."
        )

    taken = set(texts.values())
    for i in range(rows):
        # llama.cpp ends a text at a zero byte, and aborts if two tokens are then alike.
        if not (text := texts.get(i)) or "\0" in text or text == f"[PAD{i}]":
            filler = f"[PAD{i}]"
            while filler != text and filler in taken:
                filler += "_"
            texts[i], types[i] = filler, TokenType.UNUSED
    return [texts[i] for i in range(rows)], [types[i] for i in range(rows)]


def _is_in_files(text: str, files: Mapping[str, File]) -> bool:
    """A tokenizer class adds its own default for a role that the source's files leave open.

    Those defaults are ASCII, which JSON spells in one way.
    """
    found = (files[name] for name in _LISTS_OF_ADDED if name in files)
    plain = text.isascii() and text.isprintable() and not {'"', "\\"} & set(text)
    return not plain or any(f'"{text}"'.encode() in file.read(0, file.size) for file in found)


def adapt_pieces(
    spec: Spec, tokens: list[str], types: list[TokenType], unknown: int | None
) -> Sequence[float]:
    """Give SentencePiece's tokens their own types, in place, and return their scores.

    Of all neighbours, llama.cpp joins the two that make the token of highest score. So a token
    scores by the first merge that makes it.
    """
    merges = spec["model"]["merges"]
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    scores, taken = [-float(ranks.get(token, len(ranks))) for token in tokens], set(tokens)
    for i, token in enumerate(tokens):
        if i == unknown and types[i] == TokenType.CONTROL:
            types[i] = TokenType.UNKNOWN
        elif types[i] == TokenType.NORMAL and BYTE_TOKEN.fullmatch(token):
            types[i] = TokenType.BYTE
        elif types[i] == TokenType.USER_DEFINED and not token.strip(SPACE):
            # Gemma has runs of spaces as added tokens, which llama.cpp would print as they stand.
            if token in ranks or token == SPACE or " " * len(token) in taken:
                types[i] = TokenType.NORMAL
            else:
                tokens[i] = " " * len(token)
    return scores
