"""``loadstone convert``"""

from collections import defaultdict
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
    target: Annotated[str, typer.Argument(help="A folder, or a .gguf file.", show_default=False)],
    options: Options,
    max_shard_bytes: Annotated[int | None, typer.Option(help="By default 5 GB.")] = None,
) -> None:
    """Write any checkpoint as a Hugging Face folder or a GGUF file, without holding the model."""
    if max_shard_bytes is not None:
        options["max_shard_bytes"] = max_shard_bytes
    report = loadstone.convert(source, target, progress=True, **options)
    for note in report.notes:
        print_status(note)
    print_status(f"Saved {report.model_class} to {target} in {report.timings['total']:.1f} s.")
    by_reason = defaultdict(list)
    for engine, reason in (report.engines or {}).items():
        by_reason[reason].append(engine)
    if opening := by_reason.pop(None, None):
        print_status(f"Opens in: {', '.join(opening)}.")
    for reason, engines in by_reason.items():
        print_status(f"Not in {', '.join(engines)}: {reason}.")
