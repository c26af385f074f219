"""Times a model with a LoRA adapter to a 4-bit GGUF file, as whole commands. Linux only."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from benchmarks import model
from benchmarks.machine import compile_sources, settle

Command = list[str | Path]

MAKE_ADAPTER = """
import pathlib, sys
from benchmarks.inputs import adapter
adapter(*map(pathlib.Path, sys.argv[1:]))
"""
MERGE = """
import sys
import peft, transformers
base, adapter, output = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="auto")
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
transformers.AutoTokenizer.from_pretrained(base).save_pretrained(output)
"""
# A child's own count would begin at the peak of the process that started it.
PEAK = ["/usr/bin/time", "--format=%M", "--output"]


def _commands(
    base: Path, adapter: Path, work: Path, options: argparse.Namespace
) -> dict[str, list[Command]]:
    merged, dense, result = work / "merged", work / "f16.gguf", work / "model.gguf"
    kind = "Q4_0" if options.quantize == "int4" else options.quantize.upper()
    flags: Command = ["--lora", adapter, "--quantize", options.quantize, "--embeddings"]
    return {
        "loadstone": [[sys.executable, "-m", "loadstone", "convert", base, result, *flags]],
        "peft + llama.cpp": [
            [sys.executable, "-c", MERGE, base, adapter, merged],
            [sys.executable, options.converter, merged, "--outtype", "f16", "--outfile", dense],
            [options.quantizer, dense, result, kind, str(len(os.sched_getaffinity(0)))],
        ],
    }


def _measure(commands: list[Command], work: Path) -> dict[str, float]:
    """The result is flushed within the time, as Loadstone does by itself."""
    peaks, started = [], time.perf_counter()
    with tempfile.NamedTemporaryFile() as peak:
        for command in commands:
            subprocess.run([*PEAK, peak.name, *command], check=True, capture_output=True)
            peaks.append(int(Path(peak.name).read_text()) >> 10)
    with (work / "model.gguf").open("rb") as result:
        os.fsync(result.fileno())
    seconds = round(time.perf_counter() - started, 1)
    written = sum(path.stat().st_size for path in work.rglob("*") if path.is_file())
    return {"seconds": seconds, "peak_rss_mib": max(peaks), "disk_mib": written >> 20}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("converter", help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("quantizer", help="llama-quantize, built for this processor")
    parser.add_argument("--model", default=model.DEFAULT)
    parser.add_argument("--quantize", default="int4")
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    base, runs = model.folder_of(options.model), defaultdict(list)
    compile_sources()
    with tempfile.TemporaryDirectory() as adapter:
        subprocess.run([sys.executable, "-c", MAKE_ADAPTER, base, adapter], check=True)
        for name in ["loadstone", "peft + llama.cpp"] * options.runs:
            with tempfile.TemporaryDirectory() as work:
                settle(base)
                commands = _commands(base, Path(adapter), Path(work), options)[name]
                runs[name].append(_measure(commands, Path(work)))
    for name, each in runs.items():
        print(name, json.dumps({k: statistics.median(run[k] for run in each) for k in each[0]}))


if __name__ == "__main__":
    main()
