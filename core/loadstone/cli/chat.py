"""``loadstone chat``"""

import contextlib
import importlib
import sys
from typing import Annotated

import typer

import loadstone
from loadstone.base.errors import OptionError
from loadstone.cli.options import (
    DEVICE_FLAGS,
    MODEL_FLAGS,
    PLACEMENT_FLAGS,
    PRECISION_FLAGS,
    SOURCE_FLAGS,
    Options,
    Source,
    with_options,
)
from loadstone.cli.output import print_status

_HELP = "Ctrl-C stops a reply, /clear forgets the conversation, and /exit or Ctrl-D ends it."


@with_options(PRECISION_FLAGS, MODEL_FLAGS, DEVICE_FLAGS, PLACEMENT_FLAGS, SOURCE_FLAGS)
def chat(
    source: Source,
    options: Options,
    system: Annotated[str | None, typer.Option(help="The system prompt.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 1024,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy; by default the model's own setting.")
    ] = None,
    check_memory: Annotated[bool, typer.Option(help="Refuse a model that cannot fit.")] = True,
) -> None:
    """Load a model and talk with it, one message on each line."""
    from loadstone.cli.conversation import ChatTokenizer, Conversation

    found = ChatTokenizer()
    model = loadstone.load(
        source, progress=True, plugins=[found], check_memory=check_memory, **options
    )
    conversation = Conversation(model, found, system, max_new_tokens, temperature)
    if is_interactive := sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # It gives `input` line editing. Windows has none.
            importlib.import_module("readline")
        print_status(_HELP)
    with contextlib.suppress(EOFError):
        while (message := input("> " if is_interactive else "").strip()) != "/exit":
            if message == "/clear":
                conversation.clear()
            elif message:
                try:
                    conversation.reply(message)
                except OptionError as error:
                    print_status(f"Error: {error}", "red")
