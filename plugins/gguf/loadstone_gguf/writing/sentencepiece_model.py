"""The tokenizer of a source that has SentencePiece's ``tokenizer.model`` and no JSON form of it.

transformers reads that file only with the sentencepiece and protobuf packages.
"""

from __future__ import annotations

import json
import struct
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType
from transformers import PreTrainedTokenizerFast

from loadstone import CheckpointError, File
from loadstone_gguf.metadata import Metadata
from loadstone_gguf.tokenizer import ROLES, SPACE, Key, build_tokenizer, tokenizer_config
from loadstone_gguf.writing.tokenizer_kind import unsupported

MODEL_FILE = "tokenizer.model"
_CONFIG, _ADDED = "tokenizer_config.json", "added_tokens.json"
_COPIED = ("special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/")

# These are the numbers of the fields in sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_MODEL_TYPE, _SPACE_AS_SUFFIX = 3, 24
_ROLE_FIELDS = {"unk": (40, 0), "bos": (41, 1), "eos": (42, 2), "pad": (43, -1)}
_RULE_NAME, _RULE_TABLE, _ADDS_SPACE, _REMOVES_SPACES = 1, 2, 3, 4
_MODEL_TYPES = {1: "Unigram", 2: "BPE", 3: "Word", 4: "Char"}
_FIXED_WIDTHS = {1: 8, 5: 4}
# An id in a config decides how long the lists are, so it needs a bound.
_MOST_TOKENS = 1 << 22


def read_sentencepiece(files: Mapping[str, File]) -> Any:
    """A transformers tokenizer, with the added tokens and settings of the files beside it."""
    where = files[MODEL_FILE].name
    try:
        values = _read_model(_read(files[MODEL_FILE]))
    except (ValueError, LookupError, TypeError, AttributeError, struct.error) as error:
        raise CheckpointError(f"{where} is damaged, or is not a SentencePiece model.") from error
    try:
        config, added = _read_json(files, _CONFIG), _read_json(files, _ADDED)
        described = config.get("added_tokens_decoder", {})
        texts = {i: text for text, i in added.items()}
        _place_tokens(values, texts | {int(i): token["content"] for i, token in described.items()})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"The {_CONFIG} or {_ADDED} of {where} is damaged.") from error
    values[Key.ADD_BOS] = bool(config.get("add_bos_token", True))
    values[Key.ADD_EOS] = bool(config.get("add_eos_token", False))
    if config.get("add_prefix_space") is not None:
        values[Key.ADD_PREFIX] = bool(config["add_prefix_space"])

    metadata = Metadata(where, values)
    config = tokenizer_config(metadata) | config | {"tokenizer_class": "PreTrainedTokenizerFast"}
    config.pop("auto_map", None)
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in files if name.startswith(_COPIED)):
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(_read(files[name]))
        Path(scratch, _CONFIG).write_text(json.dumps(config))
        build_tokenizer(metadata).save(str(Path(scratch, "tokenizer.json")))
        try:
            return PreTrainedTokenizerFast.from_pretrained(scratch)
        except (ValueError, TypeError) as error:
            raise CheckpointError(f"Cannot read the settings of {where}: {error}") from error


def _read(file: File) -> bytes:
    return file.read(0, file.size)


def _read_json(files: Mapping[str, File], name: str) -> Any:
    return json.loads(_read(files[name])) if name in files else {}


def _read_model(data: bytes) -> dict[str, Any]:
    """The model as GGUF's keys, whose token types are numbered as SentencePiece's are."""
    fields = list(_fields(data))
    pieces = [dict(_fields(value)) for number, value in fields if number == _PIECES]
    trainer, rule = (dict(_fields(dict(fields)[number])) for number in (_TRAINER, _NORMALIZER))
    if (kind := _MODEL_TYPES[trainer.get(_MODEL_TYPE, 1)]) != "BPE":
        raise unsupported(f"a {kind} model, where only BPE is written")
    if rule.get(_RULE_TABLE):
        raise unsupported(f"the unknown normalizer {rule.get(_RULE_NAME, b'').decode()!r:.80}")
    if rule.get(_REMOVES_SPACES, True):
        raise unsupported("remove_extra_whitespaces=True")
    if trainer.get(_SPACE_AS_SUFFIX):
        raise unsupported("treat_whitespace_as_suffix=True")

    types = [TokenType(piece.get(_TYPE, TokenType.NORMAL)).value for piece in pieces]
    texts = [piece[_TEXT].decode() for piece in pieces]
    return {
        Key.MODEL: "llama",
        # User-defined pieces are sought in the text as it was given, where spaces are spaces.
        Key.LIST: [
            " " * len(text) if kind == TokenType.USER_DEFINED and not text.strip(SPACE) else text
            for text, kind in zip(texts, types, strict=True)
        ],
        Key.SCORES: [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces],
        Key.TOKEN_TYPE: types,
        Key.ADD_PREFIX: bool(rule.get(_ADDS_SPACE, True)),
        **{ROLES[role]: trainer.get(*field) for role, field in _ROLE_FIELDS.items()},
    }


def _place_tokens(values: dict[str, Any], added: Mapping[int, str]) -> None:
    """An added token may follow the pieces, with a gap or without, or rename one of them."""
    tokens, types = values[Key.LIST], values[Key.TOKEN_TYPE]
    if not all(0 <= i < _MOST_TOKENS and isinstance(text, str) for i, text in added.items()):
        raise ValueError("an added token has no text, or an id out of range")
    for i in range(len(tokens), max(added, default=0) + 1):
        tokens.append(f"[PAD{i}]")
        types.append(TokenType.UNUSED.value)
        values[Key.SCORES].append(0.0)
    for i, text in added.items():
        if tokens[i] != text.replace(SPACE, " "):
            tokens[i] = text
        if types[i] not in (TokenType.CONTROL, TokenType.UNKNOWN):
            types[i] = TokenType.USER_DEFINED.value


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field of a protobuf message: its number, and an integer or bytes."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, at = _varint(message, at)
            yield number, value
            continue
        size, at = _varint(message, at) if wire_type == 2 else (_FIXED_WIDTHS[wire_type], at)
        if at + size > len(message):
            raise ValueError("a field runs past the end")
        yield number, message[at : at + size]
        at += size


def _varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("an integer has no end")
