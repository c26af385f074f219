"""Stand-ins for a source that count what is read, or have something wrong with them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from loadstone.base.errors import CheckpointError
from loadstone.checkpoint import Checkpoint
from loadstone.files.file import File
from loadstone.files.folder import Folder
from loadstone.lazy.region import Region
from loadstone.lazy.tensor import LazyTensor
from loadstone.plugins.hookspecs import hookimpl


class FakeSource:
    """A plugin that opens `source` as the folder or checkpoint that it was last given."""

    source = "loadstone-testing://stand-in"
    answer: Checkpoint | Folder | None = None

    @hookimpl
    def resolve_checkpoint(self, source: str) -> Checkpoint | Folder | None:
        return self.answer if source == self.source else None


def edited_checkpoint(
    checkpoint: Checkpoint,
    reads: list[str],
    without: Sequence[str] = (),
    extra: Mapping[str, torch.Tensor] | None = None,
) -> Checkpoint:
    """The same checkpoint with tensors left out or added. `reads` gets the name of each read."""

    def watched(name: str, tensor: LazyTensor) -> LazyTensor:
        def read(region: Region) -> torch.Tensor:
            reads.append(name)
            return tensor.read(region)

        return LazyTensor.from_reader(read, tuple(tensor.shape), tensor.dtype, name=name)

    def edited(tensors: Mapping[str, LazyTensor], file: str = "") -> dict[str, torch.Tensor]:
        kept = {
            key: watched(file + key, t) for key, t in tensors.items() if file + key not in without
        }
        return {**kept, **(extra or {})}

    pairs = zip(checkpoint.files, checkpoint.ranks, strict=False)
    return Checkpoint(
        edited(checkpoint),
        name=checkpoint.name,
        config=checkpoint.config,
        format=checkpoint.format,
        folder=checkpoint.folder,
        files=checkpoint.files,
        ranks=[edited(tensors, f"{file}:") for file, tensors in pairs],
        embedded=checkpoint.embedded,
    )


@dataclass(eq=False)
class _WatchedFile(File):
    inner: File
    length: int
    read_bytes: int = 0

    def __post_init__(self) -> None:
        self.name = self.inner.name

    @property
    def size(self) -> int:
        return self.length

    def read_into(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        if any(offset + len(buffer) > self.length for offset, buffer in ranges):
            raise CheckpointError(f"{self.name} ended early: it is cut off.")
        self.read_bytes += sum(len(buffer) for _, buffer in ranges)
        self.inner.read_into(ranges)


@dataclass(eq=False)
class WatchedFolder(Folder):
    """Another folder's files with no local path, of which the one named `cut` is half gone."""

    inner: Folder
    cut: str | None = None
    files: dict[str, _WatchedFile] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.name, self.selected = self.inner.name, self.inner.selected

    def names(self) -> Sequence[str]:
        return self.inner.names()

    def file(self, name: str) -> _WatchedFile:
        file = self.inner.file(name)
        length = file.size // 2 if name == self.cut else file.size
        return self.files.setdefault(name, _WatchedFile(file, length))

    def fetch(self, names: Sequence[str]) -> None:
        self.inner.fetch(names)
