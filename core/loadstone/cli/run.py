"""``loadstone run``"""

import contextlib
import functools
import io
import sys
from typing import Annotated

import psutil
import typer

import loadstone
from loadstone.base.errors import OptionError
from loadstone.base.launchers import launch_info
from loadstone.base.units import format_bytes
from loadstone.cli.options import (
    DEVICE_FLAGS,
    MODEL_FLAGS,
    PLACEMENT_FLAGS,
    PRECISION_FLAGS,
    SOURCE_FLAGS,
    Options,
    Source,
    Tp,
    with_options,
)
from loadstone.cli.output import print_status


@with_options(PRECISION_FLAGS, MODEL_FLAGS, DEVICE_FLAGS, PLACEMENT_FLAGS, SOURCE_FLAGS)
def run(
    source: Source,
    options: Options,
    prompt: Annotated[str, typer.Option(help="What to ask or continue; - reads standard input.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="0 is greedy; by default the model's own setting.")
    ] = None,
    chat: Annotated[bool, typer.Option(help="Use the chat template, if there is one.")] = True,
    check_memory: Annotated[bool, typer.Option(help="Refuse a model that cannot fit.")] = True,
    tp: Tp = None,
) -> None:
    """Load a model and stream its answer to a prompt."""
    prompt = sys.stdin.read() if prompt == "-" else prompt
    if not prompt.strip():
        raise OptionError("--prompt is empty.")
    options = options | {"check_memory": check_memory} | ({"strategy": "tp"} if tp else {})
    work = functools.partial(_answer, source, options, prompt, chat, max_new_tokens, temperature)
    launched = launch_info().world_size
    if tp and launched not in (1, tp):
        raise OptionError(f"--tp is {tp}, but the launcher started {launched} ranks.")
    if tp and launched < tp:
        from loadstone.cli.torchrun import launch

        launch(tp, work)
    else:
        work()


def _answer(
    source: str, options: Options, prompt: str, chat: bool, limit: int, temperature: float | None
) -> None:
    from loadstone.cli import generation

    prompt_tokenizer = generation.PromptTokenizer(prompt, chat)
    model = loadstone.load(source, progress=True, plugins=[prompt_tokenizer], **options)
    ranks = launch_info().world_size if "strategy" in options else 1
    if ranks > 1 and launch_info().rank:
        with contextlib.redirect_stdout(io.StringIO()):
            generation.stream(model, prompt_tokenizer, limit, temperature)
        return
    speed = generation.stream(model, prompt_tokenizer, limit, temperature)

    report = loadstone.report(model)
    seconds = report.timings["total"] - prompt_tokenizer.seconds
    download = report.timings["download"]
    loaded = f"Loaded in {seconds - download:.1f} s"
    loaded += f" after a download of {download:.1f} s" if download >= 0.1 else ""
    peak, weights = format_bytes(_peak_memory()), format_bytes(report.weight_bytes)
    where = f" on the first of {ranks} ranks" * (ranks > 1)
    if report.device != str(model.device):  # Only the backend can say what ran on such a device.
        speed += f" with {', '.join(report.changes) or report.device}"
    elif report.device != "cpu":
        speed += f" on {report.device}"
    print_status(f"{loaded}; peak memory {peak} ({weights} of weights){where}; {speed}.")


def _peak_memory() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
