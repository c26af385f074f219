"""Times loading, decoding and a QLoRA step on the accelerator that is here, beside installed peers.

It works offline, on a generated model. Each run is a fresh process with a warm page cache, and the
contenders take turns. A load is timed from an initialised device to the end of the first forward.
"""

import argparse
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

import loadstone
from benchmarks.gpu_trial import SCENARIOS, Figures, name_of

SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "smollm2-1.7b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "num_attention_heads": 32,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
}
SHARD_BYTES = 5_000_000_000
_BITSANDBYTES = "transformers + bitsandbytes"
#: Each goal has a scenario, a figure, a peer (None for the best), and how many times better to be.
GOALS = {
    "int4 load": ("int4", "seconds", _BITSANDBYTES, 5),
    "int4 decoding": ("int4", "tokens_per_second", _BITSANDBYTES, 1.5),
    "QLoRA step": ("qlora", "seconds", _BITSANDBYTES, 1),
    "QLoRA memory": ("qlora", "peak", _BITSANDBYTES, 1),
    "bf16 load": ("bf16", "seconds", None, 1),
}


@dataclass
class Entry:
    """One contender in one scenario. `problem` says why it is not run, or not run again."""

    scenario: str
    contender: str
    problem: str | None = None
    runs: list[Figures] = field(default_factory=list)

    def median(self, figure: str) -> float | None:
        values = [getattr(each, figure) for each in self.runs]
        return None if not values or None in values else float(statistics.median(values))


def generate(folder: Path, shape: dict[str, Any], device: torch.device) -> int:
    """Write a checkpoint of random weights a shard at a time, and return how many there are."""
    config = transformers.LlamaConfig(**shape, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        empty = transformers.LlamaForCausalLM(config).state_dict()
    if config.tie_word_embeddings:
        del empty["lm_head.weight"]
    places, size = {}, 0
    for key, tensor in empty.items():
        places[key] = f"model-{size // SHARD_BYTES + 1:05}.safetensors"
        size += 2 * tensor.numel()
    for file in dict.fromkeys(places.values()):
        shard = {
            key: torch.empty_like(tensor, dtype=torch.bfloat16, device=device)
            .normal_(0, 0.02)
            .cpu()
            for key, tensor in empty.items()
            if places[key] == file
        }
        save_file(shard, folder / file, {"format": "pt"})
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return size // 2


def entries_of(scenarios: list[str]) -> list[Entry]:
    return [
        Entry(
            scenario, name, None if importlib.util.find_spec(needs) else f"{needs} is not installed"
        )
        for scenario in scenarios
        for name, (needs, _) in SCENARIOS[scenario].items()
    ]


def measure(entries: list[Entry], folder: Path, device: str, runs: int, deadline: float) -> None:
    """Run the entries in turns, until each has had its runs or the deadline has passed."""
    for entry in entries * runs:
        if entry.problem:
            continue
        if (left := deadline - time.monotonic()) <= 0:
            return
        arguments = entry.scenario, entry.contender, str(folder), device
        try:
            result = subprocess.run(
                [sys.executable, "-m", "benchmarks.gpu_trial", *arguments],
                env=os.environ | {"HF_HUB_OFFLINE": "1"},
                capture_output=True,
                text=True,
                check=False,
                timeout=None if math.isinf(left) else left,
            )
        except subprocess.TimeoutExpired:
            return
        if result.returncode == 0:
            entry.runs.append(Figures(*json.loads(result.stdout.splitlines()[-1])))
        else:
            print(f"{entry.contender} failed in {entry.scenario}:", result.stderr, file=sys.stderr)
            entry.problem = "failed"


def print_figures(entries: list[Entry]) -> None:
    print("| Scenario | Contender | Runs | Seconds | Peak in torch's allocator, MiB | Tokens/s |")
    print("|---|---|---|---|---|---|")
    for entry in entries:
        runs = entry.problem or len(entry.runs) or "out of time"
        medians = map(entry.median, Figures._fields)
        cells = " | ".join("" if each is None else f"{each:,.3f}" for each in medians)
        print(f"| {entry.scenario} | {entry.contender} | {runs} | {cells} |")


def print_goals(entries: list[Entry]) -> None:
    print("\n| Work | Beside | Times better | Goal |\n|---|---|---|---|")
    for work, (scenario, figure, peer, goal) in GOALS.items():
        found = {
            each.contender: each.median(figure) for each in entries if each.scenario == scenario
        }
        if not found:
            continue
        ours = found.pop("loadstone")
        ratios = [
            ours / theirs if figure == "tokens_per_second" else theirs / ours
            for name, theirs in found.items()
            if ours and theirs and peer in (None, name)
        ]
        result = f"{min(ratios):.2f}" if ratios else "not measured"
        print(f"| {work} | {peer or 'the fastest peer'} | {result} | {goal} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)}; by default all")
    parser.add_argument("--device", default="auto", help="as in loadstone.load, such as cuda:1")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=math.inf, help="when to stop and report")
    parser.add_argument("--shape", choices=SHAPES, default="llama-8b", help="of the model")
    parser.add_argument("--config", type=json.loads, default={}, help="JSON, to change the shape")
    parser.add_argument("--scratch", help="where the model is written; llama-8b takes 16 GB")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    request = loadstone.LoadRequest("a model", device=options.device)
    try:
        backend = loadstone.PluginManager().select_device(request)
    except loadstone.OptionError as error:
        sys.exit(str(error))
    if backend.name == "cpu" and options.device == "auto":
        print("There is no accelerator to measure. `loadstone plugins` says why.")
        return
    entries = entries_of(options.scenarios or list(SCENARIOS))
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        count = generate(Path(scratch), SHAPES[options.shape] | options.config, backend.device)
        name = backend.name
        if backend.runtime is not None:
            backend.runtime.empty_cache()
            name = backend.runtime.get_device_name(backend.device)
        print(f"{count / 1e9:.2f}B parameters on {name}. Figures are medians.\n", flush=True)
        measure(entries, Path(scratch), name_of(backend), options.runs, deadline)
    print_figures(entries)
    print_goals(entries)
    if any(entry.contender == "loadstone" and entry.problem for entry in entries):
        sys.exit("Loadstone failed.")


if __name__ == "__main__":
    main()
