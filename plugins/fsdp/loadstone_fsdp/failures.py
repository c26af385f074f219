"""Making all ranks fail when one does."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from loadstone import LoadstoneError, RankError


@contextmanager
def together(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Every rank leaves this block with an exception, or none does."""

    def exchange(failure: str | None) -> list[str]:
        told: list[Any] = [None] * (group.size() if group else 0)
        if group is not None:
            dist.all_gather_object(told, failure and f"Rank {dist.get_rank()}: {failure}", group)
        return [each for each in told if each]

    try:
        yield
    except Exception as error:
        exchange(str(error) if isinstance(error, LoadstoneError) else repr(error))
        raise
    if failures := exchange(None):
        raise RankError(failures[0])
