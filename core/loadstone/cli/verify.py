"""``loadstone verify``"""

import dataclasses

import typer

import loadstone
from loadstone.base.display import facts, table
from loadstone.base.request import make_request
from loadstone.base.units import format_bytes
from loadstone.cli.options import SOURCE_FLAGS, Json, Options, Source, with_options
from loadstone.cli.output import exit_with_findings, show, show_json

_VERDICTS = {True: "matches", False: "DIFFERS", None: "none known"}


@with_options(SOURCE_FLAGS)
def verify(source: Source, options: Options, as_json: Json = False) -> None:
    """Read every byte, and report NaNs and any file that differs from a known hash."""
    request = make_request(source, options=options)
    from loadstone.sources import verification

    result = verification.verify(loadstone.open_checkpoint(source, **options), request)
    if as_json:
        show_json(dataclasses.asdict(result))
        raise typer.Exit(bool(result.problems))
    rows = ((each.name, format_bytes(each.bytes), _VERDICTS[each.matches]) for each in result.files)
    show(
        facts([("Source", result.source), ("Tensors", f"{result.tensors:,}")]),
        table(("File", "Size", "Hash"), rows, right=["Size"]),
    )
    exit_with_findings(result.problems, result.notes)
