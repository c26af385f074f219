"""The files of tokenizers and processors: their names, and how two sets of them combine.

Everything here is read from the files as data. No tokenizer is built, so none of its code runs.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from loadstone.base.errors import CheckpointError
from loadstone.files.file import File
from loadstone.files.jsonfile import read_json
from loadstone.files.memory import MemoryFile, read_bytes

Files = Mapping[str, File]

TEMPLATES = "additional_chat_templates/"
_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
_PROCESSOR_CONFIG = "processor_config.json"
# transformers prefers these sections of a processor's config to the files that they replace.
_SECTIONS = {
    "feature_extractor": "preprocessor_config.json",
    "image_processor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}
_VOCABULARY = re.compile(
    r"(?!tokenizer_config)tokenizer[\w.-]*\.(json|model)(\.v\w+)?|tekken\.json|dict\.txt"
    r"|[\w-]*vocab[\w-]*\.(json|txt)|merges\.txt|bpe\.codes|[\w-]+\.(spm|tiktoken|tokenizer)"
    r"|[\w.-]*(spiece|sentencepiece|spm|tiktoken)[\w.-]*\.model"
    r"|(byte_maps|emoji|word_pronunciation|word_shape)\.json"
)
_TEMPLATE = re.compile(rf"chat_template\.(json|jinja)|{TEMPLATES}\w[\w.-]*\.jinja")
_PROCESSOR = re.compile(r"[\w-]*(processor|tokenizer)_config\.json|normalizer\.json")

# People rename a few reserved tokens, and what results is still the same tokenizer.
_AGREEING_SHARE = 0.98
_SAMPLED_TOKENS = 500


def is_vocabulary(name: str) -> bool:
    return bool(_VOCABULARY.fullmatch(name))


def is_tokenizer(name: str) -> bool:
    settings = name in (_CONFIG, _SPECIAL_TOKENS, _ADDED_TOKENS)
    return settings or is_vocabulary(name) or bool(_TEMPLATE.fullmatch(name))


def is_preprocessor(name: str) -> bool:
    """Whether a file belongs to a tokenizer, or to a processor of images or sound."""
    return is_tokenizer(name) or bool(_PROCESSOR.fullmatch(name))


def _read_json(files: Files, name: str) -> dict[str, Any]:
    """A damaged file counts as empty here. Whoever builds the tokenizer reports the damage."""
    with suppress(CheckpointError):
        return read_json(files[name]) if name in files else {}
    return {}


def _token_text(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def token_ids(files: Files) -> dict[str, int]:
    """Each token's id, as far as the files that are text give them."""
    fast = _read_json(files, "tokenizer.json")
    ids: dict[Any, Any] = {}
    match fast.get("model"):
        case {"vocab": dict(table)}:
            ids = dict(table)
        case {"vocab": list(scored)}:
            ids = {str(e[0]): at for at, e in enumerate(scored) if isinstance(e, list) and e}
        case _ if "vocab.txt" in files:
            lines = read_bytes(files["vocab.txt"]).decode("utf-8-sig", "replace").split("\n")
            ids = {token.removesuffix("\r"): at for at, token in enumerate(lines) if token}
        case _:
            ids = _read_json(files, "vocab.json")
    ids |= _read_json(files, _ADDED_TOKENS)
    if isinstance(added := fast.get("added_tokens"), list):
        ids |= {str(_token_text(each)): each.get("id") for each in added if isinstance(each, dict)}
    if isinstance(added := _read_json(files, _CONFIG).get("added_tokens_decoder"), dict):
        ids |= {str(_token_text(token)): int(at) for at, token in added.items() if at.isdecimal()}
    return {token: at for token, at in ids.items() if type(at) is int}


def special_token_ids(files: Files) -> dict[str, int]:
    """Those of ``bos_token_id``, ``eos_token_id`` and ``pad_token_id`` that a tokenizer has."""
    config = _read_json(files, _CONFIG)
    if "added_tokens_decoder" not in config:  # Only then does transformers read the older file.
        config |= _read_json(files, _SPECIAL_TOKENS)
    tokens = {key: _token_text(config.get(key)) for key in ("bos_token", "eos_token", "pad_token")}
    ids = token_ids(files) if any(tokens.values()) else {}
    return {f"{key}_id": ids[t] for key, t in tokens.items() if isinstance(t, str) and t in ids}


def share_a_vocabulary(first: Files, second: Files) -> bool:
    """Whether two tokenizers number their tokens alike, apart from those that one has added."""
    for name in filter(is_vocabulary, first.keys() & second.keys()):
        if name != "merges.txt" and read_bytes(first[name]) == read_bytes(second[name]):
            return True
    smaller, few, many = first, token_ids(first), token_ids(second)
    if len(few) > len(many):
        smaller, few, many = second, many, few
    if models := [name for name in smaller if name.endswith((".model", ".spm"))]:
        # SentencePiece's file holds each piece as UTF-8, in the order of the ids.
        data, position, found = read_bytes(smaller[models[0]]), 0, 0
        sample = sorted(many, key=many.__getitem__)[:_SAMPLED_TOKENS]
        for token in sample:
            if (at := data.find(token.encode(errors="replace"), position, position + 1000)) >= 0:
                position, found = at, found + 1
        return found >= _AGREEING_SHARE * len(sample) > 0
    agreeing = sum(many.get(token) == at for token, at in few.items())
    return agreeing >= _AGREEING_SHARE * len(few) > 0


def overlaid(base: Files, top: Files) -> dict[str, File]:
    """`top`'s files, and those of `base` that neither have their names nor would override them."""
    if not (base and top):
        return {**base, **top}
    config, overridden = _read_json(top, _CONFIG), set()
    mixes = any(map(is_vocabulary, top)) and any(map(is_vocabulary, base.keys() - top.keys()))
    if mixes and not share_a_vocabulary(base, top):
        overridden |= {*filter(is_vocabulary, base), _ADDED_TOKENS, _SPECIAL_TOKENS}
    if config.get("chat_template") or any(map(_TEMPLATE.fullmatch, top)):
        overridden.add("chat_template.json")
    if config.get("chat_template"):
        overridden |= set(filter(_TEMPLATE.fullmatch, base))
    special_tokens = _read_json(base, _SPECIAL_TOKENS)
    if any(
        _token_text(special_tokens[key]) != _token_text(config[key])
        for key in special_tokens.keys() & config.keys()
    ):
        overridden.add(_SPECIAL_TOKENS)
    files = {name: file for name, file in base.items() if name not in overridden}
    sections = _read_json(base, _PROCESSOR_CONFIG)
    replaced = {key for key, name in _SECTIONS.items() if key in sections and name in top}
    if replaced:
        rest = json.dumps({k: v for k, v in sections.items() if k not in replaced}, indent=2)
        files[_PROCESSOR_CONFIG] = MemoryFile.copy_of(base[_PROCESSOR_CONFIG], rest.encode())
    return files | dict(top)
