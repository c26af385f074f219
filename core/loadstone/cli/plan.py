"""``loadstone plan``"""

from typing import Annotated, Any

import typer

import loadstone
from loadstone.base.display import table
from loadstone.base.errors import OptionError
from loadstone.base.request import Lora
from loadstone.base.training import OPTIMIZERS, Training
from loadstone.base.units import format_bytes
from loadstone.cli.new_adapter import describes_adapter, parse_adapter
from loadstone.cli.options import (
    DEVICE_FLAGS,
    MODEL_FLAGS,
    PLACEMENT_FLAGS,
    PRECISION_FLAGS,
    SOURCE_FLAGS,
    Flags,
    Json,
    Options,
    Source,
    Tp,
    with_options,
)
from loadstone.cli.output import show, show_json

_PLAN_FLAGS: Flags = {
    "lora": (
        list[str],
        "An adapter's id or path, or a new one: r=16,target_modules=q_proj,v_proj.",
    ),
    "strategy": (str, "How the ranks share the model, such as fsdp, ddp or tp."),
    "world_size": (int, "The number of ranks."),
    "rank": (int, "Whose plan to show; by default the first rank's."),
    "memory": (str, "What one rank has, such as 80GiB. The status is 1 if that is too little."),
    "train": (bool, "Estimate the memory of a training step."),
}
_TRAINING_FLAGS: Flags = {
    "batch_size": (int, "The sequences in one rank's batch; by default 1."),
    "sequence_length": (int, "The tokens of each sequence; by default 1024."),
    "optimizer": (str, f"{', '.join(OPTIMIZERS)}; by default the first."),
    "gradient_checkpointing": (bool, "Run each layer again in the backward pass."),
    "gradient_accumulation": (bool, "Keep gradients over several batches."),
    "autocast": (str, "bfloat16 or float16, for mixed precision."),
}


@with_options(
    PRECISION_FLAGS,
    _PLAN_FLAGS,
    _TRAINING_FLAGS,
    MODEL_FLAGS,
    DEVICE_FLAGS,
    PLACEMENT_FLAGS,
    SOURCE_FLAGS,
)
def plan(
    source: Source,
    options: Options,
    weights: Annotated[bool, typer.Option(help="--no-weights plans from the config alone.")] = True,
    tp: Tp = None,
    as_json: Json = False,
) -> None:
    """Show what a load would read, and the memory to load or train, from headers alone."""
    options = _with_training(options) | {"weights": weights}
    if tp is not None:
        if options.keys() & {"strategy", "world_size"}:
            raise OptionError(
                "--tp N is short for --strategy tp --world-size N. To combine strategies, call "
                "loadstone.plan with a list of them."
            )
        options |= {"strategy": "tp", "world_size": tp}
    if "world_size" in options and "strategy" not in options:
        raise OptionError("Without --strategy, there is no use for --world-size.")
    if options.get("strategy") == "tp" and "rank" not in options:  # Its ranks' shards may differ.
        ranks = range(max(options.get("world_size", 1), 1))
        plans = [loadstone.plan(source, rank=rank, **options) for rank in ranks]
        show_json([each.to_dict() for each in plans]) if as_json else _show_ranks(plans)
    else:
        plans = [loadstone.plan(source, **options)]
        show_json(plans[0].to_dict()) if as_json else show(plans[0])
    if any(each.fits is False for each in plans):
        raise typer.Exit(1)


def _with_training(options: Options) -> Options:
    step = {name: options.pop(name) for name in _TRAINING_FLAGS if name in options}
    train = options.get("train", False)
    if step and not train:
        flags = " or ".join(f"--{name.replace('_', '-')}" for name in step)
        raise OptionError(f"Without --train, there is no use for {flags}.")
    loras = [
        parse_adapter(each) if describes_adapter(each) else Lora(each, trainable=train)
        for each in options.get("lora", ())
    ]
    return options | {"train": train and Training(**step), "lora": loras or None}


def _show_ranks(plans: list[Any]) -> None:
    """The plan of the rank that trains in the most memory, or else the first, and all totals."""
    training = plans[0].training is not None or plans[0].memory_limit is not None
    columns = ("Rank", "To read", "Weights", "Memory at most")
    rows = [
        (str(p.rank), *map(format_bytes, (p.read_bytes, p.weight_bytes, p.needed_bytes)))
        for p in plans
    ]
    shown = max(plans, key=lambda each: each.needed_bytes) if training else plans[0]
    show(shown, table(columns, rows, right=columns))
