"""Telling another model's tokenizer in a folder from one that the user made for this model."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loadstone.files.file import File, LocalFile
from loadstone.files.memory import read_bytes
from loadstone.sources.tokenizers import is_vocabulary, share_a_vocabulary, token_ids

#: The manifest's key for the digest of the tokenizer that the saved model was loaded with.
TOKENIZER_KEY = "tokenizer"

_ARCHITECTURE_FIELDS = ("model_type", "hidden_size", "d_model", "n_embd")


@dataclass(frozen=True)
class ModelToSave:
    """What is known of a model before it is saved in a folder.

    Attributes:
        files: the files to save beside its weights and its config.
        generation: its generation config and then its source's, without their versions.
        in_place: whether it was loaded from that same folder.
        is_saved: tells whether the folder holds its weights already.
        leaves_other_files: whether to leave the tokenizer and the other files that it does not
            bring, whatever model they came with, as transformers' ``save_pretrained`` does.
    """

    files: Mapping[str, File]
    config: Mapping[str, Any]
    generation: Sequence[Mapping[str, Any]]
    in_place: bool
    loaded_at: float
    is_saved: Callable[[], bool]
    format_version: int
    leaves_other_files: bool = False

    @property
    def changes_generation(self) -> bool:
        return self.leaves_other_files or self.generation[0] != self.generation[-1]

    @functools.cached_property
    def tokenizer_digest(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(filter(is_vocabulary, self.files)):
            digest.update(read_bytes(self.files[name]))
        return digest.hexdigest()


def strip_versions(settings: Mapping[str, Any]) -> dict[str, Any]:
    versions = ("transformers_version", "_from_model_config")
    return {key: value for key, value in settings.items() if key not in versions}


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return part if isinstance(part := config.get("text_config"), dict) else config


def _is_same_architecture(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    first, second = _text_config(first), _text_config(second)
    return all(first[k] == second[k] for k in _ARCHITECTURE_FIELDS if k in first and k in second)


def is_config_of(source: Mapping[str, Any], model: Mapping[str, Any]) -> bool:
    """Whether a model can have come from a source. Its vocabulary may have grown since."""
    before, now = (_text_config(each).get("vocab_size") for each in (source, model))
    has_shrunk = isinstance(before, int) and isinstance(now, int) and now < before
    return _is_same_architecture(source, model) and not has_shrunk


def is_another_model(
    existing: Mapping[str, LocalFile],
    config: Mapping[str, Any],
    manifest: Mapping[str, Any],
    new: ModelToSave,
) -> bool:
    """Whether a folder's `existing` files, `config` and `manifest` are another model's."""
    vocab_size = _text_config(new.config).get("vocab_size")
    is_same_architecture = _is_same_architecture(config, new.config)
    if is_same_architecture and manifest.get(TOKENIZER_KEY) == new.tokenizer_digest:
        return False
    existing_ids, new_ids = token_ids(existing), token_ids(new.files)
    if new_ids and len(new_ids) != len(existing_ids) == vocab_size:
        return False  # The model was resized to fit the existing tokenizer.
    if not is_same_architecture:
        return True
    if any(map(is_vocabulary, existing)):
        if not any(map(is_vocabulary, new.files)):
            return TOKENIZER_KEY in manifest or _text_config(config).get("vocab_size") != vocab_size
        if not share_a_vocabulary(existing, new.files):
            return True
        if new_ids and existing_ids.keys() > new_ids.keys():
            return False
    # A base model and its fine-tune differ only in settings, as an edited tokenizer does.
    is_recent = any(file.path.stat().st_mtime > new.loaded_at for file in existing.values())
    return not (new.in_place or is_recent or new.is_saved())
