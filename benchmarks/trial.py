"""One run of one contender, in a process of its own. Prints its figures as JSON. Linux only."""

import json
import sys
from pathlib import Path

from benchmarks import model
from benchmarks.contenders import SCENARIOS, Paths
from benchmarks.machine import Meter, settle


def main(name: str, contender: str, paths: Paths, tokens: int, idle: float) -> None:
    scenario = SCENARIOS[name]
    work = scenario.contenders[contender]()
    if scenario.models:
        model.import_code(paths.model)
    settle(getattr(paths, scenario.source), scenario.cold, idle)
    meter = Meter()
    result = work(paths)
    returned = meter.seconds()
    output = model.first_forward(result) if callable(result) else None
    figures = {"seconds": meter.seconds(), "mib": meter.mib()}
    if output is not None:
        figures["forward"] = figures["seconds"] - returned
        if tokens:
            figures["speed"] = model.tokens_per_second(result, output, tokens)
    print(json.dumps(figures))


if __name__ == "__main__":
    name, contender, *folders, tokens, idle = sys.argv[1:]
    main(name, contender, Paths(*map(Path, folders)), int(tokens), float(idle))
