"""``python -m tests.saving.sweep [types...]``: every model type through `convert` and back."""

import sys
import tempfile
import textwrap
from collections import Counter
from pathlib import Path

from tests.sweep.command import start

# A type's class comes from the first of these tasks that has one.
TASKS = (
    "IMAGE_TEXT_TO_TEXT",
    "SPEECH_SEQ_2_SEQ",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "MASKED_LM",
    "CAUSAL_LM",
    "ZERO_SHOT_IMAGE_CLASSIFICATION",
    "IMAGE_CLASSIFICATION",
    "OBJECT_DETECTION",
    "CTC",
    "AUDIO_CLASSIFICATION",
)
MODALITIES = ("text", "vision", "audio", "multimodal")


def classes_by_type():
    from transformers.models.auto import modeling_auto

    found = {}
    for task in TASKS:
        for model_type, names in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            found.setdefault(model_type, names if isinstance(names, str) else names[0])
    return dict(sorted(found.items()))


def main():
    parser, asked, versions = start("tests.saving.sweep", __doc__)
    import transformers

    from tests.saving import round_trip
    from tests.saving.round_trip import Dense, Int4

    classes = classes_by_type()
    if unknown := [name for name in asked if name not in classes]:
        parser.error(f"unknown types: {', '.join(unknown)}")

    counts, left_out = Counter(), 0
    for model_type in asked or classes:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            source, dense, int4 = (Path(scratch, name) for name in ("source", "dense", "int4"))
            try:
                kind = getattr(transformers, classes[model_type])
                round_trip.publish(kind, source)
            except Exception as error:  # Nothing of Loadstone has run yet.
                print(f"{model_type}: left out: {textwrap.shorten(str(error), 120)}", flush=True)
                left_out += 1
                continue
            outcomes = [
                round_trip.dense_round_trip(source, dense),
                round_trip.int4_round_trip(kind, source, int4),
            ]
        for outcome in outcomes:
            counts[outcome.verdict, round_trip.modality(kind)] += 1
            if outcome.detail:
                detail = textwrap.shorten(outcome.detail, 300)
                print(f"{model_type}: {outcome.verdict}: {detail}", flush=True)

    print(f"\n{versions}")
    print(f"{'':77}" + "".join(f"{name:>11}" for name in MODALITIES))
    for verdict in (*Dense, *Int4):
        row = "".join(f"{counts[verdict, name]:11}" for name in MODALITIES)
        print(f"{type(verdict).__name__.lower():6}{verdict.value:71}{row}")
    print(f"Left out, since transformers cannot build, save or reopen them tiny: {left_out}")
    return int(any(verdict.name == "FAILED" for verdict, _ in +counts))


if __name__ == "__main__":
    sys.exit(main())
