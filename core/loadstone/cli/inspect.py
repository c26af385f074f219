"""``loadstone inspect``"""

import dataclasses
from typing import Annotated

import typer

from loadstone.base.display import facts, table
from loadstone.base.request import make_request
from loadstone.base.units import format_bytes
from loadstone.cli.options import MODEL_FLAGS, SOURCE_FLAGS, Json, Options, Source, with_options
from loadstone.cli.output import exit_with_findings, show, show_json


@with_options(MODEL_FLAGS, SOURCE_FLAGS)
def inspect(
    source: Source,
    options: Options,
    tensors: Annotated[bool, typer.Option("--tensors", help="List every tensor.")] = False,
    as_json: Json = False,
) -> None:
    """Show a checkpoint's format, layout, files, dtypes and problems, from headers alone."""
    request = make_request(source, options=options)
    from loadstone.pipeline import inspection

    found = inspection.inspect(request)
    if as_json:
        show_json(dataclasses.asdict(found))
        raise typer.Exit(bool(found.problems))
    heading = {
        "Source": found.source,
        "Format": found.format,
        "Layout": found.layout,
        "Steps": ", ".join(found.steps),
        "Model": found.model_class,
    }
    show(facts((label, value) for label, value in heading.items() if value))
    if found.format:
        files = ((name, format_bytes(size)) for name, size in found.files.items())
        dtypes = (
            (name, f"{sums['tensors']:,}", f"{sums['elements']:,}", format_bytes(sums["bytes"]))
            for name, sums in found.dtypes.items()
        )
        numbers = ("Tensors", "Elements", "Size")
        show(table(("File", "Size"), files, numbers), table(("Dtype", *numbers), dtypes, numbers))
    if tensors:
        rows = ((name, str(each["shape"]), each["dtype"]) for name, each in found.tensors.items())
        show(table(("Tensor", "Shape", "Dtype"), rows))
    exit_with_findings(found.problems, found.notes)
