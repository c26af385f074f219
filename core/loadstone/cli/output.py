"""Results go to standard output, and everything else to standard error."""

import json

from rich.console import Console
from rich.text import Text

from loadstone.display import printable

_PIPE_WIDTH = 200


def say(message: str, style: str = "") -> None:
    Console(stderr=True, soft_wrap=True).print(Text(printable(message), style))


def show(*renderables: object) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    console.print(*renderables)


def show_json(data: object) -> None:
    print(json.dumps(data, indent=2))
