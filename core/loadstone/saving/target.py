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

from loadstone.errors import CheckpointError, OptionError, listing
from loadstone.files import tokenizers
from loadstone.files.file import File, LocalFile
from loadstone.files.jsonfile import read_json
from loadstone.files.manifest import MANIFEST, hashes_in, sha256
from loadstone.files.memory import MemoryFile, contents
from loadstone.files.pending import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG
from loadstone.files.tokenizers import TEMPLATES, is_preprocessor, is_tokenizer, is_vocabulary

WEIGHTS = re.compile(
    r"(diffusion_pytorch_)?model((-\d+-of-\d+)?\.safetensors|\.safetensors\.index\.json)"
)
#: The manifest's digest of the tokenizer that the saved model was loaded with.
TOKENIZER = "tokenizer"

_REPLACED = ".loadstone.replaced"
_ANY_WEIGHTS = re.compile(r"((diffusion_)?pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_PROSE = re.compile(r".*\.md|(LICEN[CS]E|NOTICE).*|\.gitattributes", re.IGNORECASE)
_IDENTITY = ("model_type", "hidden_size", "d_model", "n_embd")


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
    if WEIGHTS.fullmatch(name) or name == GENERATION_CONFIG:
        return True
    return _is_there(folder, name) and sha256(folder / name) == digest


def holds_a_model(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()]
    return CONFIG in names and any(map(_ANY_WEIGHTS.fullmatch, names))


def changes_for(
    folder: Path, files: Mapping[str, File], config: Mapping[str, Any], is_source: bool
) -> Changes:
    """For a model with this config and these files beside its weights, which `is_source` if it was
    loaded from this very folder."""
    _refuse_adapter(folder, files)
    manifest = json_in(folder / MANIFEST) or {}
    names = [path.name for path in folder.iterdir()]
    old = {name: "" for name in names if WEIGHTS.fullmatch(name) or name == GENERATION_CONFIG}
    saved = _as_saved(folder, manifest)
    names += (f"{TEMPLATES}{path.name}" for path in (folder / TEMPLATES).glob("*.jinja"))
    present = {
        name: LocalFile(folder / name)
        for name in sorted({*filter(is_preprocessor, names), *files} - old.keys())
        if _is_there(folder, name)
    }
    # No earlier save wrote these as they are, so each may be the only copy of someone's work.
    users = {n: f for n, f in present.items() if n not in saved and not _same(f, files.get(n))}
    digest = _tokenizer_digest(files)
    replaced: dict[str, File] = {}
    warnings = []
    if is_foreign := _is_foreign(folder, present, files, config, manifest.get(TOKENIZER), digest):
        theirs = users if any(map(is_vocabulary, files)) else users | _preprocessors(present)
        saved |= {name: sha256(folder / name) for name in theirs}
        aside = f"{_REPLACED}/{_digest(saved[name] for name in theirs)[:8]}"
        replaced, users = {f"{aside}/{name}": file for name, file in theirs.items()}, {}
        if theirs:
            warnings.append(
                f"{folder} held {listing(theirs)} of another model. They are now in {aside}."
            )

    written = _beside(files, users)
    if edited := [name for name in users if name in files and not _PROSE.fullmatch(name)]:
        warnings.append(
            f"{folder} keeps {listing(edited)}, which you added or changed. For those of the "
            "model's source, delete them and save again."
        )
    # The earlier save's files go with its model, unless they are this one's too.
    stays = set() if is_foreign else _staying(saved, written, is_source)
    untouched = {name for name in written.keys() & present.keys() if name not in saved}
    untouched = {name for name in untouched if not is_preprocessor(name)} | stays
    written = {name: file for name, file in written.items() if name not in untouched}
    stale = {name: known for name, known in (saved | old).items() if name not in stays}
    return Changes(written, sorted(stays), stale, replaced, {TOKENIZER: digest}, warnings)


def _refuse_adapter(folder: Path, files: Mapping[str, File]) -> None:
    """transformers applies an adapter that lies beside a model, whose weights may contain it."""
    found = [path.name for path in folder.glob("adapter_model.*")]
    if _is_there(folder, ADAPTER_CONFIG) and not all(
        name in files and files[name].size == LocalFile(folder / name).size
        for name in (ADAPTER_CONFIG, *found)
    ):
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
            if not WEIGHTS.fullmatch(name) and name != GENERATION_CONFIG
            if is_stale(folder, name, known.digest)
        }
    return {}


def _same(there: LocalFile, new: File | None) -> bool:
    if new is None or there.size != new.size:
        return False
    if isinstance(new, MemoryFile):
        return contents(there) == contents(new)
    return new.path is not None and new.path.is_file() and filecmp.cmp(there.path, new.path, False)


def _preprocessors(files: Mapping[str, LocalFile]) -> dict[str, LocalFile]:
    return {name: file for name, file in files.items() if is_preprocessor(name)}


def _digest(parts: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _tokenizer_digest(files: Mapping[str, File]) -> str:
    names = sorted(filter(is_vocabulary, files))
    return _digest(hashlib.sha256(contents(files[name])).hexdigest() for name in names)


def _is_foreign(
    folder: Path,
    present: Mapping[str, File],
    files: Mapping[str, File],
    config: Mapping[str, Any],
    recorded: object,
    digest: str,
) -> bool:
    """Whether the tokenizer in a folder is another model's, and not one made for this model."""
    if not holds_a_model(folder):
        return False
    earlier, own = _text_config(json_in(folder / CONFIG) or {}), _text_config(config)
    if earlier and any(earlier.get(key) != own.get(key) for key in _IDENTITY):
        return True
    if recorded == digest or not any(map(is_vocabulary, present)):
        return False
    if not any(map(is_vocabulary, files)):
        return recorded is not None or earlier.get("vocab_size") != own.get("vocab_size")
    if tokenizers.share_a_vocabulary(present, files):
        return False
    # A model that was resized for a new tokenizer has as many rows as that has tokens.
    counts = len(tokenizers.token_ids(files)), len(tokenizers.token_ids(present))
    return not counts[0] != counts[1] == own.get("vocab_size")


def _text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return part if isinstance(part := config.get("text_config"), dict) else config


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
        if (is_source and not is_preprocessor(name))
        or (name not in written and is_preprocessor(name) and keeps_tokenizer)
    }
