"""The files that travel with a model's weights, as they were when it was loaded."""

from __future__ import annotations

import dataclasses
import functools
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
from loadstone.sources.sidefiles import SideFiles, preprocessor_files, side_files
from loadstone.sources.tokenizers import is_preprocessor, is_tokenizer, is_vocabulary, overlaid

#: The most that is held in memory of one source's files, beside its tokenizer and processor.
HELD_BYTES = 32 << 20

_Later = Callable[[], SideFiles]


class Companions:
    """An adapter's tokenizer and processor files, over the source's files of every kind.

    A source with no tokenizer takes that of the model which ``config=`` names.
    Files that could change, as those of a commit cannot, are read at once.
    """

    def __init__(
        self,
        request: LoadRequest,
        plugins: PluginManager,
        checkpoint: Checkpoint,
        adapters: Sequence[Checkpoint],
    ):
        def later(source: Checkpoint, find: Callable[[Checkpoint], SideFiles]) -> _Later:
            if source.folder is None:
                return lambda: find(source)
            if source.folder.revision is not None:
                return lambda: _fetched(source, _found(find, source))
            return functools.partial(_checked, *_held(source.folder, _found(find, source)))

        self._embedded = _embedded(checkpoint)
        self._own = later(checkpoint, side_files)
        self._adapters = [later(each, _of_adapter) for each in adapters]
        self._stand_in: _Later = SideFiles
        if isinstance(request.config, str | os.PathLike):
            other = dataclasses.replace(request.for_source(request.config), weights=False)
            with suppress(CheckpointError):  # It may be a lone JSON file that is no config.json.
                source = open_source(other, plugins)
                embedded = SideFiles(_embedded(source))
                self._stand_in = (lambda: embedded) if embedded.files else later(source, _with_code)

    def collect(self, with_adapter: bool = False) -> SideFiles:
        """The files, of which the tokenizer's and the processor's are in memory.

        transformers applies an adapter that lies beside the weights. So one is taken only
        `with_adapter`, by a caller who knows that the weights do not contain it.
        """
        own, embedded = self._own(), _readable(SideFiles(self._embedded))
        files, adapters = own.files, [_readable(each()) for each in self._adapters]
        if self._embedded:
            # A tokenizer beside such a file may be another model's.
            files = {name: file for name, file in files.items() if not is_tokenizer(name)}
            files |= {} if embedded.absent else embedded.files
        other = SideFiles() if any(map(is_vocabulary, files)) else _readable(self._stand_in())
        if not with_adapter:
            files = {name: file for name, file in files.items() if not _is_adapter(name)}
        readable = _readable(SideFiles(overlaid(other.files, files)))
        files = functools.reduce(overlaid, (each.files for each in adapters), readable.files)
        parts = [own, other, readable, *adapters, *([] if other.files else [embedded])]
        absent = {name: why for each in parts for name, why in each.absent.items()}
        return SideFiles(files, absent, {name for each in parts for name in each.damaged})


def _is_adapter(name: str) -> bool:
    return name == ADAPTER_CONFIG or name.startswith("adapter_model.")


def _found(find: Callable[[Checkpoint], SideFiles], source: Checkpoint) -> SideFiles:
    try:
        return find(source)
    except CheckpointError as error:
        return SideFiles(absent={source.name: str(error)})


def _embedded(source: Checkpoint) -> dict[str, File]:
    return {
        name: MemoryFile(f"The {name} in {source.name}", make)
        for name, make in source.embedded.items()
        if is_preprocessor(name)
    }


def _of_adapter(source: Checkpoint) -> SideFiles:
    found, folder = _with_code(source), source.folder
    if folder is not None and GENERATION_CONFIG in folder.names():
        found.files[GENERATION_CONFIG] = folder.file(GENERATION_CONFIG)
    return found


def _with_code(source: Checkpoint) -> SideFiles:
    """A tokenizer and a processor, with any code that they name. Copying it runs nothing."""
    if (folder := source.folder) is None:
        return SideFiles()
    files = preprocessor_files(folder)
    if any(b'"auto_map"' in read_bytes(files[n]) for n in files if n.endswith("config.json")):
        files |= {name: folder.file(name) for name in folder.names() if name.endswith(".py")}
    return SideFiles(files)


def _fetched(source: Checkpoint, found: SideFiles) -> SideFiles:
    assert source.folder is not None
    if source.files and found.files:
        with suppress(CheckpointError):  # Reading each file says which of them is out of reach.
            source.folder.fetch(list(found.files))
    return _checked(source.folder, found)


def _checked(folder: Folder, found: SideFiles) -> SideFiles:
    known = KnownChecksums(folder)

    def sound(name: str, file: File) -> File:
        known.check_file(name)
        return file

    found = _each(found, lambda _, file: _reachable(file))
    result = _each(found, sound)
    result.damaged.update(found.files.keys() - result.files.keys())
    return result


def _each(found: SideFiles, change: Callable[[str, File], File]) -> SideFiles:
    result = SideFiles({}, dict(found.absent), set(found.damaged))
    for name, file in found.files.items():
        try:
            result.files[name] = change(name, file)
        except CheckpointError as error:
            result.absent[name] = str(error)
    return result


class _HeldFolder(Folder):
    def __init__(self, name: str, files: Mapping[str, File]):
        self.name, self._files = name, files

    def names(self) -> Sequence[str]:
        return list(self._files)

    def file(self, name: str) -> File:
        return self._files[name]


def _held(folder: Folder, found: SideFiles) -> tuple[Folder, SideFiles]:
    """The files and their checksums. Small ones are read, and asking a larger one for its size
    makes it notice any later change."""
    sizes, room = {}, HELD_BYTES
    for name, file in found.files.items():
        with suppress(CheckpointError):
            sizes[name] = 0 if is_preprocessor(name) else file.size
    small = {n for n in sorted(sizes, key=sizes.__getitem__) if (room := room - sizes[n]) >= 0}
    held = _each(found, lambda name, file: _in_memory(file) if name in small else file)
    lists = {
        n: folder.file(n) for n in folder.names() if n == MANIFEST or CHECKSUM_LIST.fullmatch(n)
    }
    checksums = _each(SideFiles(lists if held.files else {}), lambda _, file: _in_memory(file))
    return _HeldFolder(folder.name, held.files | checksums.files), held


def _in_memory(file: File) -> File:
    return file if isinstance(file, MemoryFile) else MemoryFile.copy_of(file)


def _reachable(file: File) -> File:
    file.read(0, min(file.size, 1))
    return file


def _readable(found: SideFiles) -> SideFiles:
    """With the tokenizer and processor in memory, and their JSON in the UTF-8 of transformers."""

    def checked(name: str, file: File) -> File:
        if not is_preprocessor(name) and name != GENERATION_CONFIG:
            return file
        data = read_bytes(file)
        if name.endswith(".json") and json.detect_encoding(data) != "utf-8":
            parse_json(data, file.name)
            data = data.decode(json.detect_encoding(data)).encode()
        return MemoryFile.copy_of(file, data)

    return _each(found, checked)


def companions_at(request: LoadRequest, plugins: PluginManager) -> SideFiles:
    """The files that are at a request's source and its adapters now."""
    request = dataclasses.replace(request, weights=False)
    loras = (request.for_lora(each) for each in request.loras if isinstance(each, Lora))
    adapters = [open_source(each, plugins) for each in loras]
    return Companions(request, plugins, open_source(request, plugins), adapters).collect()
