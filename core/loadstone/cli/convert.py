"""``loadstone convert``"""

from typing import Annotated

import typer

import loadstone
from loadstone.cli.options import (
    MODEL_FLAGS,
    PRECISION_FLAGS,
    SOURCE_FLAGS,
    Options,
    Source,
    with_options,
)
from loadstone.cli.output import print_status


@with_options(
    PRECISION_FLAGS,
    MODEL_FLAGS,
    SOURCE_FLAGS,
    {"device": (str, "Where to calibrate; by default the CPU.")},
)
def convert(
    source: Source,
    folder: Annotated[str, typer.Argument(help="The folder to write.", show_default=False)],
    options: Options,
    max_shard_bytes: Annotated[int | None, typer.Option(help="By default 5 GB.")] = None,
) -> None:
    """Write any checkpoint as a Hugging Face folder, without holding the model in memory."""
    if max_shard_bytes is not None:
        options["max_shard_bytes"] = max_shard_bytes
    report = loadstone.convert(source, folder, progress=True, **options)
    print_status(f"Saved {report.model_class} to {folder} in {report.timings['total']:.1f} s.")
