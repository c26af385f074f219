"""The first rank reads for those that cannot see the files, one block at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import torch

from loadstone.base.errors import CheckpointError
from loadstone.base.request import LoadRequest
from loadstone.checkpoint import Checkpoint, FileFormat
from loadstone.distributed.rpc import RpcCall, decode_json, encode_json
from loadstone.files.file import File
from loadstone.files.folder import Folder
from loadstone.plugins.claims import Claim
from loadstone.plugins.manager import PluginManager
from loadstone.sources.resolve import locate

_MESSAGE_BYTES = 8 << 20


class RelayingPlugins(PluginManager):
    """The plugins of one load. On the main rank they remember the folders that were opened, and on
    another rank they can stand those in for its own.

    Attributes:
        ask: set on a rank whose own folders did not serve.
        relayed: the names of the folders that it then took from the main rank.
    """

    def __init__(self, plugins: PluginManager):
        vars(self).update(vars(plugins))
        self._own = plugins
        self._folders: dict[str, Folder] = {}
        self.ask: RpcCall | None = None
        self.relayed: list[str] = []

    def resolve_checkpoint(
        self, request: LoadRequest
    ) -> list[Claim[Checkpoint | Folder | FileFormat]]:
        key = repr((request.source, request.revision, str(request.subfolder or "")))
        if self.ask is not None and (listing := decode_json(self.ask(["list", key]))) is not None:
            theirs = _RelayedFolder(self.ask, key, *listing)
            if not self._has_all(request, theirs.names()):
                self.relayed.append(theirs.name)
                claims = self._own.resolve_checkpoint(request)
                formats = [claim for claim in claims if isinstance(claim.answer, FileFormat)]
                return [Claim("'relay'", theirs), *formats]
        place, readers = locate(request, self._own)
        if isinstance(place.answer, Folder):
            self._folders.setdefault(key, place.answer)
        return [place, *readers]

    def _has_all(self, request: LoadRequest, names: Sequence[str]) -> bool:
        try:
            own = locate(request, self._own)[0].answer
            return not isinstance(own, Folder) or set(names) <= set(own.names())
        except CheckpointError:
            return False

    def answer(self, question: Any) -> torch.Tensor:
        """Only the files within folders that this load has opened are served."""
        verb, key, *details = question
        folder = self._folders.get(key)
        if verb == "list":
            return encode_json(folder and _listing(folder))
        assert folder is not None
        if (path := PurePath(details[0])).anchor or ".." in path.parts:
            raise CheckpointError(f"{details[0]} is not within {folder.name}.")
        if verb == "size":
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
    """It has nothing to fetch: the main rank fetches the same files for itself."""

    def __init__(
        self,
        ask: RpcCall,
        key: str,
        name: str,
        names: list[str],
        selected: list[str] | None,
        revision: str | None,
    ):
        self.name, self.selected = name, selected
        self._ask, self._key, self._names, self._revision = ask, key, names, revision
        self._files: dict[str, File] = {}

    @property
    def revision(self) -> str | None:
        return self._revision

    def names(self) -> Sequence[str]:
        return self._names

    def file(self, name: str) -> File:
        def ask(verb: str, *details: Any) -> torch.Tensor:
            return self._ask([verb, self._key, name, *details])

        return self._files.setdefault(name, _RelayedFile(f"{self.name}/{name}", ask))


class _RelayedFile(File):
    request_cost = 1 << 18

    def __init__(self, name: str, ask: Callable[..., torch.Tensor]):
        self.name, self._ask = name, ask
        self._size: int | str | None = None

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = decode_json(self._ask("size"))
        if not isinstance(self._size, int):
            raise CheckpointError(self._size)
        return self._size

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        for batch in _batches(ranges):
            data = self._ask("read", [(offset, len(buffer)) for offset, buffer in batch])
            parts = data.split([len(buffer) for _, buffer in batch])
            for (_, buffer), part in zip(batch, parts, strict=True):
                buffer[:] = part.numpy().data


def _batches(ranges: Sequence[tuple[int, memoryview]]) -> Iterator[list[tuple[int, memoryview]]]:
    """Bounded messages, since the main rank holds one for each rank that it serves."""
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
