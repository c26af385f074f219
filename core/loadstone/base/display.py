"""Tables for the terminal, in which a checkpoint's names cannot act as markup or escapes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, JustifyMethod, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

_GAP, _EDGES, _INDENT = 2, 2, 4


def printable(text: str) -> str:
    """`text` with control characters spelled out, apart from line breaks and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def _cell(text: str) -> Text:
    return Text(printable(text).replace("\n", "\\n"))


@dataclass(frozen=True)
class _Table:
    """Where the columns cannot all keep their words whole, the first gets lines of its own."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Text]]
    right: Collection[str]

    def _narrowest(self, index: int) -> int:
        cells = [self.columns[index], *(row[index].plain for row in self.rows)]
        wraps = self.columns[index] not in self.right
        return max(cell_len(part) for cell in cells for part in (cell.split() if wraps else [cell]))

    def _add_columns(self, result: Table, widths: Mapping[int, int]) -> Table:
        for index, width in widths.items():
            name = self.columns[index]
            justify: JustifyMethod = "right" if name in self.right else "left"
            result.add_column(name, justify=justify, width=width, overflow="fold")
        return result

    def _widths(self, indices: Sequence[int], room: int) -> dict[int, int] | None:
        """The longest cells' widths, less what the columns that can wrap must give up."""
        widths = {
            index: max(cell_len(self.columns[index]), *(r[index].cell_len for r in self.rows), 0)
            for index in indices
        }
        narrowest = {index: self._narrowest(index) for index in indices}
        while sum(widths.values()) + _GAP * (len(widths) - 1) > room:
            if not (wrapping := [index for index in indices if widths[index] > narrowest[index]]):
                return None
            widths[max(wrapping, key=widths.__getitem__)] -= 1
        return widths

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        indices, room = range(len(self.columns)), options.max_width
        widths = self._widths(indices, room - _EDGES)
        if widths is not None:
            result = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
            self._add_columns(result, widths)
            for row in self.rows:
                result.add_row(*row)
            yield result
            return
        rest = self._widths(indices[1:], room - _INDENT)
        yield ""
        for first, *others in ([Text(name, "bold") for name in self.columns], *self.rows):
            yield first
            if rest is None:
                yield from (Padding.indent(cell, _INDENT) for cell in others if cell)
            else:
                line = self._add_columns(Table.grid(padding=(0, _GAP)), rest)
                line.add_row(*others)
                yield Padding.indent(line, _INDENT)
        yield ""


def table(
    columns: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str] = ()
) -> RenderableType:
    return _Table(columns, [list(map(_cell, row)) for row in rows], right)


def facts(lines: Iterable[tuple[str, str]]) -> Table:
    """Labels and values in two columns."""
    result = Table.grid(padding=(0, 2))
    result.add_column(style="bold")
    result.add_column(overflow="fold")
    for label, value in lines:
        result.add_row(_cell(label), _cell(value))
    return result
