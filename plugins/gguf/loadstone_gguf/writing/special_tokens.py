"""The tokens that start a text, end it, pad it and stop generation."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from gguf import GGUFWriter, Keys, TokenType

from loadstone import LoadstoneWarning
from loadstone_gguf.tokenizer import (
    PHI3_NAME,
    PHI3_UNSTRIPPED,
    ROLES,
    STOP_IDS_KEY,
    STOP_TOKENS,
    Key,
)
from loadstone_gguf.writing.tokenizer_kind import Spec, unsupported


def add_special_tokens(
    writer: GGUFWriter,
    tokenizer: Any,
    model: Any,
    tokens: Sequence[str],
    types: Sequence[TokenType],
) -> None:
    """The tokenizer decides the roles, since a chat template prints its bos_token and eos_token."""
    stops = _configured_ids(model, "eos", len(tokens))
    before, after = _surrounding_ids(tokenizer)
    starts = _configured_ids(model, "bos", len(tokens))
    fallbacks = {
        "bos": [*before, *(i for i in starts if types[i] == TokenType.CONTROL)],
        "eos": [*after, *stops],
    }
    ids = {}
    for role, key in ROLES.items():
        candidates = getattr(tokenizer, f"{role}_token_id"), *fallbacks.get(role, ())
        if found := [i for i in candidates if i is not None and i < len(tokens)]:
            ids[role] = found[0]
            writer.add_uint32(key, found[0])
    for role, added, side in (("bos", before, "before"), ("eos", after, "after")):
        if added and added != [ids.get(role)]:
            names = tokenizer.convert_ids_to_tokens(added)
            raise unsupported(f"{names} {side} every text, where only its {role}_token can be")
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))
    if "eos" in ids:
        _add_stop_tokens(writer, list(dict.fromkeys([ids["eos"], *stops])), tokens)
    else:
        _warn(
            "Neither the tokenizer nor the generation config has an end token, so llama.cpp will "
            "stop at a default id of its own. Set the tokenizer's eos_token."
        )


def _configured_ids(model: Any, role: str, rows: int) -> list[int]:
    configs = getattr(model, "generation_config", None), model.config
    values = (getattr(config, f"{role}_token_id", None) for config in configs)
    value: int | list[int] = next((value for value in values if value is not None), [])
    return [i for i in ([value] if isinstance(value, int) else value) if 0 <= i < rows]


def _surrounding_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What encoding puts before and after a text. A config's add_bos_token is often untrue."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    ids, mask = encoded["input_ids"], encoded["special_tokens_mask"]
    if 0 not in mask:
        raise unsupported("no token for the letter a")
    return ids[: mask.index(0)], ids[len(ids) - mask[::-1].index(0) :]


def _add_stop_tokens(writer: GGUFWriter, stops: Sequence[int], tokens: Sequence[str]) -> None:
    """Beside the end token, which is first, llama.cpp reads two ids. Others it finds by name."""
    if len(stops) > 1:
        writer.add_array(STOP_IDS_KEY, stops)
    # Left alone, this token becomes llama.cpp's end of a message, and not its end of a turn.
    others = [i for i in stops[1:] if tokens[i] != "<|eom_id|>"]
    others.sort(key=lambda i: tokens[i] in STOP_TOKENS)
    for key, i in zip((Key.EOT_ID, Key.EOM_ID), others, strict=False):
        writer.add_uint32(key, i)
    if lost := [tokens[i] for i in others[2:] if tokens[i] not in STOP_TOKENS]:
        _warn(
            f"llama.cpp reads three stop tokens from a file, so it may not stop at {lost}. "
            "Give it those as stop strings."
        )


def mark_stripping(writer: GGUFWriter, spec: Spec) -> None:
    """Make the model's name say "phi3" just if added tokens take in the whitespace after them.

    That is llama.cpp's only switch for it. Under such a name it also fails to load a vocabulary
    that lacks one of Phi-3's tokens.
    """
    if (entry := writer.kv_data[0].get(Keys.General.NAME)) is None:
        return
    strips = {token["content"]: token["rstrip"] for token in spec["added_tokens"]}
    votes = [flag for text, flag in strips.items() if text not in PHI3_UNSTRIPPED]
    # The few tokens that a fine-tune adds do not strip, and are outvoted.
    if strips.keys() >= {"</s>", *PHI3_UNSTRIPPED} and 2 * sum(votes) > len(votes):
        entry.value += "" if PHI3_NAME.search(entry.value) else " (phi3 tokenizer)"
    else:
        entry.value = PHI3_NAME.sub(r"\1 \2", entry.value)


def _warn(message: str) -> None:
    warnings.warn(message, LoadstoneWarning, stacklevel=2)
