"""The ``loadstone`` command. It imports torch only once a command needs it."""

import os
import sys
from typing import Annotated

import typer

import loadstone
from loadstone.base.errors import LoadstoneError
from loadstone.cli import chat, compare, convert, inspect, new_plugin, plan, plugins, run, verify
from loadstone.cli.output import print_status, show_warnings_plainly

_INTERRUPTED = 130

app = typer.Typer(
    help="Load any model checkpoint at any precision, in one pass with bounded memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Its tables cut long flags short, and take time to import.
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"loadstone {loadstone.__version__}")
        raise typer.Exit


@app.callback()
def _global_flags(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """The flags that come before a command."""


for command in (
    run.run,
    chat.chat,
    plan.plan,
    inspect.inspect,
    convert.convert,
    compare.compare,
    verify.verify,
    plugins.plugins,
    new_plugin.new_plugin,
):
    app.command(short_help=command.__doc__)(command)


def main() -> None:
    show_warnings_plainly()
    try:
        app(prog_name="loadstone")
    except LoadstoneError as error:
        print_status(f"Error: {error}", "red")
        sys.exit(1)
    except SystemExit as stop:
        if stop.code != _INTERRUPTED:
            raise
        print_status("Interrupted.")
        sys.stdout.flush()
        os._exit(_INTERRUPTED)  # An ordinary exit would wait for downloads in other threads.
