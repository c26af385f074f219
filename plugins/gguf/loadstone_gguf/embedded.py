"""The files of a Hugging Face folder that a GGUF file's metadata stands for."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gguf import Keys

from loadstone import CheckpointError
from loadstone_gguf.config import generation_config, model_config
from loadstone_gguf.header import Header
from loadstone_gguf.metadata import Metadata
from loadstone_gguf.tokenizer import build_tokenizer, tokenizer_config


def embedded_files(parts: Sequence[Header]) -> dict[str, Callable[[], bytes]]:
    header = _merge_headers(parts)
    metadata = header.metadata
    files = {
        "config.json": lambda: _dump_json(model_config(header)),
        "generation_config.json": lambda: _dump_json(generation_config(metadata)),
    }
    if metadata.get(Keys.Tokenizer.MODEL, str) not in (None, "none", "no_vocab"):
        files["tokenizer.json"] = lambda: build_tokenizer(metadata).to_str().encode()
        files["tokenizer_config.json"] = lambda: _dump_json(tokenizer_config(metadata))
        files |= {name: text.encode for name, text in _read_chat_templates(metadata).items()}
    return files


def _dump_json(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, indent=2).encode()


def _merge_headers(parts: Sequence[Header]) -> Header:
    """A split file has its metadata in the first part, and its tensors in any."""
    for index, part in enumerate(parts):
        number = part.metadata.get(Keys.Split.LLM_KV_SPLIT_NO, int) or 0
        count = part.metadata.get(Keys.Split.LLM_KV_SPLIT_COUNT, int) or 1
        if (number, count) != (index, len(parts)):
            raise CheckpointError(
                f"{part.metadata.where} is part {number + 1} of {count} of a model, and its name "
                "says otherwise. The parts of a split file must lie side by side, and this one's "
                f"name must end in -{number + 1:05}-of-{count:05}.gguf."
            )
    metadata = parts[0].metadata
    tensors = {name: info for part in parts for name, info in part.tensors.items()}
    total = metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, int)
    if len(parts) > 1 and total not in (None, len(tensors)):
        raise CheckpointError(
            f"{metadata.where} is of a model with {total} tensors, and the {len(parts)} parts hold "
            f"{len(tensors)}. They are not all from the same split: download or copy them again."
        )
    return Header(metadata, tensors)


def _read_chat_templates(metadata: Metadata) -> dict[str, str]:
    keys = {"chat_template.jinja": Keys.Tokenizer.CHAT_TEMPLATE}
    for name in metadata.array(Keys.Tokenizer.CHAT_TEMPLATES, str) or ():
        key = Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)
        keys[f"additional_chat_templates/{name}.jinja"] = key
    return {file: text for file, key in keys.items() if (text := metadata.get(key, str))}
