"""The folder, file or glob that a URL names."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import PurePath

from loadstone import (
    CheckpointError,
    File,
    Folder,
    LocalFile,
    OptionError,
    parse_json,
    without_secrets,
)
from loadstone.builtin.objectstore.connection import Connection
from loadstone.builtin.objectstore.file import ObjectFile
from loadstone.builtin.objectstore.retrying import Absent, Refused

# What is asked for by name where there is no listing.
_USUAL_NAMES = (
    "config.json",
    "generation_config.json",
    "loadstone.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "non_lora_trainables.bin",
    "params.json",
    "consolidated.safetensors",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "spiece.model",
)
_FILE = re.compile(r".*\.(safetensors|bin|pt|pth|ckpt|json)")
_CHAIN = re.compile(r"::\w+://")
_MAX_INDEX_BYTES = 100 << 20
_PROBES = 8


class ObjectFolder(Folder):
    priority = -10

    def __init__(self, url: str, subfolder: str | os.PathLike[str]):
        self._url = url
        self._below = [part for part in PurePath(subfolder).parts if part.strip("/\\")]
        self._files: dict[str, File] = {}
        self._guessed = False
        self.name = without_secrets(url)
        self._is_chained = bool(_CHAIN.search(self.name))
        if self._below and self._is_chained:
            self.name = f"{'/'.join(self._below)} in {self.name}"
        else:
            self.name = posixpath.join(self.name, *self._below)

    @functools.cached_property
    def _connection(self) -> Connection:
        if ".." in self._below:
            raise OptionError("With a URL as the source, subfolder must not hold '..'.")
        return Connection(self._url)

    @functools.cached_property
    def _path(self) -> str:
        return posixpath.join(self._connection.start, *self._below)

    def _name_of(self, path: str) -> str:
        """The URL of another path in the same store."""
        if self._is_chained:
            return f"{path} in {without_secrets(self._url)}"
        shared = posixpath.commonpath([path.lstrip("/"), self._path.lstrip("/")])
        steps = _depth(self._path) - _depth(shared)
        base = self.name.rstrip("/").rsplit("/", steps)[0]
        return f"{base}/{path.lstrip('/')[len(shared) :].lstrip('/')}".rstrip("/")

    @functools.cached_property
    def _place(self) -> tuple[str, list[str] | None]:
        path, connection = self._path, self._connection
        try:
            if connection.ask(lambda: connection.store.stat(path), self.name).is_folder:
                return path, None
            return posixpath.dirname(path), [posixpath.basename(path)]
        except (Absent, Refused) as error:
            failure = error
        if re.search(r"[*?\[]", path) and not connection.is_web:
            if found := connection.ask(lambda: connection.store.glob(path), self.name):
                root = posixpath.commonpath([posixpath.dirname(each) for each in found])
                return root, [each[len(root) :].lstrip("/") for each in found]
            failure = Absent(f"No file matches {self.name}.")
        elif not _FILE.fullmatch(path) and self._is_unlisted(failure) and self._probe(path):
            return path, None
        if isinstance(failure, Absent) and connection.has_buckets:
            self._check_bucket()
        if connection.is_web and "*" in path:
            raise CheckpointError(f"{self.name} is a glob, and a web server cannot be listed.")
        raise failure

    def _is_unlisted(self, failure: CheckpointError) -> bool:
        """Whether a folder may be there although the store did not own to it."""
        return isinstance(failure, Refused) or self._connection.is_web

    def _check_bucket(self) -> None:
        bucket = self._path.partition("/")[0]
        try:
            with suppress(Refused):
                self._connection.ask(lambda: self._connection.store.stat(bucket), self.name)
        except Absent:
            raise CheckpointError(
                f"Cannot open {self.name}: there is no bucket {bucket!r}. "
                "Check the spelling and the endpoint."
            ) from None

    @property
    def selected(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._place[1]

    @functools.cached_property
    def _names(self) -> list[str]:
        root, selected = self._place
        try:
            names = self._connection.ask(lambda: self._connection.store.names(root), self.name)
        except Refused:
            # Credentials often allow reading objects but not listing them.
            if not (selected or self._probe(root)):
                raise
            names = None
        if names is not None:
            return names
        self._guessed = True
        known = {*self._probe(root), *(selected or ())}
        indexes = [name for name in known if name.endswith(".index.json")]
        shards = {shard for index in indexes for shard in self._shards(index)}
        return sorted(known | set(self._probe(root, sorted(shards))))

    def _probe(self, root: str, names: Sequence[str] = _USUAL_NAMES) -> list[str]:
        def is_there(name: str) -> bool:
            try:
                return self._file_at(posixpath.join(root, name)).size >= 0
            except (Absent, Refused):
                return False

        pool = ThreadPoolExecutor(_PROBES)
        try:
            answers = pool.map(is_there, names)
            return [name for name, there in zip(names, answers, strict=True) if there]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _shards(self, index: str) -> set[str]:
        """The plain names in an index. The core reports what else is wrong with it."""
        file = self.file(index)
        if file.size > _MAX_INDEX_BYTES:
            return set()
        entries = parse_json(file.read(0, file.size), file.name).get("weight_map")
        values = entries.values() if isinstance(entries, dict) else ()
        return {
            each for each in values if isinstance(each, str) and re.fullmatch(r"\w[^/\\]*", each)
        }

    def names(self) -> Sequence[str]:
        return self._names

    def names_in(self, subfolder: str) -> Sequence[str]:
        path = posixpath.join(self._place[0], subfolder.rstrip("/"))
        return self._connection.ask(lambda: self._connection.store.names(path), self.name) or ()

    def file(self, name: str) -> File:
        return self._file_at(posixpath.join(self._place[0], name))

    def _file_at(self, path: str) -> File:
        if self._connection.is_local:
            return self._files.setdefault(path, LocalFile(path))
        return self._files.setdefault(path, ObjectFile(self._connection, path, self._name_of(path)))

    def explain_absence(self) -> str:
        if not self._guessed:
            return ""
        return (
            f"{self.name} cannot be listed, so only the usual names were tried, and a file that "
            "is refused counts as absent."
        )


def _depth(path: str) -> int:
    return len([part for part in path.split("/") if part])
