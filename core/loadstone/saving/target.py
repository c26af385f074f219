"""What a save does to the files that its folder holds: the old model's, and the user's."""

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
from loadstone.saving.foreign import TOKENIZER, NewModel, is_foreign, without_versions
from loadstone.sources import tokenizers
from loadstone.sources.pending import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from loadstone.sources.tokenizers import TEMPLATES, is_preprocessor, is_tokenizer, is_vocabulary

WEIGHTS = re.compile(
    r"(diffusion_pytorch_)?model((-\d+-of-\d+)?\.safetensors|\.safetensors\.index\.json)"
)
REPLACED = ".loadstone.replaced"
_ANY_WEIGHTS = re.compile(r"((diffusion_)?pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_PROSE = re.compile(r".*\.md|(LICEN[CS]E|NOTICE).*|\.gitattributes", re.IGNORECASE)


@dataclass(frozen=True)
class Changes:
    """What a save does to a folder, beyond writing weights and a config.

    Attributes:
        written: the new files, less those that give way to the user's.
        kept: the files that stay, and that the manifest is to list.
        stale: as in `Pending`.
        replaced: copies of another model's files, which the manifest is not to list.
        record: further entries for the manifest.
    """

    written: Mapping[str, File] = field(default_factory=dict)
    kept: Iterable[str] = ()
    stale: Mapping[str, str] = field(default_factory=dict)
    replaced: Mapping[str, File] = field(default_factory=dict)
    record: Mapping[str, str] = field(default_factory=dict)
    warnings: Iterable[str] = ()


def json_in(path: Path) -> dict[str, Any] | None:
    """What an earlier save left. A damaged one must not stand in the way of a new one."""
    with suppress(CheckpointError):
        return read_json(LocalFile(path))
    return None


def obstacle(folder: Path, name: str) -> str | None:
    """Why no file can be put at `name` without leaving the folder or destroying something."""
    # Unlike pathlib's, these tests accept any name, such as one that is too long.
    for parent in PurePosixPath(name).parents[:-1]:
        if os.path.islink(folder / parent):  # noqa: PTH114
            return f"{parent} is a link to another place"
        if os.path.isfile(folder / parent):  # noqa: PTH113
            return f"{parent} is a file"
    return f"{name} is a folder" if os.path.isdir(folder / name) else None  # noqa: PTH112


def _is_there(folder: Path, name: str) -> bool:
    return os.path.isfile(folder / name)  # noqa: PTH113


def is_stale(folder: Path, name: str, digest: object) -> bool:
    """Whether a file is a part of the earlier model, or still as the earlier save wrote it."""
    if obstacle(folder, name) or name in (CONFIG, MANIFEST):
        return False
    if WEIGHTS.fullmatch(name) or (name, digest) == (GENERATION_CONFIG, ""):
        return True
    return _is_there(folder, name) and sha256(folder / name) == digest


def holds_a_model(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    return CONFIG in names and any(map(_ANY_WEIGHTS.fullmatch, names))


def changes_for(folder: Path, new: NewModel) -> Changes:
    manifest, files = json_in(folder / MANIFEST) or {}, new.files
    saved = _as_saved(folder, manifest)
    _refuse_adapter(folder, saved)
    names = [path.name for path in folder.iterdir()]
    weights = dict.fromkeys(filter(WEIGHTS.fullmatch, names), "")
    names += (f"{TEMPLATES}{path.name}" for path in (folder / TEMPLATES).glob("*.jinja"))
    present = {
        name: LocalFile(folder / name)
        for name in sorted({*filter(_goes_with_a_model, names), *files})
        if _is_there(folder, name)
    }
    # No earlier save wrote these as they are, so each may be the only copy of someone's work.
    users = {n: f for n, f in present.items() if n not in saved and not _same(n, f, new)}
    old_config = json_in(folder / CONFIG) or {}
    if foreign := holds_a_model(folder) and is_foreign(present, old_config, manifest, new):
        theirs, reason = _of_another_model(present, users, new), "of another model"
    else:
        theirs, reason = _clashing(folder, old_config, users, new), "unlike this model's"
    moved = {name: sha256(folder / name) for name in theirs}
    aside = f"{REPLACED}/{hashlib.sha256(repr(moved).encode()).hexdigest()[:8]}"
    warnings = []
    if theirs:
        warnings.append(f"{folder} held {join_names(theirs)} {reason}. They are now in {aside}.")
    users = {name: file for name, file in users.items() if name not in theirs}
    if edited := [name for name in users if name in files and not _PROSE.fullmatch(name)]:
        warnings.append(
            f"{folder} keeps {join_names(edited)}, which you added or changed. For those of the "
            "model's source, delete them and save again."
        )

    written = _beside(files, users)
    # The earlier save's files go with its model, unless they are this one's too.
    stays = set() if foreign else _staying(saved, written, new.is_source)
    # What the user has in the folder, or has deleted from it, does not become the save's.
    owned = saved | moved
    for name in [name for name in written if not _goes_with_a_model(name)]:
        is_deleted = new.is_source and name not in present and not name.endswith(".py")
        if name in stays or is_deleted or (name in present and name not in owned):
            del written[name]
    old = {GENERATION_CONFIG: ""} if GENERATION_CONFIG in present.keys() - users.keys() else {}
    stale = {n: known for n, known in (old | owned | weights).items() if n not in {*stays, CONFIG}}
    replaced = {f"{aside}/{name}": file for name, file in theirs.items()}
    return Changes(written, sorted(stays), stale, replaced, {TOKENIZER: new.tokenizer}, warnings)


def _of_another_model(
    present: Mapping[str, LocalFile], users: Mapping[str, LocalFile], new: NewModel
) -> dict[str, LocalFile]:
    """What to move aside. Even a saved tokenizer is kept, if the new model brings none."""
    if any(map(is_vocabulary, new.files)):
        return dict(users)
    return {**users, **{name: file for name, file in present.items() if is_tokenizer(name)}}


def _clashing(
    folder: Path, old_config: Mapping[str, Any], users: Mapping[str, LocalFile], new: NewModel
) -> dict[str, LocalFile]:
    """The configs that have to be replaced, though they say what the new ones do not."""
    found = {}
    if new.changes_generation and GENERATION_CONFIG in users:
        found[GENERATION_CONFIG] = users[GENERATION_CONFIG]
    old_type = old_config.get("model_type")
    if new.is_source and old_type not in (None, new.config.get("model_type")):
        found[CONFIG] = LocalFile(folder / CONFIG)  # This model is only a part of that one.
    return found


def _goes_with_a_model(name: str) -> bool:
    return is_preprocessor(name) or name == GENERATION_CONFIG


def _refuse_adapter(folder: Path, saved: Mapping[str, str]) -> None:
    """transformers applies an adapter that lies beside a model, whose weights may contain it."""
    has_adapter = _is_there(folder, ADAPTER_CONFIG)
    if has_adapter and not (ADAPTER_CONFIG in saved and holds_a_model(folder)):
        raise OptionError(
            f"{folder} holds an adapter, which transformers would apply to any model saved there. "
            "Choose another folder."
        )


def _as_saved(folder: Path, manifest: Mapping[str, Any]) -> dict[str, str]:
    """The hashes of the files, other than the model's own, that are as a save wrote them."""
    with suppress(CheckpointError):
        return {
            name: known.digest
            for name, known in hashes_in(manifest, MANIFEST).items()
            if not WEIGHTS.fullmatch(name)
            if is_stale(folder, name, known.digest)
        }
    return {}


def _same(name: str, there: LocalFile, model: NewModel) -> bool:
    """Whether a file in the folder says nothing that the new model does not have."""
    if name == GENERATION_CONFIG:
        return without_versions(json_in(there.path) or {}) in model.generation
    new = model.files.get(name)
    if new is None or there.size != new.size:
        return False
    if isinstance(new, MemoryFile):
        return read_bytes(there) == read_bytes(new)
    return new.path is not None and new.path.is_file() and filecmp.cmp(there.path, new.path, False)


def _beside(files: Mapping[str, File], users: Mapping[str, File]) -> dict[str, File]:
    """The new files that neither replace the user's nor would overrule them."""
    fitting = tokenizers.overlaid(files, users)
    if any(map(is_vocabulary, users)):
        fitting = {name: file for name, file in fitting.items() if not is_tokenizer(name)}
    return {name: file for name, file in fitting.items() if name not in users}


def _staying(saved: Iterable[str], written: Mapping[str, File], is_source: bool) -> set[str]:
    keeps_tokenizer = not any(map(is_vocabulary, written))
    return {
        name
        for name in saved
        if (is_source and not _goes_with_a_model(name) and not name.startswith("adapter_"))
        or (name not in written and is_preprocessor(name) and keeps_tokenizer)
    }
