"""``loadstone plan``"""

from typing import Annotated

import typer

import loadstone
from loadstone.cli.options import (
    DEVICE_FLAGS,
    MODEL_FLAGS,
    PRECISION_FLAGS,
    SOURCE_FLAGS,
    Json,
    Options,
    Source,
    with_options,
)
from loadstone.cli.output import show, show_json


@with_options(PRECISION_FLAGS, MODEL_FLAGS, DEVICE_FLAGS, SOURCE_FLAGS)
def plan(
    source: Source,
    options: Options,
    weights: Annotated[bool, typer.Option(help="--no-weights plans from the config alone.")] = True,
    as_json: Json = False,
) -> None:
    """Show what a load would read and how much memory it needs, from headers alone."""
    result = loadstone.plan(source, weights=weights, **options)
    if as_json:
        show_json(result.to_dict())
    else:
        show(result)
