"""``loadstone plan``"""

from typing import Annotated

import typer

import loadstone
from loadstone.base.display import table
from loadstone.base.units import format_bytes
from loadstone.cli.options import (
    DEVICE_FLAGS,
    MODEL_FLAGS,
    PRECISION_FLAGS,
    SOURCE_FLAGS,
    Json,
    Options,
    Source,
    Tp,
    with_options,
)
from loadstone.cli.output import show, show_json


@with_options(PRECISION_FLAGS, MODEL_FLAGS, DEVICE_FLAGS, SOURCE_FLAGS)
def plan(
    source: Source,
    options: Options,
    weights: Annotated[bool, typer.Option(help="--no-weights plans from the config alone.")] = True,
    tp: Tp = None,
    as_json: Json = False,
) -> None:
    """Show what a load would read and how much memory it needs, from headers alone."""
    if tp is None:
        result = loadstone.plan(source, weights=weights, **options)
        return show_json(result.to_dict()) if as_json else show(result)
    options = options | {"weights": weights, "strategy": "tp", "world_size": tp}
    plans = [loadstone.plan(source, rank=rank, **options) for rank in range(tp)]
    if as_json:
        return show_json([each.to_dict() for each in plans])
    columns = ("Rank", "To read", "Weights", "Memory at most")
    rows = [
        (str(each.rank), *map(format_bytes, (each.read_bytes, each.weight_bytes, each.peak_bytes)))
        for each in plans
    ]
    return show(plans[0], table(columns, rows, right=columns))
