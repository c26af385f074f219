"""The progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from loadstone.distributed.rank_group import RankGroup


@contextmanager
def progress_bar(
    label: str, total: int, show: bool | None, group: RankGroup | None = None, in_bytes: bool = True
) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, by default only if that is a terminal. Yields its `advance`.

    Only the main rank shows the bar. On every rank, `advance` raises if another rank has failed.
    """
    group = group or RankGroup()
    if show is None:
        show = sys.stderr is not None and sys.stderr.isatty()
    if not show or not group.is_main:
        yield lambda count: group.check_alive()
        return
    with progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True) if in_bytes else progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task(label, total=total)

        def advance(count: int) -> None:
            bar.advance(task, count)
            group.check_alive()

        yield advance
