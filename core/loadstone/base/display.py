"""Tables for the terminal, in which a checkpoint's names cannot act as markup or escapes."""

from collections.abc import Collection, Iterable, Sequence

from rich import box
from rich.table import Table
from rich.text import Text


def printable(text: str) -> str:
    """`text` with control characters spelled out, apart from line breaks and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def _cell(text: str) -> Text:
    return Text(printable(text).replace("\n", "\\n"))


def table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str] = ()
) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for column in columns:
        if column in right:
            result.add_column(column, justify="right", no_wrap=True)
        else:
            result.add_column(column, overflow="fold")
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def facts(lines: Iterable[tuple[str, str]]) -> Table:
    """Labels and values in two columns."""
    result = Table.grid(padding=(0, 2))
    result.add_column(style="bold")
    result.add_column(overflow="fold")
    for label, value in lines:
        result.add_row(_cell(label), _cell(value))
    return result
