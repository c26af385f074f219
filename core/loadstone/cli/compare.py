"""``loadstone compare``"""

from pathlib import Path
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
def compare(
    source: Source,
    options: Options,
    other: Annotated[
        str | None, typer.Argument(help="The second model; by default SOURCE under --quantize.")
    ] = None,
    text: Annotated[
        Path | None, typer.Option(help="A .txt or .jsonl file; by default SOURCE samples a text.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="How many tokens to compare.")] = 2048,
    as_json: Json = False,
) -> None:
    """Measure how far a quantized model is from the original."""
    result = loadstone.compare(source, other, text=text or "self", tokens=tokens, **options)
    return show_json(result.to_dict()) if as_json else show(result)
