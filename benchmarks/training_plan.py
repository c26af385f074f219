"""The time and memory of `loadstone plan --train` for a 235B mixture of experts. Linux only."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The shapes of Qwen3-235B-A22B. No library is imported, since a child starts with our peak RSS.
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
}
FLAGS = "--device cuda --strategy fsdp --world-size 8 --memory 80GiB --json"
STEP = "--train --sequence-length 4096 --gradient-checkpointing"
CASES = {"full": "", "lora": "--lora r=16", "qlora": "--lora r=16 --quantize nf4"}


def _row(case: str, folder: str) -> str:
    flags = f"{FLAGS} {STEP} {CASES[case]}".split()
    started = time.perf_counter()
    command = [sys.executable, "-m", "loadstone", "plan", folder, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        plan = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    seconds = f"{time.perf_counter() - started:.1f} | {usage.ru_utime + usage.ru_stime:.1f}"
    planned = f"{plan['needed_bytes'] / 2**30:.1f} | {'Yes' if plan['fits'] else 'No'}"
    return f"| {case} | {seconds} | {usage.ru_maxrss >> 10:,} | {planned} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    cases = parser.parse_args().cases
    print("| Case | Seconds | CPU seconds | Peak RSS, MiB | A rank needs, GiB | Fits |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        for case in cases:
            print(_row(case, folder), flush=True)


if __name__ == "__main__":
    main()
