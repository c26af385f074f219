"""One run of one contender, in a process of its own. Prints its figures as JSON. Linux only."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.contenders import SCENARIOS, Paths

PROMPT_TOKENS = 8


def _status_mib(field: str) -> float:
    match = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) / 1024


def _tokens_per_second(model: Any, output: Any, count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        output = model(output.logits[:, -1:].argmax(-1), past_key_values=output.past_key_values)
    return count / (time.perf_counter() - started)


def main(scenario: str, contender: str, paths: Paths, tokens: int) -> None:
    work = SCENARIOS[scenario][contender]()
    # Every contender needs the model's code, so its import is left out of the time too.
    AutoModelForCausalLM._model_mapping[type(AutoConfig.from_pretrained(paths.model))]
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, started = _status_mib("VmRSS"), time.perf_counter()
    model = work(paths)
    with torch.no_grad():
        output = None if model is None else model(torch.arange(PROMPT_TOKENS)[None], use_cache=True)
        figures = {"seconds": time.perf_counter() - started, "mib": _status_mib("VmHWM") - before}
        if output is not None and tokens:
            figures["speed"] = _tokens_per_second(model, output, tokens)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Paths(*map(Path, sys.argv[3:6])), int(sys.argv[6]))
