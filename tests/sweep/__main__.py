"""``python -m tests.sweep [types...]``: fails if any load crashes or is silently different."""

import sys
import tempfile
import textwrap
from collections import Counter
from pathlib import Path

from tests.sweep.command import start


def main():
    parser, asked, versions = start("tests.sweep", __doc__)
    from tests.sweep.compare import Verdict, classes_by_type, compare

    classes = classes_by_type()
    if unknown := [name for name in asked if name not in classes]:
        parser.error(f"not a causal-LM, seq2seq or masked-LM type: {', '.join(unknown)}")

    types, by_class = Counter(), Counter()
    for model_type in asked or classes:
        verdicts = []
        for name in classes[model_type]:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                outcome = compare(name, Path(folder))
            verdicts.append(outcome.verdict)
            if outcome.verdict is not Verdict.IDENTICAL:
                detail = textwrap.shorten(outcome.detail, 500)
                print(f"{model_type} ({name}): {outcome.verdict.value}: {detail}", flush=True)
        by_class.update(verdicts)
        types[max(verdicts, key=list(Verdict).index)] += 1

    print(f"\n{versions}")
    print(f"{'':31}{'types':>6}{'classes':>9}")
    for verdict in Verdict:
        print(f"{verdict.value:31}{types[verdict]:6}{by_class[verdict]:9}")
    if built := types.total() - types[Verdict.LEFT_OUT]:
        print(f"Identical on {types[Verdict.IDENTICAL] / built:.1%} of {built} types compared.")
    return 1 if types[Verdict.DIFFERENT] or types[Verdict.CRASHED] else 0


if __name__ == "__main__":
    sys.exit(main())
