"""The folder, file or glob that a URL names."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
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
from loadstone.builtin.objectstore.errors import NotFoundError, RefusedError
from loadstone.builtin.objectstore.file import ObjectFile

# Where a folder cannot be listed, these files are requested by name.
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
_PLAIN_NAME = re.compile(r"\w[^/\\]*")
_CHAIN = re.compile(r"::\w+://")
_MAX_INDEX_BYTES = 100 << 20
_MAX_WORKERS = 8


class ObjectFolder(Folder):
    priority = -10

    def __init__(self, url: str, subfolder: str | os.PathLike[str]):
        self._url = url
        self._subfolder_parts = [part for part in PurePath(subfolder).parts if part.strip("/\\")]
        self._files: dict[str, File] = {}
        self._is_unlisted = False
        self.name = without_secrets(url)
        self._is_chained = bool(_CHAIN.search(self.name))
        if self._subfolder_parts and self._is_chained:
            self.name = f"{'/'.join(self._subfolder_parts)} in {self.name}"
        else:
            self.name = posixpath.join(self.name, *self._subfolder_parts)

    @functools.cached_property
    def _connection(self) -> Connection:
        if ".." in self._subfolder_parts:
            raise OptionError("With a URL as the source, subfolder must not hold '..'.")
        return Connection(self._url)

    @functools.cached_property
    def _path(self) -> str:
        return posixpath.join(self._connection.start, *self._subfolder_parts)

    def _display_name(self, path: str) -> str:
        """The URL of another path in the same store."""
        if self._is_chained:
            return f"{path} in {without_secrets(self._url)}"
        shared = posixpath.commonpath([path.lstrip("/"), self._path.lstrip("/")])
        steps = _count_parts(self._path) - _count_parts(shared)
        base = self.name.rstrip("/").rsplit("/", steps)[0]
        return f"{base}/{path.lstrip('/')[len(shared) :].lstrip('/')}".rstrip("/")

    @functools.cached_property
    def _location(self) -> tuple[str, list[str] | None]:
        """The folder, and the files in it that a file name or a glob selects."""
        path, connection = self._path, self._connection
        try:
            if connection.retry(self.name, connection.store.stat, path).is_folder:
                return path, None
            return posixpath.dirname(path), [posixpath.basename(path)]
        except (NotFoundError, RefusedError) as error:
            failure = error
        may_be_unlisted = isinstance(failure, RefusedError) or connection.is_web
        if re.search(r"[*?\[]", path) and not connection.is_web:
            if found := connection.retry(self.name, connection.store.glob, path):
                root = posixpath.commonpath([posixpath.dirname(each) for each in found])
                return root, [each[len(root) :].lstrip("/") for each in found]
            failure = NotFoundError(f"No file matches {self.name}.")
        elif may_be_unlisted and not _FILE.fullmatch(path) and self._find_existing(path):
            return path, None
        if isinstance(failure, NotFoundError) and connection.has_buckets:
            self._check_bucket()
        if connection.is_web and "*" in path:
            raise CheckpointError(f"{self.name} is a glob, and a web server cannot be listed.")
        raise failure

    def _check_bucket(self) -> None:
        bucket = self._path.partition("/")[0]
        try:
            self._connection.retry(self.name, self._connection.store.stat, bucket)
        except RefusedError:
            return
        except NotFoundError:
            raise CheckpointError(
                f"Cannot open {self.name}: there is no bucket {bucket!r}. "
                "Check the spelling and the endpoint."
            ) from None

    @property
    def selected(self) -> Sequence[str] | None:  # type: ignore[override]
        return self._location[1]

    @functools.cached_property
    def _names(self) -> list[str]:
        root, selected = self._location
        try:
            names = self._connection.retry(self.name, self._connection.store.names, root)
        except RefusedError:
            # Credentials often allow reading objects but not listing them.
            if not (selected or self._find_existing(root)):
                raise
            names = None
        if names is not None:
            return names
        self._is_unlisted = True
        known = {*self._find_existing(root), *(selected or ())}
        indexes = [name for name in known if name.endswith(".index.json")]
        shards = {shard for index in indexes for shard in self._read_shard_names(index)}
        return sorted(known | set(self._find_existing(root, sorted(shards))))

    def _find_existing(self, root: str, names: Sequence[str] = _USUAL_NAMES) -> list[str]:
        def exists(name: str) -> bool:
            try:
                return self._open_file(posixpath.join(root, name)).size >= 0
            except (NotFoundError, RefusedError):
                return False

        pool = ThreadPoolExecutor(_MAX_WORKERS)
        try:
            answers = pool.map(exists, names)
            return [name for name, found in zip(names, answers, strict=True) if found]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _read_shard_names(self, index: str) -> set[str]:
        """The plain names in an index. The core reports what else is wrong with it."""
        file = self.file(index)
        if file.size > _MAX_INDEX_BYTES:
            return set()
        entries = parse_json(file.read(0, file.size), file.name).get("weight_map")
        names = entries.values() if isinstance(entries, dict) else ()
        return {name for name in names if isinstance(name, str) and _PLAIN_NAME.fullmatch(name)}

    def names(self) -> Sequence[str]:
        return self._names

    def names_in(self, subfolder: str) -> Sequence[str]:
        path = posixpath.join(self._location[0], subfolder.rstrip("/"))
        return self._connection.retry(self.name, self._connection.store.names, path) or ()

    def file(self, name: str) -> File:
        return self._open_file(posixpath.join(self._location[0], name))

    def _open_file(self, path: str) -> File:
        if self._connection.is_local:
            return self._files.setdefault(path, LocalFile(path))
        return self._files.setdefault(
            path, ObjectFile(self._connection, path, self._display_name(path))
        )

    def explain_absence(self) -> str:
        if not self._is_unlisted:
            return ""
        return (
            f"{self.name} cannot be listed, so only the usual names were tried, and a file that "
            "is refused counts as absent."
        )


def _count_parts(path: str) -> int:
    return len([part for part in path.split("/") if part])
