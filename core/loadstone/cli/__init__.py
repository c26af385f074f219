"""The ``loadstone`` command. It imports torch only once a command needs it."""

import os
import sys

import typer

from loadstone.base.errors import LoadstoneError
from loadstone.cli import compare, convert, inspect, new_plugin, plan, plugins, run, verify
from loadstone.cli.output import print_status, show_warnings_plainly

_INTERRUPTED = 130

app = typer.Typer(
    help="Load any model checkpoint at any precision, in one pass with bounded memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    run.run,
    plan.plan,
    inspect.inspect,
    convert.convert,
    compare.compare,
    verify.verify,
    plugins.plugins,
    new_plugin.new_plugin,
):
    app.command()(command)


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
