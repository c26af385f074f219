"""A model's tokenizer as GGUF's keys."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import GGUFValueType, GGUFWriter

from loadstone import CheckpointError, Export, File, LoadstoneWarning, parse_json
from loadstone_gguf.tokenizer import NO_MERGES, Key
from loadstone_gguf.writing.sentencepiece_model import MODEL_FILE, read_sentencepiece
from loadstone_gguf.writing.special_tokens import add_special_tokens, mark_stripping
from loadstone_gguf.writing.tokenizer_kind import ByteLevel, Spec, find_kind, unsupported
from loadstone_gguf.writing.tokens import adapt_pieces, list_tokens

_TOKENIZER_FILE = "tokenizer.json"
# Without this, llama.cpp's detokenizer drops the spaces before punctuation under some names.
_CLEAN_SPACES_KEY = "tokenizer.ggml.clean_spaces"


def add_vocabulary(writer: GGUFWriter, export: Export, rows: int) -> None:
    """`rows` is the size of the embedding."""
    if (tokenizer := _load_tokenizer(export)) is None:
        warnings.warn(
            "The source has no tokenizer, so llama.cpp can give this file token ids but no text. "
            "Pass a model that has the tokenizer as config=, to convert or to load.",
            LoadstoneWarning,
            stacklevel=2,
        )
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(rows)
        return

    spec = _read_spec(tokenizer)
    kind = find_kind(spec)
    if isinstance(kind, ByteLevel) and (file := export.files.get(_TOKENIZER_FILE)):
        kind = find_kind(_with_stated_rules(spec, file))
    tokens, types = list_tokens(spec, rows, export.files)
    if isinstance(kind, ByteLevel):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(kind.pre)
        writer.add_bool(_CLEAN_SPACES_KEY, False)
        merges = [" ".join(pair) for pair in spec["model"]["merges"]]
        _add_array(writer, Key.MERGES, merges or NO_MERGES, GGUFValueType.STRING)
    else:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_add_space_prefix(kind.adds_space)
        scores = adapt_pieces(spec, tokens, types, tokenizer.unk_token_id)
        _add_array(writer, Key.SCORES, scores, GGUFValueType.FLOAT32)
    _add_array(writer, Key.LIST, tokens, GGUFValueType.STRING)
    _add_array(writer, Key.TOKEN_TYPE, types, GGUFValueType.INT32)
    add_special_tokens(writer, tokenizer, export.model, tokens, types)
    mark_stripping(writer, spec)
    _add_chat_templates(writer, tokenizer.chat_template)


def _load_tokenizer(export: Export) -> Any:
    """None if the source has no tokenizer files."""
    try:
        return export.tokenizer()
    except CheckpointError as error:
        # An error with a cause is that of transformers. Others are about missing or corrupt files.
        if error.__cause__ and MODEL_FILE in export.files and _TOKENIZER_FILE not in export.files:
            return read_sentencepiece(export.files)
        raise


def _read_spec(tokenizer: Any) -> Spec:
    """What the tokenizer does, which its class may have changed from what its file says."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise unsupported(f"the class {type(tokenizer).__name__}, whose rules are Python code")
    spec: Spec = json.loads(tokenizer.backend_tokenizer.to_str())
    # Given only its settings, a tokenizer class makes up a vocabulary of its special tokens.
    if tokenizer.vocab_size <= len(spec["added_tokens"]):
        added = {token["content"] for token in spec["added_tokens"]}
        if added.issuperset(tokenizer.get_vocab()):
            raise CheckpointError(
                "The source has a tokenizer's settings, but not its vocabulary. Put its "
                "tokenizer.json beside them, or pass the original model as config=."
            )
    return spec


def _with_stated_rules(spec: Spec, file: File) -> Spec:
    """A class of transformers 5 may put in its own rules, but the model was trained with these."""
    stated = parse_json(file.read_prefix(file.size), file.name)
    steps = {key: stated.get(key) for key in ("normalizer", "pre_tokenizer")}
    model = {**spec["model"], "ignore_merges": stated["model"].get("ignore_merges")}
    return {**spec, **steps, "model": model}


def _add_array(writer: GGUFWriter, key: str, items: Sequence[Any], kind: GGUFValueType) -> None:
    """Told the type, the library does not work it out for each item."""
    writer.add_key_value(key, items, GGUFValueType.ARRAY, kind)


def _add_chat_templates(writer: GGUFWriter, templates: str | Mapping[str, str] | None) -> None:
    """The library's own method would order the names differently in each process."""
    named = {"default": templates} if isinstance(templates, str) else dict(templates or {})
    writer.add_string(Key.CHAT_TEMPLATE, named.pop("default", ""))
    writer.add_array(Key.CHAT_TEMPLATES, sorted(named))
    for name in sorted(named):
        writer.add_string(Key.CHAT_TEMPLATE_N.format(name=name), named[name])
