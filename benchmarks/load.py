"""Runs Loadstone and its peers in turns, each in a fresh process, and prints medians and ratios."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import model
from benchmarks.contenders import SCENARIOS, Paths
from benchmarks.inputs import NEED_TOOLS, NEEDS
from benchmarks.machine import compile_sources

COLUMNS = {
    "seconds": "Seconds",
    "forward": "Of which the forward",
    "mib": "Peak RSS growth, MiB",
    "speed": "Tokens/s",
}


def _trial(
    scenario: str, contender: str, paths: Paths, options: argparse.Namespace
) -> dict[str, float]:
    folders = paths.model, paths.made, paths.output
    arguments = scenario, contender, *folders, options.tokens, options.idle
    command = [sys.executable, "-m", "benchmarks.trial", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    shutil.rmtree(paths.output, ignore_errors=True)
    if result.returncode:
        sys.exit(f"{contender} failed in {scenario}:\n{result.stderr}")
    figures: dict[str, float] = json.loads(result.stdout.splitlines()[-1])
    print(scenario, contender, figures, file=sys.stderr)
    return figures


def _print_rows(scenario: str, runs: dict[str, list[dict[str, float]]]) -> None:
    medians = {
        contender: {key: statistics.median(run[key] for run in each) for key in each[0]}
        for contender, each in runs.items()
    }
    ours = next(iter(medians.values()))
    for contender, figures in medians.items():
        cells = []
        for key in COLUMNS:
            cell = f"{figures[key]:,.{0 if key == 'mib' else 2}f}" if key in figures else ""
            if cell and figures is not ours and key != "forward":
                cell += f" ({figures[key] / ours[key]:.2f}x)"
            cells.append(cell)
        print(f"| {scenario} | {contender} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)}")
    parser.add_argument("--model", default=model.DEFAULT)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32, help="how many to decode")
    parser.add_argument(
        "--idle",
        type=float,
        default=0,
        metavar="SECONDS",
        help="wait before each run, instead of touching free memory",
    )
    parser.add_argument("--inputs", type=Path, help="a folder that keeps what scenarios make")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    folder = model.folder_of(options.model)
    compile_sources()

    print("In brackets: the figure divided by that of its scenario's first row.\n")
    print(f"| Scenario | Contender | {' | '.join(COLUMNS.values())} |")
    print("|---" * (2 + len(COLUMNS)) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        for scenario in options.scenarios or [name for name in SCENARIOS if name not in NEED_TOOLS]:
            make = NEEDS.get(scenario)
            made = Path(options.inputs or scratch, make.__name__ if make else "nothing")
            if make and not made.exists():
                made.parent.mkdir(parents=True, exist_ok=True)
                make(folder, made)
            paths, runs = Paths(folder, made, Path(scratch, "output")), defaultdict(list)
            for _ in range(options.runs):
                for contender in SCENARIOS[scenario].contenders:
                    runs[contender].append(_trial(scenario, contender, paths, options))
            _print_rows(scenario, runs)


if __name__ == "__main__":
    main()
