"""One run of one contender, in a process of its own. Prints its figures as JSON. Linux only."""

import gc
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.contenders import SCENARIOS, Paths
from benchmarks.readers import warm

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


def _import_model_code(folder: Path) -> None:
    """Every contender needs it, so it is left out of the time like the other imports."""
    from transformers import AutoConfig, AutoModelForCausalLM

    AutoModelForCausalLM._model_mapping[type(AutoConfig.from_pretrained(folder))]


def _first_forward(model: Any) -> Any:
    import torch

    torch.set_grad_enabled(False)
    return model(torch.arange(PROMPT_TOKENS)[None], use_cache=True)


def main(scenario: str, contender: str, paths: Paths, tokens: int) -> None:
    work = SCENARIOS[scenario].contenders[contender]()
    if SCENARIOS[scenario].models:
        _import_model_code(paths.model)
    gc.collect()  # Or the full collection that the imports have earned falls on whoever is timed.
    if not SCENARIOS[scenario].cold:
        # Last of all, since a virtual machine may give idle cache back to its host.
        warm(getattr(paths, SCENARIOS[scenario].source))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, started = _status_mib("VmRSS"), time.perf_counter()
    result = work(paths)
    returned = time.perf_counter()
    output = _first_forward(result) if callable(result) else None
    finished = time.perf_counter()
    figures = {"seconds": finished - started, "mib": _status_mib("VmHWM") - before}
    if output is not None:
        figures["forward"] = finished - returned
        if tokens:
            figures["speed"] = _tokens_per_second(result, output, tokens)
    print(json.dumps(figures))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Paths(*map(Path, sys.argv[3:6])), int(sys.argv[6]))
