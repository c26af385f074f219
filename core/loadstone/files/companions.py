"""The tokenizer and processor files that travel with a model's weights."""

from __future__ import annotations

import dataclasses
import json
import os
import posixpath
import re
from collections.abc import Iterator

from loadstone.checkpoint import Embedded
from loadstone.errors import CheckpointError
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import parse_json
from loadstone.files.opening import embedded_in, locate
from loadstone.files.pending import as_committed
from loadstone.plugins.manager import manager_for
from loadstone.request import LoadRequest, Lora

COMPANION = re.compile(
    r"tokenizer[\w.-]*\.(json|model)(\.v\w+)?|tekken\.json|special_tokens_map\.json"
    r"|added_tokens\.json|[\w-]*vocab[\w-]*\.(json|txt)|merges\.txt|bpe\.codes|normalizer\.json"
    r"|[\w.-]*(spiece|sentencepiece|spm|tiktoken)[\w.-]*\.model|[\w-]+\.(spm|tiktoken)"
    r"|chat_template\.(json|jinja)|[\w-]*(processor|tokenizer)_config\.json|[\w-]+\.tokenizer"
    r"|(byte_maps|emoji|word_pronunciation|word_shape)\.json|dict\.txt"
)
_CODE = re.compile(r"\w[\w-]*\.py")
TEMPLATES = "additional_chat_templates/"
_TEMPLATE = re.compile(r"\w[\w.-]*\.jinja")


def companions_of(request: LoadRequest) -> dict[str, bytes]:
    """An adapter's files, which know its added tokens; else the source's; else those of the model
    that ``config=`` names."""
    plugins = manager_for(request.plugins)
    adapters = [request.for_lora(each) for each in request.loras if isinstance(each, Lora)]
    sources = [*adapters, request]
    if isinstance(request.config, str | os.PathLike):
        sources.append(request.for_source(request.config))
    failure: CheckpointError | None = None
    for index, source in enumerate(sources):
        claim, formats = locate(source, plugins)
        place = as_committed(claim.answer) if isinstance(claim.answer, Folder) else claim.answer
        if index >= len(adapters):
            embedded = embedded_in(place, formats) if isinstance(place, Folder) else place.embedded
            try:
                if files := _made(embedded):
                    return files
            except CheckpointError as error:
                # The files beside it may be another model's, so only config= can stand in.
                failure = failure or error
                continue
        folder = place if isinstance(place, Folder) else place.folder
        if folder is None or not (files := dict(_files(folder, COMPANION))):
            continue
        # A stock model may have a tokenizer with code of its own. Copying it runs nothing.
        configs = [data for name, data in files.items() if name.endswith("config.json")]
        if request.trust_remote_code or any(b'"auto_map"' in data for data in configs):
            files |= _files(folder, _CODE)
        if TEMPLATES in folder.names() and folder.selected is None:
            inner = posixpath.join(source.subfolder or "", TEMPLATES.rstrip("/"))
            templates = locate(dataclasses.replace(source, subfolder=inner), plugins)[0].answer
            if isinstance(templates, Folder):
                files |= {TEMPLATES + name: data for name, data in _files(templates, _TEMPLATE)}
        return files
    if failure is not None:
        raise failure
    return {}


def _made(embedded: Embedded) -> dict[str, bytes]:
    return {
        name: make()
        for name, make in embedded.items()
        if COMPANION.fullmatch(name) or re.fullmatch(TEMPLATES + _TEMPLATE.pattern, name)
    }


def _files(folder: Folder, pattern: re.Pattern[str]) -> Iterator[tuple[str, bytes]]:
    """Each file's name and contents, with JSON in the plain UTF-8 that transformers needs."""
    for name in folder.names():
        if pattern.fullmatch(name):
            file = folder.file(name)
            data = file.read(0, file.size)
            if name.endswith(".json") and json.detect_encoding(data) != "utf-8":
                parse_json(data, file.name)
                data = data.decode(json.detect_encoding(data)).encode()
            yield name, data
