"""What a save does to the files that its folder already holds: the old model's and the user's."""

from __future__ import annotations

import filecmp
import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from loadstone.base.errors import CheckpointError, OptionError, join_names
from loadstone.checksums.manifest import MANIFEST, hashes_in, sha256
from loadstone.files.file import File, LocalFile
from loadstone.files.jsonfile import read_json
from loadstone.files.memory import MemoryFile, read_bytes
from loadstone.saving.other_model import (
    TOKENIZER_KEY,
    ModelToSave,
    is_another_model,
    strip_versions,
)
from loadstone.sources import tokenizers
from loadstone.sources.pending import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from loadstone.sources.sidefiles import QUANTIZATION_FILES
from loadstone.sources.tokenizers import TEMPLATES, is_preprocessor, is_tokenizer, is_vocabulary

WEIGHTS = re.compile(
    r"(diffusion_pytorch_)?model((-\d+-of-\d+)?\.safetensors|\.safetensors\.index\.json)"
)
REPLACED_FOLDER = ".loadstone.replaced"
_ANY_WEIGHTS = re.compile(r"((diffusion_)?pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_DOCUMENTS = re.compile(r".*\.md|(LICEN[CS]E|NOTICE).*|\.gitattributes", re.IGNORECASE)


@dataclass(frozen=True)
class FileChanges:
    """What a save does to a folder, beyond writing weights and a config.

    Attributes:
        to_write: the new files, except those that give way to the user's.
        to_keep: the existing files that stay, and that the manifest is to list.
        stale: the files to delete, as in `PendingSave`.
        replaced: backups of another model's files, which the manifest is not to list.
    """

    to_write: Mapping[str, File] = field(default_factory=dict)
    to_keep: Iterable[str] = ()
    stale: Mapping[str, str] = field(default_factory=dict)
    replaced: Mapping[str, File] = field(default_factory=dict)
    manifest_fields: Mapping[str, object] = field(default_factory=dict)
    warnings: Iterable[str] = ()


def try_read_json(path: Path) -> dict[str, Any] | None:
    """A damaged file from an earlier save must not stand in the way of a new save."""
    with suppress(CheckpointError):
        return read_json(LocalFile(path))
    return None


def find_obstacle(folder: Path, name: str) -> str | None:
    """Why no file can be put at `name` without leaving the folder or destroying something."""
    # Unlike pathlib's, these tests accept any name, such as one that is too long.
    for parent in PurePosixPath(name).parents[:-1]:
        if os.path.islink(folder / parent):  # noqa: PTH114
            return f"{parent} is a link to another place"
        if os.path.isfile(folder / parent):  # noqa: PTH113
            return f"{parent} is a file"
    return f"{name} is a folder" if os.path.isdir(folder / name) else None  # noqa: PTH112


def _is_file(folder: Path, name: str) -> bool:
    return os.path.isfile(folder / name)  # noqa: PTH113


def is_stale(folder: Path, name: str, digest: object) -> bool:
    """Whether a file is a part of the earlier model, or still as the earlier save wrote it."""
    if find_obstacle(folder, name) or name in (CONFIG, MANIFEST):
        return False
    if WEIGHTS.fullmatch(name) or (name, digest) == (GENERATION_CONFIG, ""):
        return True
    return _is_file(folder, name) and sha256(folder / name) == digest


def holds_a_model(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    return CONFIG in names and any(map(_ANY_WEIGHTS.fullmatch, names))


def plan_file_changes(folder: Path, new: ModelToSave) -> FileChanges:
    manifest, old_config = (try_read_json(folder / name) or {} for name in (MANIFEST, CONFIG))
    unedited = _find_unedited(folder, manifest)
    _refuse_adapter(folder, unedited)
    names = [path.name for path in folder.iterdir()]
    weights = dict.fromkeys(filter(WEIGHTS.fullmatch, names), "")
    names += (f"{TEMPLATES}{path.name}" for path in (folder / TEMPLATES).glob("*.jinja"))
    names = sorted({*filter(_goes_with_a_model, names), *new.files})
    existing = {name: LocalFile(folder / name) for name in names if _is_file(folder, name)}
    # No earlier save wrote these as they are, so each may be the only copy of someone's work.
    edited = {n: f for n, f in existing.items() if n not in unedited and not _is_same(n, f, new)}

    may_be_other = holds_a_model(folder) and not new.leaves_other_files
    is_other = may_be_other and is_another_model(existing, old_config, manifest, new)
    if is_other:
        moved, reason = _find_other_models_files(existing, edited, new), "of another model"
    else:
        moved, reason = _find_clashes(folder, old_config, edited, new), "unlike this model's"
    # A reader would apply these to the new weights.
    moved |= {n: LocalFile(folder / n) for n in QUANTIZATION_FILES if _is_file(folder, n)}
    moved_hashes = {name: sha256(folder / name) for name in moved}
    backup = f"{REPLACED_FOLDER}/{hashlib.sha256(repr(moved_hashes).encode()).hexdigest()[:8]}"
    warnings = []
    if moved:
        warnings.append(f"{folder} held {join_names(moved)} {reason}. They are now in {backup}.")
    edited = {name: file for name, file in edited.items() if name not in moved}
    if winning := [name for name in edited if name in new.files and not _DOCUMENTS.fullmatch(name)]:
        warnings.append(
            f"{folder} keeps {join_names(winning)}, which you added or changed. For those of the "
            "model's source, delete them and save again."
        )

    to_write = _drop_conflicting(new.files, edited)
    # The earlier save's files go with its model, unless they are this one's too.
    keeps_all = new.in_place or new.leaves_other_files
    to_keep = set() if is_other else _find_files_to_keep(unedited, to_write, keeps_all)
    if not new.in_place and new.leaves_other_files:
        to_keep -= to_write.keys()  # The model's own code.
    # The save neither takes over the user's files nor restores those that the user deleted.
    owned = unedited | moved_hashes
    for name in [name for name in to_write if not _goes_with_a_model(name)]:
        is_deleted = new.in_place and name not in existing and not name.endswith(".py")
        if name in to_keep or is_deleted or (name in existing and name not in owned):
            del to_write[name]
    if GENERATION_CONFIG in existing.keys() - edited.keys():
        owned = {GENERATION_CONFIG: ""} | owned
    stale = {n: digest for n, digest in (owned | weights).items() if n not in {*to_keep, CONFIG}}
    replaced = {f"{backup}/{name}": file for name, file in moved.items()}
    fields = {TOKENIZER_KEY: new.tokenizer_digest, "format_version": new.format_version}
    return FileChanges(to_write, sorted(to_keep), stale, replaced, fields, warnings)


def _find_other_models_files(
    existing: Mapping[str, LocalFile], edited: Mapping[str, LocalFile], new: ModelToSave
) -> dict[str, LocalFile]:
    """The files to back up. They include an unedited tokenizer if the new model brings none."""
    if any(map(is_vocabulary, new.files)):
        return dict(edited)
    return {**edited, **{name: file for name, file in existing.items() if is_tokenizer(name)}}


def _find_clashes(
    folder: Path, old_config: Mapping[str, Any], edited: Mapping[str, LocalFile], new: ModelToSave
) -> dict[str, LocalFile]:
    """The configs to back up, since they must be replaced and say what the new ones do not."""
    found = {}
    if new.changes_generation and GENERATION_CONFIG in edited:
        found[GENERATION_CONFIG] = edited[GENERATION_CONFIG]
    old_type = old_config.get("model_type")
    if new.in_place and old_type not in (None, new.config.get("model_type")):
        found[CONFIG] = LocalFile(folder / CONFIG)  # This model is only a part of that one.
    return found


def _goes_with_a_model(name: str) -> bool:
    return is_preprocessor(name) or name == GENERATION_CONFIG


def _refuse_adapter(folder: Path, unedited: Mapping[str, str]) -> None:
    """transformers applies an adapter that lies beside a model, whose weights may contain it."""
    has_adapter = _is_file(folder, ADAPTER_CONFIG)
    if has_adapter and not (ADAPTER_CONFIG in unedited and holds_a_model(folder)):
        raise OptionError(
            f"{folder} holds an adapter, which transformers would apply to any model saved there. "
            "Choose another folder."
        )


def _find_unedited(folder: Path, manifest: Mapping[str, Any]) -> dict[str, str]:
    """The hashes of the files, other than the model's own, that are as a save wrote them."""
    with suppress(CheckpointError):
        return {
            name: known.digest
            for name, known in hashes_in(manifest, MANIFEST).items()
            if not WEIGHTS.fullmatch(name)
            if is_stale(folder, name, known.digest)
        }
    return {}


def _is_same(name: str, file: LocalFile, model: ModelToSave) -> bool:
    """Whether a file in the folder says nothing that the new model does not have."""
    if name == GENERATION_CONFIG:
        return strip_versions(try_read_json(file.path) or {}) in model.generation
    new = model.files.get(name)
    if new is None or file.size != new.size:
        return False
    if isinstance(new, MemoryFile):
        return read_bytes(file) == read_bytes(new)
    return new.path is not None and new.path.is_file() and filecmp.cmp(file.path, new.path, False)


def _drop_conflicting(files: Mapping[str, File], edited: Mapping[str, File]) -> dict[str, File]:
    """The new files that neither replace the user's nor would overrule them."""
    fitting = tokenizers.overlaid(files, edited)
    if any(map(is_vocabulary, edited)):
        fitting = {name: file for name, file in fitting.items() if not is_tokenizer(name)}
    return {name: file for name, file in fitting.items() if name not in edited}


def _find_files_to_keep(
    unedited: Iterable[str], to_write: Mapping[str, File], keeps_all: bool
) -> set[str]:
    keeps_tokenizer = not any(map(is_vocabulary, to_write))
    return {
        name
        for name in unedited
        if (keeps_all and not _goes_with_a_model(name) and not name.startswith("adapter_"))
        or (name not in to_write and is_preprocessor(name) and keeps_tokenizer)
    }
