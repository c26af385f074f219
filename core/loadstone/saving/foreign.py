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

#: The manifest's digest of the tokenizer that the saved model was loaded with.
TOKENIZER = "tokenizer"

_IDENTITY = ("model_type", "hidden_size", "d_model", "n_embd")


@dataclass(frozen=True)
class NewModel:
    """The model that is about to be saved in a folder.

    Attributes:
        files: all that goes beside its weights and its config.
        generation: its generation settings, and then its source's, without their versions.
        is_source: whether it was loaded from that very folder.
        loaded_at: when it was loaded.
        is_there: tells whether the folder holds its weights already.
    """

    files: Mapping[str, File]
    config: Mapping[str, Any]
    generation: Sequence[Mapping[str, Any]]
    is_source: bool
    loaded_at: float
    is_there: Callable[[], bool]

    @property
    def changes_generation(self) -> bool:
        return self.generation[0] != self.generation[-1]

    @functools.cached_property
    def tokenizer(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(filter(is_vocabulary, self.files)):
            digest.update(read_bytes(self.files[name]))
        return digest.hexdigest()


def without_versions(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        k: v for k, v in settings.items() if k not in ("transformers_version", "_from_model_config")
    }


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return part if isinstance(part := config.get("text_config"), dict) else config


def _are_of_a_kind(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    first, second = _text_config(first), _text_config(second)
    return all(first[key] == second[key] for key in first.keys() & second.keys() & {*_IDENTITY})


def is_config_of(source: Mapping[str, Any], model: Mapping[str, Any]) -> bool:
    """Whether a model can have come from a source. Its vocabulary may have grown since."""
    before, now = (_text_config(each).get("vocab_size") for each in (source, model))
    has_shrunk = isinstance(before, int) and isinstance(now, int) and now < before
    return _are_of_a_kind(source, model) and not has_shrunk


def is_foreign(
    present: Mapping[str, LocalFile],
    config: Mapping[str, Any],
    manifest: Mapping[str, Any],
    new: NewModel,
) -> bool:
    """For the files that are `present` beside a model with this config and this manifest."""
    rows = _text_config(new.config).get("vocab_size")
    is_of_a_kind = _are_of_a_kind(config, new.config)
    if is_of_a_kind and manifest.get(TOKENIZER) == new.tokenizer:
        return False
    theirs, ours = token_ids(present), token_ids(new.files)
    if ours and len(ours) != len(theirs) == rows:
        return False  # The model was resized to fit them.
    if not is_of_a_kind:
        return True
    if any(map(is_vocabulary, present)):
        if not any(map(is_vocabulary, new.files)):
            return TOKENIZER in manifest or _text_config(config).get("vocab_size") != rows
        if not share_a_vocabulary(present, new.files):
            return True
        if ours and theirs.keys() > ours.keys():
            return False
    # A base model and its fine-tune differ only in settings, as an edited tokenizer does.
    is_recent = any(file.path.stat().st_mtime > new.loaded_at for file in present.values())
    return not (new.is_source or is_recent or new.is_there())
