"""Reads a prompt and decodes, in turns with llama.cpp on the same weights."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from transformers import LogitsProcessor

import loadstone
from benchmarks import model

PROMPT_TOKENS, NEW_TOKENS = 256, 32

Speeds = tuple[float, float]


class _Stopwatch(LogitsProcessor):
    def __init__(self) -> None:
        self.moments = [time.perf_counter()]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self.moments.append(time.perf_counter())
        return scores


def _generate(loaded: Any, prompt: int, new: int) -> list[float]:
    ids = torch.randint(100, 10_000, (1, prompt), generator=torch.Generator().manual_seed(0))
    stopwatch = _Stopwatch()
    loaded.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=new,
        max_new_tokens=new,
        logits_processor=[stopwatch],
    )
    return stopwatch.moments


def _loadstone(loaded: Any) -> Speeds:
    """As llama-bench does, it decodes from a nearly empty context."""
    started, answered = _generate(loaded, PROMPT_TOKENS, 1)
    _, first, *_, last = _generate(loaded, 1, NEW_TOKENS + 1)
    return PROMPT_TOKENS / (answered - started), NEW_TOKENS / (last - first)


def _llama_cpp(program: str, path: Path) -> Speeds:
    options = {"-m": path, "-p": PROMPT_TOKENS, "-n": NEW_TOKENS, "-t": torch.get_num_threads()}
    command = [program, *(str(word) for pair in options.items() for word in pair)]
    run = subprocess.run([*command, "-r", "1", "-o", "json"], check=True, capture_output=True)
    prompt, decoding = (test["avg_ts"] for test in json.loads(run.stdout))
    return prompt, decoding


def _command(folder: Path) -> float:
    """The speed of decoding that ``loadstone run`` prints."""
    flags = ["--quantize", "int4", "--temperature", "0", "--max-new-tokens", str(NEW_TOKENS + 1)]
    command = [sys.executable, "-m", "loadstone", "run", str(folder), "--no-chat", *flags]
    run = subprocess.run([*command, "--prompt", "Once"], check=True, capture_output=True, text=True)
    return float(re.findall(r"([\d.]+)\s+tokens/s", run.stderr)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", help="llama-bench, built for this processor")
    parser.add_argument("--model", default=model.DEFAULT)
    parser.add_argument("--runs", type=int, default=3)
    options, runs = parser.parse_args(), defaultdict(list)
    command_runs = []
    folder = model.folder_of(options.model)
    models = {
        "integer kernel": loadstone.load(folder, quantize="int4"),
        "float kernel": loadstone.load(folder, quantize="int4", round_activations=False),
    }
    with tempfile.TemporaryDirectory() as scratch:
        loadstone.save(models["float kernel"], path := Path(scratch, "model.gguf"))
        for loaded in models.values():
            _generate(loaded, 4, 2)
        for _ in range(options.runs):
            for name, loaded in models.items():
                runs[name].append(_loadstone(loaded))
            runs["llama.cpp"].append(_llama_cpp(options.llama_bench, path))
            command_runs.append(_command(folder))
    for name, each in runs.items():
        prompt, decoding = map(statistics.median, zip(*each, strict=True))
        print(f"{name}: {prompt:.1f} tokens/s for the prompt, {decoding:.1f} when decoding")
    print(f"loadstone run: {statistics.median(command_runs):.1f} tokens/s when decoding")


if __name__ == "__main__":
    main()
