"""The time that `load_into` takes to refresh a live int4 model, beside that of loading it."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable

import loadstone

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def _seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    del result  # Freeing a model is no part of loading it.
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=5, help="the median is shown")
    arguments = parser.parse_args()
    name, options = arguments.model, {"device": arguments.device, "progress": False}
    model, low_bit = (loadstone.load(name, quantize="int4", **options) for _ in range(2))
    dense = loadstone.load(name, **options)
    scenarios: dict[str, Callable[[], object]] = {
        '`load(name, quantize="int4")`': lambda: loadstone.load(name, quantize="int4", **options),
        "`load_into(model, name)`": lambda: loadstone.load_into(model, name, **options),
        "From a live dense model": lambda: loadstone.load_into(model, dense, **options),
        "From a live int4 model": lambda: loadstone.load_into(model, low_bit, **options),
    }
    # They take turns, and the first round, which brings the files into memory, does not count.
    rounds = [[_seconds(work) for work in scenarios.values()] for _ in range(arguments.repeats + 1)]
    print("| Call | Seconds | Range |\n|---|---|---|")
    for label, (_, *times) in zip(scenarios, zip(*rounds, strict=True), strict=True):
        median, span = statistics.median(times), f"{min(times):.2f} to {max(times):.2f}"
        print(f"| {label} | {median:.2f} | {span} |")


if __name__ == "__main__":
    main()
