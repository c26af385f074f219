"""The main rank reads, one block at a time, for the ranks that cannot see the files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import torch

from loadstone.base.errors import CheckpointError
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint, FileFormat
from loadstone.distributed.rpc import RpcCall, decode_json, encode_json
from loadstone.distributed.shared_answers import SharedAnswers
from loadstone.files.file import File
from loadstone.files.folder import Folder
from loadstone.plugins.claims import Claim
from loadstone.plugins.manager import PluginManager
from loadstone.sources.resolve import locate

_MESSAGE_BYTES = 8 << 20


class RelayingPlugins(PluginManager):
    """The plugins of one load. On the main rank they remember the folders that were opened, and on
    another rank they can return the main rank's folders in place of local ones. Folders get the
    load's shared `answers`.

    Attributes:
        ask: calls the main rank. It is set on a rank that could not open the source itself.
        relayed: the names of the folders that it then took from the main rank.
    """

    def __init__(self, plugins: PluginManager, answers: SharedAnswers | None = None):
        vars(self).update(vars(plugins))
        self._wrapped, self._answers = plugins, answers
        self._folders: dict[str, Folder] = {}
        self.ask: RpcCall | None = None
        self.relayed: list[str] = []

    def resolve_checkpoint(
        self, request: LoadRequest
    ) -> list[Claim[Checkpoint | Folder | FileFormat]]:
        key = repr((request.source, request.revision, str(request.subfolder or "")))
        if self.ask is not None and (listing := decode_json(self.ask(["list", key]))) is not None:
            relayed = _RelayedFolder(self.ask, key, *listing)
            if not self._has_all(request, relayed.names()):
                self.relayed.append(relayed.name)
                claims = self._wrapped.resolve_checkpoint(request)
                readers = [claim for claim in claims if isinstance(claim.answer, FileFormat)]
                return [Claim("'relay'", relayed), *readers]
        location, formats = locate(request, self._wrapped)
        if isinstance(location.answer, Folder):
            if self._answers is not None:
                self._answers.attach(location.answer)
            self._folders.setdefault(key, location.answer)
        return [location, *formats]

    def _has_all(self, request: LoadRequest, names: Sequence[str]) -> bool:
        try:
            local = locate(request, self._wrapped)[0].answer
            return not isinstance(local, Folder) or set(names) <= set(local.names())
        except CheckpointError:
            return False

    def answer(self, message: Any) -> torch.Tensor:
        """Respond to another rank. Only files within the folders of this load are served."""
        method, key, *details = message
        folder = self._folders.get(key)
        if method == "list":
            return encode_json(folder and _listing(folder))
        assert folder is not None
        if (path := PurePath(details[0])).anchor or ".." in path.parts:
            raise CheckpointError(f"{details[0]} is not within {folder.name}.")
        if method == "size":
            try:
                return encode_json(folder.file(details[0]).size)
            except CheckpointError as error:
                return encode_json(str(error))
        name, ranges = details
        data = torch.empty(sum(count for _, count in ranges), dtype=torch.uint8, device="cpu")
        parts = data.split([count for _, count in ranges])
        buffers = [(at, part.numpy().data) for (at, _), part in zip(ranges, parts, strict=True)]
        folder.file(name).read_into(buffers)
        return data


def _listing(folder: Folder) -> list[Any] | None:
    try:
        selected = folder.selected
        return [folder.name, list(folder.names()), selected and list(selected), folder.revision]
    except CheckpointError:
        return None


class _RelayedFolder(Folder):
    """A folder of the main rank. It has nothing to fetch, since the main rank fetches its files."""

    def __init__(
        self,
        call: RpcCall,
        key: str,
        name: str,
        names: list[str],
        selected: list[str] | None,
        revision: str | None,
    ):
        self.name, self.selected = name, selected
        self._call, self._key, self._names, self._revision = call, key, names, revision
        self._files: dict[str, File] = {}

    @property
    def revision(self) -> str | None:
        return self._revision

    def names(self) -> Sequence[str]:
        return self._names

    def file(self, name: str) -> File:
        def call(method: str, *details: Any) -> torch.Tensor:
            return self._call([method, self._key, name, *details])

        return self._files.setdefault(name, _RelayedFile(f"{self.name}/{name}", call))


class _RelayedFile(File):
    request_cost = 1 << 18

    def __init__(self, name: str, call: Callable[..., torch.Tensor]):
        self.name, self._call = name, call
        self._size: int | str | None = None

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = decode_json(self._call("size"))
        if not isinstance(self._size, int):
            raise CheckpointError(self._size)
        return self._size

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        for batch in _batches(ranges):
            data = self._call("read", [(offset, len(buffer)) for offset, buffer in batch])
            parts = data.split([len(buffer) for _, buffer in batch])
            for (_, buffer), part in zip(batch, parts, strict=True):
                buffer[:] = part.numpy().data


def _batches(ranges: Sequence[tuple[int, memoryview]]) -> Iterator[list[tuple[int, memoryview]]]:
    """Split reads into bounded messages, since the main rank holds one for each client."""
    batch: list[tuple[int, memoryview]] = []
    room = _MESSAGE_BYTES
    for offset, buffer in ranges:
        while rest := len(buffer):
            count = min(rest, room)
            batch.append((offset, buffer[:count]))
            offset, buffer, room = offset + count, buffer[count:], room - count
            if not room:
                yield batch
                batch, room = [], _MESSAGE_BYTES
    if batch:
        yield batch
