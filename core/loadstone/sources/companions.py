"""A snapshot of a model's side files, so that a save copies them as they were at the load."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from loadstone.base.errors import CheckpointError
from loadstone.base.request import LoadRequest, Lora
from loadstone.checkpoint import Checkpoint
from loadstone.checksums.hashes import CHECKSUM_LIST
from loadstone.checksums.known import KnownChecksums
from loadstone.checksums.manifest import MANIFEST
from loadstone.files.file import File
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import parse_json
from loadstone.files.memory import MemoryFile, read_bytes
from loadstone.plugins.manager import PluginManager
from loadstone.sources.pending import ADAPTER_CONFIG, GENERATION_CONFIG
from loadstone.sources.resolve import open_source
from loadstone.sources.sidefiles import SideFiles, find_side_files, preprocessor_files
from loadstone.sources.tokenizers import is_preprocessor, is_tokenizer, is_vocabulary, overlaid

#: The most that is held in memory of one source's files, apart from its tokenizer and processor.
HELD_BYTES = 32 << 20

#: Returns the side files of one source, checked against its checksums.
_Collect = Callable[[], SideFiles]


class Companions:
    """The source's side files, overlaid with the tokenizer and processor of each adapter.

    A source with no tokenizer takes that of the model which ``config=`` names.
    """

    def __init__(
        self,
        request: LoadRequest,
        plugins: PluginManager,
        checkpoint: Checkpoint,
        adapters: Sequence[Checkpoint],
    ):
        self._embedded = _embedded_files(checkpoint)
        self._source = _snapshot(checkpoint, functools.partial(find_side_files, checkpoint))
        self._adapters = [_snapshot(each, _find_adapter_files) for each in adapters]
        self._fallback: _Collect = SideFiles
        if isinstance(request.config, str | os.PathLike):
            config_request = dataclasses.replace(request.for_source(request.config), weights=False)
            with suppress(CheckpointError):  # It may be a lone JSON file that is no config.json.
                other = open_source(config_request, plugins)
                if (embedded := _embedded_files(other)).files:
                    self._fallback = lambda: embedded
                else:
                    self._fallback = _snapshot(other, _find_preprocessor_files)

    def collect(self, with_adapter: bool = False) -> SideFiles:
        """The side files, of which the tokenizer's and the processor's are in memory.

        transformers applies an adapter that lies beside the weights. So one is taken only
        `with_adapter`, by a caller who knows that the weights do not contain it.
        """
        source, embedded = self._source(), self._embedded.map(_read_preprocessor)
        adapters = [collect().map(_read_preprocessor) for collect in self._adapters]
        files, fallback = source.files, SideFiles()
        if self._embedded.files:
            # A tokenizer beside a file that embeds its own may be another model's.
            files = {name: file for name, file in files.items() if not is_tokenizer(name)}
            files |= {} if embedded.absent else embedded.files
        if not any(map(is_vocabulary, files)):
            fallback = self._fallback().map(_read_preprocessor)
        if not with_adapter:
            files = {name: file for name, file in files.items() if not _is_adapter(name)}
        base = SideFiles(overlaid(fallback.files, files)).map(_read_preprocessor)
        files = functools.reduce(overlaid, (each.files for each in adapters), base.files)
        parts = [source, fallback, base, *adapters, *([] if fallback.files else [embedded])]
        absent = {name: reason for each in parts for name, reason in each.absent.items()}
        return SideFiles(files, absent, {name for each in parts for name in each.damaged})


def companions_at(request: LoadRequest, plugins: PluginManager) -> SideFiles:
    """The side files that a request's source and its adapters have now."""
    request = dataclasses.replace(request, weights=False)
    loras = (request.for_lora(each) for each in request.loras if isinstance(each, Lora))
    adapters = [open_source(each, plugins) for each in loras]
    return Companions(request, plugins, open_source(request, plugins), adapters).collect()


def _is_adapter(name: str) -> bool:
    return name == ADAPTER_CONFIG or name.startswith("adapter_model.")


def _embedded_files(source: Checkpoint) -> SideFiles:
    files: dict[str, File] = {
        name: MemoryFile(f"The {name} in {source.name}", make)
        for name, make in source.embedded.items()
        if is_preprocessor(name)
    }
    return SideFiles(files)


def _find_adapter_files(folder: Folder) -> SideFiles:
    found = _find_preprocessor_files(folder)
    if GENERATION_CONFIG in folder.names():
        found.files[GENERATION_CONFIG] = folder.file(GENERATION_CONFIG)
    return found


def _find_preprocessor_files(folder: Folder) -> SideFiles:
    """A tokenizer and a processor, with any code that they name. Copying the code runs nothing."""
    files = preprocessor_files(folder)
    if any(b'"auto_map"' in read_bytes(files[n]) for n in files if n.endswith("config.json")):
        files |= {name: folder.file(name) for name in folder.names() if name.endswith(".py")}
    return SideFiles(files)


def _snapshot(source: Checkpoint, find: Callable[[Folder], SideFiles]) -> _Collect:
    """Files that could change are read now. Those of a commit cannot, and are fetched later."""
    if (folder := source.folder) is None:
        return SideFiles

    def try_find() -> SideFiles:
        try:
            return find(folder)
        except CheckpointError as error:
            return SideFiles(absent={source.name: str(error)})

    def fetch() -> SideFiles:
        found = try_find()
        if source.files and found.files:
            with suppress(CheckpointError):  # Reading each file says which of them is out of reach.
                folder.fetch(list(found.files))
        return _check(folder, found)

    if folder.revision is not None:
        return fetch
    return functools.partial(_check, *_copy_to_memory(folder, try_find()))


def _check(folder: Folder, found: SideFiles) -> SideFiles:
    """Leave out the files that cannot be read, and those that differ from a checksum."""
    known, damaged = KnownChecksums(folder), set()

    def check(name: str, file: File) -> File:
        file.read_prefix(1)  # A file that is out of reach is absent, but is not damaged.
        try:
            known.check_file(name)
        except CheckpointError:
            damaged.add(name)
            raise
        return file

    return dataclasses.replace(found.map(check), damaged=damaged)


class _SnapshotFolder(Folder):
    def __init__(self, name: str, files: Mapping[str, File]):
        self.name, self._files = name, files

    def names(self) -> Sequence[str]:
        return list(self._files)

    def file(self, name: str) -> File:
        return self._files[name]


def _copy_to_memory(folder: Folder, found: SideFiles) -> tuple[Folder, SideFiles]:
    """Copy the small files and the folder's checksums. A large file stays where it is, but asking
    for its size makes it notice any later change."""
    sizes = {}
    for name, file in found.files.items():
        with suppress(CheckpointError):
            sizes[name] = 0 if is_preprocessor(name) else file.size
    names = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[name] for name in names)
    small = {name for name, total in zip(names, totals, strict=True) if total <= HELD_BYTES}
    copied = found.map(lambda name, file: MemoryFile.copy_of(file) if name in small else file)
    files = dict(copied.files)
    for name in folder.names():
        if copied.files and (name == MANIFEST or CHECKSUM_LIST.fullmatch(name)):
            with suppress(CheckpointError):
                files[name] = MemoryFile.copy_of(folder.file(name))
    return _SnapshotFolder(folder.name, files), copied


def _read_preprocessor(name: str, file: File) -> File:
    """Read a tokenizer, processor or generation file, with JSON in the UTF-8 of transformers."""
    if not is_preprocessor(name) and name != GENERATION_CONFIG:
        return file
    data = read_bytes(file)
    if name.endswith(".json") and json.detect_encoding(data) != "utf-8":
        parse_json(data, file.name)
        data = data.decode(json.detect_encoding(data)).encode()
    return MemoryFile.copy_of(file, data)
