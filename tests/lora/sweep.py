"""``python -m tests.lora.sweep [bases...]``: fails if an adapter is refused or unlike peft's."""

import argparse
import sys
import tempfile
import textwrap
import warnings
from collections import Counter
from pathlib import Path

import peft
import torch
import transformers

from tests.lora.cases import BASES, PeftFails, assert_logits, combinations, ways


def failures_of(base, adapter, folder, counts):
    for name, step, expected in ways(base, adapter, folder):
        counts["comparisons"] += 1
        try:
            assert_logits(step(), expected)
        except Exception as error:
            counts["comparisons that fail"] += 1
            yield f"{name}: {type(error).__name__}: {textwrap.shorten(str(error), 300)}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.lora.sweep", description=__doc__)
    parser.add_argument(
        "bases", nargs="*", help=f"of {', '.join(map(repr, BASES))}; by default all"
    )
    asked = parser.parse_args().bases or BASES
    if unknown := [name for name in asked if name not in BASES]:
        parser.error(f"not a base: {', '.join(unknown)}")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")

    counts = Counter({"cases equal to peft": 0, "cases that fail": 0, "comparisons that fail": 0})
    for base, adapter in (each for each in combinations() if each[0] in asked):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            try:
                lines = list(failures_of(base, adapter, Path(folder), counts))
                counts["cases that fail" if lines else "cases equal to peft"] += 1
            except PeftFails as error:
                lines = [f"peft cannot train it: {textwrap.shorten(str(error), 200)}"]
                counts["cases that peft cannot train"] += 1
        for line in lines:
            print(f"{base}, {adapter}: {line}", flush=True)
    print(f"\ntorch {torch.__version__}, transformers {transformers.__version__}", end="")
    print(f", peft {peft.__version__}")
    for name, count in sorted(counts.items()):
        print(f"{name:30}{count:5}")
    return 1 if counts["cases that fail"] else 0


if __name__ == "__main__":
    sys.exit(main())
