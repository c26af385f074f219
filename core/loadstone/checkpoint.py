"""A checkpoint, and the record that describes a file format."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from loadstone.base.errors import without_secrets
from loadstone.files.folder import Folder
from loadstone.files.jsonfile import parse_json

if TYPE_CHECKING:
    import torch

    from loadstone.lazy.tensor import LazyTensor

#: The files that a weight file carries inside it, each as a function that makes its contents.
Embedded = Mapping[str, Callable[[], bytes]]


class Checkpoint(Mapping[str, "LazyTensor"]):
    """A mapping from a checkpoint's own names to lazy tensors, with its config and folder.

    Args:
        tensors: lazy tensors, or ordinary ones.
        name: how messages name this checkpoint.
        config: the contents of a transformers ``config.json``, if there is one.
        format: the name of the file format, for reports.
        folder: where the tokenizer, the generation config and the like are.
        files: the names of the weight files in `folder`.
        ranks: if each file holds one rank's shard of every tensor, the tensors of each, in the
            order of `files`. The names in `tensors` then have the form ``file:name``.
        embedded: files that the weights carry inside them, such as ``config.json`` and
            ``tokenizer.json``. They take the place of `config` and of those in `folder`.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        *,
        name: str,
        config: Mapping[str, Any] | None = None,
        format: str = "memory",
        folder: Folder | None = None,
        files: Sequence[str] = (),
        ranks: Sequence[Mapping[str, torch.Tensor]] = (),
        embedded: Embedded | None = None,
    ):
        from loadstone.lazy.tensor import as_lazy

        self._tensors = {key: as_lazy(tensor, key) for key, tensor in tensors.items()}
        self.name = without_secrets(name)
        self.embedded: Embedded = embedded or {}
        if "config.json" not in self.embedded:
            self.config = config
        self.format = format
        self.folder = folder
        self.files = tuple(files)
        self.ranks: tuple[Mapping[str, LazyTensor], ...] = tuple(
            {key: as_lazy(tensor, key) for key, tensor in rank.items()} for rank in ranks
        )

    @functools.cached_property
    def config(self) -> Mapping[str, Any] | None:
        """An embedded config is made on first use, so that an unknown model's tensors open."""
        return self.json("config.json")

    def __getitem__(self, name: str) -> LazyTensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Checkpoint({self.name!r}, format={self.format!r}, {len(self)} tensors)"

    def read(self) -> dict[str, torch.Tensor]:
        """Every tensor, read in parallel into CPU memory of its own, and checked against the
        checksums that are known."""
        from loadstone.execution.checksums import check_read
        from loadstone.execution.read_all import read_all

        tensors = read_all(self)
        check_read([self])
        return tensors

    def json(self, name: str) -> dict[str, Any] | None:
        """The JSON object in a file beside the weights, or None if there is no such file."""
        if name in self.embedded:
            return parse_json(self.embedded[name](), f"The {name} in {self.name}")
        return None if self.folder is None else self.folder.json(name)


@dataclass(frozen=True)
class FileFormat:
    """A way of storing tensors in a file. It works in every kind of folder.

    Attributes:
        name: such as ``"safetensors"``.
        suffixes: how its files' names end.
        read: given a folder and a file's name, that file's lazy tensors. It reads headers only.
        standard_names: names that mark the model's weights among other files. Each also stands
            for its shards' ``.index.json``.
        data_suffixes: how the names end of further files that `read` opens, such as ``.distcp``.
        priority: of the formats in one folder, the highest is read.
        embedded: for a format in which a file, or a ``-00001-of-0000N`` series, is a whole model
            with its config and tokenizer. Given a folder and those files' names, it returns a
            function for each file that would otherwise lie beside the weights, such as
            ``config.json``. A function raises `CheckpointError` if it cannot make its file.
    """

    name: str
    _: KW_ONLY
    suffixes: Sequence[str]
    read: Callable[[Folder, str], Mapping[str, LazyTensor]]
    standard_names: Sequence[str] = ()
    data_suffixes: Sequence[str] = ()
    priority: int = 0
    embedded: Callable[[Folder, Sequence[str]], Embedded] | None = None
