"""A listing of files that may hold a checkpoint, wherever they are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from loadstone.base.errors import CheckpointError
from loadstone.files.file import File
from loadstone.files.jsonfile import read_json


class _SharedAnswers(Protocol):
    @property
    def is_open(self) -> bool: ...

    def ask_once(self, question: str, ask: Callable[[], bytes], is_local: bool) -> bytes: ...


class Folder(ABC):
    """The files at a source: a directory, a Hub repository, a prefix in a bucket.

    Make the constructor cheap: the core uses only the folder that wins the source.
    """

    #: How messages name this folder.
    name: str
    #: Among the answers for one source, the highest wins. Built-in folders are below zero.
    priority = 0
    #: The files that the source singled out, as a file name or a glob does; None for a folder.
    selected: Sequence[str] | None = None
    _shared_answers: _SharedAnswers | None = None

    @property
    def revision(self) -> str | None:
        """What ``revision=`` must be to find these very files again, if the source has versions."""
        return None

    @abstractmethod
    def names(self) -> Sequence[str]:
        """The names of the files directly in this folder, and of its subfolders with a ``/``."""

    def names_in(self, subfolder: str) -> Sequence[str]:
        """The names in a subfolder, such as ``a/b/``, whose files a save or a conversion copies."""
        raise CheckpointError(f"{self.name} cannot list its subfolders.")

    @abstractmethod
    def file(self, name: str) -> File:
        """A file in this folder or in a subfolder. One name always gives the same object."""

    def fetch(self, names: Sequence[str]) -> None:  # noqa: B027
        """Make these files ready to be read in full. Called once a plan has passed its checks."""

    @property
    def shares_answers(self) -> bool:
        """Whether several ranks are opening this folder now, so that `ask_once` has an effect."""
        return (answers := self._shared_answers) is not None and answers.is_open

    def ask_once(self, question: str, ask: Callable[[], bytes], is_local: bool = False) -> bytes:
        """Return ``ask()``. While ranks open a source together, only the main rank calls it, and
        the others get its answer or its `CheckpointError`.

        `question` must identify the answer among those of all folders. A rank that has the answer
        at hand passes `is_local`, and then does not wait for the main rank.
        """
        if (answers := self._shared_answers) is None:
            return ask()
        return answers.ask_once(question, ask, is_local)

    def explain_absence(self) -> str:
        """A sentence to add when a file is missing, if the listing may be incomplete."""
        return ""

    def json(self, name: str) -> dict[str, Any] | None:
        """The JSON object in a file, or None if there is no such file."""
        return read_json(self.file(name)) if name in self.names() else None
