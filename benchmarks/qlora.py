"""Times a QLoRA step on the CPU, in turns with transformers, bitsandbytes and peft. Linux only."""

import argparse
import importlib
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import loadstone
from benchmarks import model
from benchmarks.machine import Meter

CONTENDERS = ("loadstone", "transformers + bitsandbytes")
TIMED_STEPS = 2


def _load(contender: str, folder: Path, dtype: torch.dtype, lora: peft.LoraConfig) -> Any:
    if contender == "loadstone":
        return loadstone.load(folder, quantize="nf4", dtype=dtype, lora=lora, device="cpu")
    options = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=options, dtype=dtype, device_map="cpu"
    )
    return peft.get_peft_model(base, lora)


def _trial(contender: str, folder: Path, dtype: torch.dtype, length: int) -> list[float]:
    """The seconds of a step, the peak growth of RSS since before the load, and the first loss."""
    importlib.import_module("bitsandbytes")
    model.import_code(folder)
    meter = Meter()
    lora = peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    tuned = _load(contender, folder, dtype, lora).train()
    optimizer = torch.optim.AdamW([each for each in tuned.parameters() if each.requires_grad])
    tokens = torch.randint(100, 10_000, (1, length), generator=torch.Generator().manual_seed(0))
    moments, losses = [], []
    for _ in range(1 + TIMED_STEPS):
        loss = tuned(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        moments.append(time.perf_counter())
        losses.append(loss.item())
    return [(moments[-1] - moments[0]) / TIMED_STEPS, meter.mib(), losses[0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--trial", choices=CONTENDERS, help="run only this one, in this process")
    options, runs = parser.parse_args(), defaultdict(list)
    if options.trial:
        folder, dtype = model.folder_of(options.model), getattr(torch, options.dtype)
        print(json.dumps(_trial(options.trial, folder, dtype, options.tokens)))
        return
    for contender in CONTENDERS * options.runs:
        command = [sys.executable, "-m", "benchmarks.qlora", *sys.argv[1:], "--trial", contender]
        printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        runs[contender].append(json.loads(printed.splitlines()[-1]))
    for contender, each in runs.items():
        seconds, mib, loss = map(statistics.median, zip(*each, strict=True))
        print(f"| {contender} | {seconds:.2f} | {mib:,.0f} | {loss:.4f} |")


if __name__ == "__main__":
    main()
