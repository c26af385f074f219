"""Runs Loadstone and its peers in turns, each in a fresh process, and prints medians and ratios."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.contenders import SCENARIOS, Paths
from benchmarks.inputs import NEEDS

COLUMNS = {"seconds": "Seconds", "mib": "Peak RSS growth, MiB", "speed": "Tokens/s"}


def _warm(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 24):
                pass


def _trial(scenario: str, contender: str, paths: Paths, tokens: int) -> dict[str, float]:
    os.sync()  # What an earlier run wrote is not this one's to wait for.
    _warm(paths.model)
    _warm(paths.made)
    arguments = scenario, contender, paths.model, paths.made, paths.output, tokens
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
            if cell and figures is not ours:
                cell += f" ({figures[key] / ours[key]:.2f}x)"
            cells.append(cell)
        print(f"| {scenario} | {contender} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)}; by default all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=32, help="how many to decode")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    folder = Path(options.model)
    if not folder.is_dir():
        patterns = ["*.json", "model*.safetensors"]
        folder = Path(snapshot_download(options.model, allow_patterns=patterns))

    print("In brackets: the figure divided by that of its scenario's first row.\n")
    print(f"| Scenario | Contender | {' | '.join(COLUMNS.values())} |\n|---|---|---|---|---|")
    for scenario in options.scenarios or SCENARIOS:
        runs = defaultdict(list)
        with tempfile.TemporaryDirectory() as scratch:
            paths = Paths(folder, Path(scratch, "made"), Path(scratch, "output"))
            if scenario in NEEDS:
                NEEDS[scenario](paths.model, paths.made)
            for _ in range(options.runs):
                for contender in SCENARIOS[scenario]:
                    runs[contender].append(_trial(scenario, contender, paths, options.tokens))
        _print_rows(scenario, runs)


if __name__ == "__main__":
    main()
