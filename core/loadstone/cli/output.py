"""Results go to standard output, and everything else to standard error."""

import json
import os
import warnings
from collections.abc import Sequence

import typer
from rich.console import Console
from rich.text import Text

from loadstone.base.display import printable
from loadstone.base.errors import LoadstoneWarning

_PIPE_WIDTH = 200


def print_status(message: str, style: str = "") -> None:
    Console(stderr=True, soft_wrap=True).print(Text(printable(message), style))


def show_warnings_plainly() -> None:
    show_others = warnings.showwarning

    def show_one(message: Warning | str, category: type[Warning], *args: object) -> None:
        if issubclass(category, LoadstoneWarning):
            print_status(f"Warning: {message}", "yellow")
        else:
            show_others(message, category, *args)  # type: ignore[arg-type]

    warnings.showwarning = show_one  # type: ignore[assignment]


def show(*renderables: object) -> None:
    console = Console()
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _PIPE_WIDTH
    console.print(*renderables)


def show_json(data: object) -> None:
    print(json.dumps(data, indent=2))


def exit_with_findings(problems: Sequence[str], notes: Sequence[str]) -> None:
    """End a command that looks for problems, with the status 1 if it found any."""
    lines = [Text(f"Note: {printable(note)}", "yellow") for note in notes]
    lines += [Text(f"Problem: {printable(problem)}", "red") for problem in problems]
    for line in lines if problems else [*lines, Text("No problems found.")]:
        Console(soft_wrap=True).print(line)
    raise typer.Exit(bool(problems))
